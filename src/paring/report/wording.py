"""The sentences and table cells that the terminal and the page share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from paring.serve.prompts import CACHED_TOKENS

if TYPE_CHECKING:
    from paring.report.measurements import DryRun, Measured, Quality, Report

_FEWEST_RUNS_FOR_A_PERCENTILE = 20


def headline(report: Report) -> str:
    if not report.improved and not report.unmet:
        return "No gain: nothing that holds the floor is faster here. The output is the original, in float."
    shrink = report.original.megabytes / report.compressed.megabytes
    size = f"{shrink:.1f}x smaller" if shrink >= 1.05 else f"{report.compressed.megabytes:.1f} MB"
    speed = f"{report.speedup:.1f}x faster" if report.speedup >= 1.05 else f"no faster ({report.speedup:.2f}x)"
    side = {"missed": "outside", "inconclusive": "perhaps within"}.get(report.verdict, "within")
    return f"{report.verdict.capitalize()}: {side} the floor, {speed} and {size}."


def explain(quality: Quality) -> str:
    lower = quality.compressed < quality.original
    change = f"{abs(quality.drop):.2f} {quality.unit} {'lower' if lower else 'higher'}"
    text = (
        f"On {quality.rows:,} rows, {quality.metric} is {change if quality.drop else 'unchanged'}; the floor allows "
        f"a loss of {quality.floor:g}."
    )
    if quality.doubt:
        text += f" There is no verdict on other rows. {quality.doubt}"
    else:
        text += f" With 95% confidence the loss is at most {quality.bound:.2f}."
        if quality.verdict == "inconclusive":
            text += " These rows are too few to say that it is within the floor."
    if quality.rows_to_prove:
        text += f" About {quality.rows_to_prove:,} rows would prove it."
    if quality.harmed_classes:
        text += f" These classes lose far more: {', '.join(quality.harmed_classes)}."
    if agreement := quality.agreement:
        text += f" Its {agreement.metric} with the original is {agreement.value:.1f}"
        text += "." if agreement.holds else f", and a faithful copy's would be at least {agreement.least:.1f}."
    return text


def expectation(forecast: DryRun) -> list[str]:
    methods = [f"start from the recipe: {forecast.recipe.name}"]
    methods += ["prune it, if the time allows"] * forecast.can_prune + ["build a cascade"] * forecast.can_cascade
    return [
        f"{forecast.source} ({forecast.task}) would learn from {forecast.rows:,} rows, and be checked on up to "
        f"{forecast.checked_rows:,}. The run would {'; '.join(methods)}.",
        "How much faster and smaller the model gets, only training can tell.",
        f"It would take up to {forecast.minutes:.3g} minutes and about {forecast.gigabytes:.1f} GB of memory; "
        f"{forecast.free_gigabytes:.1f} GB is free. Nothing was written.",
    ]


def comparison(model: Measured, original: Measured | None) -> list[list[str]]:
    """Lines of [what, original, model, change]; without an original, of [what, model]."""
    lines = []

    def add(what: str, before: float, after: float, digits: int, change: str) -> None:
        shown = [f"{before:,.{digits}f}", f"{after:,.{digits}f}", change]
        lines.append([what, *(shown if original else shown[1:2])])

    if quality := model.quality:
        change = f"{quality.drop:+.2f}%" if quality.unit == "percent" else f"{0.0 - quality.drop:+.2f}"
        add(quality.metric.capitalize(), quality.original, quality.compressed, 2, change)
        others = {
            name: value for name, value in quality.closeness.items() if not name.lower().startswith(quality.metric)
        }
        lines += [[name, "", f"{value:.4g}", ""] for name, value in others.items() if original]
    base = original or model
    for old, new in zip(base.speeds, model.speeds, strict=True):
        batch = f"Batch {new.batch_size}"
        add(f"{batch}, mean ms", old.mean_ms, new.mean_ms, 2, f"{old.mean_ms / new.mean_ms:.1f}x")
        if min(old.runs, new.runs) >= _FEWEST_RUNS_FOR_A_PERCENTILE:
            add(f"{batch}, median ms", old.median_ms, new.median_ms, 2, f"{old.median_ms / new.median_ms:.1f}x")
            add(f"{batch}, 95th percentile ms", old.p95_ms, new.p95_ms, 2, f"{old.p95_ms / new.p95_ms:.1f}x")
        gain = new.rows_per_second / old.rows_per_second
        add(f"{batch}, rows a second", old.rows_per_second, new.rows_per_second, 0, f"{gain:.1f}x")
    add("File, MB", base.megabytes, model.megabytes, 1, f"{base.megabytes / model.megabytes:.1f}x")
    return lines


def against_the_rival(report: Report) -> list[str]:
    if not (rival := report.rival):
        return []
    gains = [
        f"{theirs.mean_ms / own.mean_ms:.1f}x at batch {own.batch_size}"
        for own, theirs in zip(report.compressed.speeds, rival.speeds, strict=True)
    ]
    speedup = report.original.speeds[0].mean_ms / rival.speeds[0].mean_ms
    loss = f" and loses {rival.quality.drop:.2f} {rival.quality.unit}" if rival.quality else ""
    theirs = f"{rival.name} gives {speedup:.1f}x in {rival.megabytes:.1f} MB{loss}."
    return [f"{theirs} Against it, the speed is {' and '.join(gains)}."]


def is_pruned(report: Report) -> bool:
    return any(layer.after < layer.before or layer.width_after < layer.width_before for layer in report.layers)


STAGE_COLUMNS = ["Stage", "Rows answered", "Error in the scores", "MB"]


def stage_lines(report: Report) -> list[list[str]]:
    return [
        [
            f"{number}. {stage.name}",
            f"{stage.share:.0%}",
            "" if stage.score_error is None else f"{stage.score_error:.3f}",
            f"{stage.megabytes:.1f}",
        ]
        for number, stage in enumerate(report.stages, 1)
    ]


def timing(task: str) -> str:
    """What a timed row is."""
    if task in ("generation", "sequence-to-sequence"):
        return f"A timed row is one generated token, after up to {CACHED_TOKENS} cached ones."
    return "Times leave out tokenizing, and decoding images."


def candidate_columns(report: Report) -> list[str]:
    lost = "Percent up" if report.quality.unit == "percent" else "Points lost"
    return ["Candidate", "Verdict", lost, "95% bound", "Speed-up", "MB"]


def candidate_lines(report: Report, brief: bool = False) -> list[list[str]]:
    """If `brief`, only those that were timed, and the first miss."""
    lines = []
    for number, item in enumerate(report.candidates, 1):
        if brief and not item.speeds and not (item.quality and not item.quality.holds):
            continue
        judged = ["not checked", "", ""]
        if quality := item.quality:
            verdict = f"missed: {', '.join(quality.harmed_classes[:3])}" if quality.harmed_classes else quality.verdict
            judged = [verdict, f"{quality.drop:.2f}", f"{quality.bound:.2f}"]
        speedup = f"{report.original.speeds[0].mean_ms / item.speeds[0].mean_ms:.1f}x" if item.speeds else ""
        chosen = " (chosen)" if item == report.compressed else ""
        lines.append([f"{number}. {item.name}{chosen}", *judged, speedup, f"{item.megabytes:.1f}"])
    return lines
