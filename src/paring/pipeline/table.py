"""`paring table`: a file to an output folder. What can be refused is refused before torch is imported."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from threadpoolctl import threadpool_limits

from paring.data import columns
from paring.data.header import FileOptions
from paring.data.preview import preview
from paring.data.tables import Table
from paring.errors import InputError
from paring.report.tables import TableReport
from paring.tabular.problem import Problem, Reading, read_problem
from paring.tabular.settings import Settings, TableOptions
from paring.tabular.targets import read_targets

if TYPE_CHECKING:
    from paring.tabular.fitting import Fitted

Progress = Callable[[str], None]


@dataclass(frozen=True)
class TableRequest:
    file: Path
    output: Path
    settings: Settings
    options: TableOptions

    def table(self, file: Path, target: str | None = None) -> Table:
        own = self.options
        options = FileOptions(own.encoding, own.no_header).expecting(target, own.group, own.categorical, own.ignore)
        return Table.of(file, options=options)

    @property
    def reading(self) -> Reading:
        own, group = self.options, False if self.options.no_group else self.options.group
        return Reading(own.categorical or (), own.ignore or (), self.settings.by_rank, group=group)


def pretrain_file(request: TableRequest, progress: Progress) -> TableReport:
    problem = read_problem(request.table(request.file), None, None, request.reading, request.options.seed)
    return _finish(request, problem, None, None, progress)


def fit_file(
    request: TableRequest,
    target: str,
    task: str | None,
    unlabelled: Path | None,
    encoder_folder: Path | None,
    trials: int | None,
    progress: Progress,
) -> TableReport:
    """With `trials`, the settings are tuned first."""
    table, encoder, reading = request.table(request.file, target), None, request.reading
    targets = read_targets(table, target, task)
    first = next(table.chunks())
    if encoder_folder:
        from paring.tabular.folder import read_encoder

        if encoder_folder.resolve() == request.output.resolve():
            raise InputError(f"The output would replace the encoder in {encoder_folder}. Name another folder.")
        if request.options.categorical or request.options.ignore:
            raise InputError("The encoder has fixed its columns. Give --categorical and --ignore to pretrain instead.")
        encoder = read_encoder(encoder_folder)
        if targets.column in (columns.find(first, column.name) for column in encoder.inputs.columns):
            raise InputError(f"The encoder reads the target {target!r}. Pretrain it again with --ignore {target}.")
        reading = replace(reading, inputs=encoder.inputs)
    problem = read_problem(
        table, targets, request.table(unlabelled) if unlabelled else None, reading, request.options.seed
    )
    preview(table.origin, first, {"the target": [columns.require(first, target, "--target", table.origin)]})
    return _finish(request, problem, encoder, trials, progress)


def _finish(
    request: TableRequest, problem: Problem, encoder: "Fitted | None", trials: int | None, progress: Progress
) -> TableReport:
    from paring.tabular.fitting import fit
    from paring.tabular.folder import write_folder
    from paring.train.devices import working

    with working(request.options.threads), threadpool_limits(request.options.threads):
        settings = request.settings
        if trials is not None:
            settings, note = _tune(problem, settings, encoder, trials, request.options.seed, progress)
            problem = replace(problem, notes=[*problem.notes, note])
        fitted = fit(problem, settings, encoder, request.options.seed, progress)
    progress("Writing the output")
    return write_folder(fitted, request.output)


def _tune(
    problem: Problem, settings: Settings, encoder: "Fitted | None", trials: int, seed: int, progress: Progress
) -> tuple[Settings, str]:
    """The settings under which the network alone has the least cross-validated loss, and a note on the search."""
    from paring.tabular.fitting import network_loss
    from paring.tuning.api import tune

    def objective(trial: Any) -> float:
        changes = {
            "learning_rate": trial.suggest_float("learning_rate", 3e-4, 1e-2, log=True),
            "sparsity": trial.suggest_float("sparsity", 0.03, 3, log=True),
        }
        if encoder is None:
            changes["corruption_rate"] = trial.suggest_float("corruption_rate", 0.1, 0.7)
            changes["temperature"] = trial.suggest_float("temperature", 0.05, 1, log=True)
            changes["depth"] = trial.suggest_int("depth", 1, 4)
        return network_loss(problem, replace(settings, **changes), encoder, seed)

    progress("Trying the given settings")
    before = network_loss(problem, settings, encoder, seed)
    result = tune(objective, trials, seed=seed, progress=lambda done, _: progress(f"Tuning: {done} of {trials} trials"))
    searched = f"Tuning ran {len(result.results.trials)} trials"
    if result.best_value >= before:
        return settings, f"{searched}, and none beat the given settings."
    return replace(settings, **result.best_params), (
        f"{searched}, and took the network's loss from {before:.3f} to {result.best_value:.3f}. It chose on the same "
        "folds that the scores come from, so they flatter the pretrained network."
    )
