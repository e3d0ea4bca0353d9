"""What is reported of a table model, and the words for it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from paring.report.measurements import Measured

BLEND, NETWORK, SCRATCH, BOOSTING = "This model", "Network, pretrained", "Network, from scratch", "Boosted trees"


@dataclass(frozen=True)
class Score:
    """One model, on labelled rows that it wasn't fitted on."""

    name: str
    error: float  # the percentage of wrong classes, or RMSE
    log_loss: float | None  # of calibrated probabilities
    share: float | None  # of the blend


@dataclass(frozen=True)
class Gain:
    """By how many percent one model's error is below another's, with a paired 90% interval."""

    of: str
    over: str
    percent: float
    low: float
    high: float


@dataclass(frozen=True)
class CrossValidation:
    metric: str
    rows: int
    folds: int
    scores: list[Score]
    gains: list[Gain]
    groups: int | None = None  # among the rows, if any of them belong together
    interval: tuple[float, float] | None = None  # 90%, of the model's error
    guess: float | None = None  # the error of always giving the commonest class, or the mean


@dataclass(frozen=True, kw_only=True)
class TableReport:
    source: str
    task: str
    target: str | None
    labelled: int
    unlabelled: int
    validation: CrossValidation | None  # None for an encoder, and for too few labels
    columns: dict[str, str]  # what was done with each
    settings: dict[str, Any]
    steps: list[str]
    notes: list[str] = field(default_factory=list)
    seconds: float
    model: Measured | None = None  # the exported file, once there is one
    machine: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def headline(report: TableReport) -> str:
    if report.task == "embedding":
        return f"An encoder, pretrained on {report.unlabelled:,} rows."
    basis = f"from {report.labelled:,} labelled and {report.unlabelled:,} unlabelled rows"
    if report.validation is None:
        return f"A model {basis}: too few labels to measure it."
    error = report.validation.scores[0].error
    return f"{f'An RMSE of {error:.4g}' if report.task == 'regression' else f'{error:.1f}% errors'}, {basis}."


def _uncertainty(validation: CrossValidation) -> list[str]:
    if validation.interval is None or validation.guess is None:
        return []
    is_amount = validation.scores[0].log_loss is None
    form = "{:.4g}" if is_amount else "{:.1f}%"
    low, high, guess = map(form.format, (*validation.interval, validation.guess))
    is_better = validation.interval[1] < validation.guess
    doubt = "" if is_better else ", so these labels don't show that the model does better"
    usual = "the mean" if is_amount else "the commonest class"
    return [f"The error's 90% interval is {low} to {high}. Always guessing {usual} gives {guess}{doubt}."]


def gains(validation: CrossValidation) -> list[str]:
    said = _uncertainty(validation)
    errors = {score.name: score.error for score in validation.scores}
    for gain in validation.gains:
        if not errors[gain.over]:
            said.append(f"{gain.over}: no errors on these labels, so there is no gain to measure.")
            continue
        subject = "Pretraining makes the network's error" if gain.over == SCRATCH else "This model's error is"
        other = "from scratch" if gain.over == SCRATCH else "that of boosted trees"
        doubt = "" if gain.low > 0 or gain.high < 0 else ", so these labels can't tell the two apart"
        said.append(
            f"{subject} {abs(gain.percent):.0f}% {'lower' if gain.percent >= 0 else 'higher'} than {other}. "
            f"The gain's 90% interval is {gain.low:.0f}% to {gain.high:.0f}%{doubt}."
        )
    return said


def score_columns(validation: CrossValidation) -> list[str]:
    return ["", validation.metric, *["Log loss"] * (validation.scores[0].log_loss is not None), "Share of the blend"]


def score_lines(validation: CrossValidation) -> list[list[str]]:
    return [
        [
            score.name,
            *([f"{score.error:.4g}"] if score.log_loss is None else [f"{score.error:.1f}", f"{score.log_loss:.3f}"]),
            "" if score.share is None else f"{score.share:.0%}",
        ]
        for score in validation.scores
    ]


def evidence(validation: CrossValidation) -> str:
    together = f"each of their {validation.groups:,} groups" if validation.groups else "equal rows"
    return (
        f"Measured by cross-validation on {validation.rows:,} of your labelled rows, in {validation.folds} "
        f"fold{'s' * (validation.folds > 1)}. No model saw the labels that it was scored on, and {together} stayed "
        "together. The saved model was then fitted on all labels."
    )
