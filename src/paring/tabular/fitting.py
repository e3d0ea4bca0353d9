"""The whole method: pretrain, cross-validate each model, weigh them, and fit them on all labels."""

import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

import numpy as np

from paring.errors import InputError
from paring.ir.seeds import seeded
from paring.report.tables import BOOSTING, NETWORK, SCRATCH, CrossValidation, TableReport
from paring.serve.tables import TableInputs
from paring.sources.table import TableNetwork
from paring.tabular.blending import blend, calibrated_loss, sharpness
from paring.tabular.corruption import Marginals, RowNumbers, corrupted_count
from paring.tabular.examples import Examples, Scores, folds
from paring.tabular.finetuning import FineTuner
from paring.tabular.kernel import fit_kernel
from paring.tabular.members import fit_boosting, fit_forest, fit_linear
from paring.tabular.model import Member, Model
from paring.tabular.pretraining import pretrain, untrained
from paring.tabular.problem import Problem
from paring.tabular.settings import Settings
from paring.tabular.sharing import FEWEST_GROUPS, count_groups
from paring.tabular.validation import validate
from paring.train.loop import Progress

_Maker = Callable[[Examples, np.random.Generator, bool], Member]  # the flag: whether it is the final fit


@dataclass(frozen=True)
class Fitted:
    inputs: TableInputs
    model: Model
    classes: tuple[str, ...]
    report: TableReport
    is_personal: bool = False  # whether it holds values of too few people to be saved


def fit(
    problem: Problem, settings: Settings, encoder: Fitted | None, seed: int, progress: Progress = lambda _: None
) -> Fitted:
    """Without targets, an encoder. A given `encoder` takes the place of pretraining."""
    start, targets = time.monotonic(), problem.targets
    progress("Pretraining")
    network, step = _encoder(problem, settings, encoder, seed)
    model, steps, validation = Model(network.eval()), [step or "The network wasn't pretrained."], None
    if targets:
        model, validation, more = _Learner(problem, settings, network, bool(step), seed, progress).learn()
        steps += more
    report = TableReport(
        source=problem.origin,
        task=targets.task if targets else "embedding",
        target=problem.inputs.target,
        labelled=len(problem.labelled),
        unlabelled=len(problem.unlabelled),
        validation=validation,
        columns=problem.columns,
        settings=asdict(replace(settings, width=network.shape.encoder[-1], depth=len(network.shape.encoder))),
        steps=steps,
        notes=problem.notes,
        seconds=time.monotonic() - start,
    )
    return Fitted(problem.inputs, model, targets.classes if targets else (), report, problem.is_personal)


def network_loss(problem: Problem, settings: Settings, encoder: Fitted | None, seed: int) -> float:
    """The network's cross-validated log loss or squared error: what tuning minimises."""
    network, step = _encoder(problem, settings, encoder, seed)
    learner = _Learner(problem, settings, network, bool(step), seed, lambda _: None)
    if not learner.folds:
        raise InputError(f"--tune needs at least 10 labelled rows to hold out; {problem.origin} has fewer.")
    return calibrated_loss(learner.network_scores()[1], learner.held)


@contextmanager
def _seeded(seed: int, stage: str) -> Iterator[np.random.Generator]:
    """Each stage has its own random numbers, so leaving one out changes no other. The caller's stay as they are."""
    generator = np.random.default_rng([seed, zlib.crc32(stage.encode())])
    with seeded(int(generator.integers(2**63))):
        yield generator


def _encoder(problem: Problem, settings: Settings, given: Fitted | None, seed: int) -> tuple[TableNetwork, str | None]:
    """And how it was pretrained, if it was."""
    if given:
        return given.model.network, f"The encoder came pretrained, on {given.report.unlabelled:,} rows."
    with _seeded(seed, "pretraining") as generator:
        if settings.pretrain_steps == 0:
            return untrained(problem.inputs.width, settings), None
        marginals = Marginals(problem.pool, problem.inputs.owners(), settings.replacement, settings.threshold)
        network, steps = pretrain(marginals, settings, generator, problem.groups)
    columns = len(problem.inputs.columns)
    return network, (
        f"The encoder was pretrained on {len(problem.pool):,} rows for {steps:,} steps, with "
        f"{corrupted_count(settings.corruption_rate, columns)} of {columns} columns replaced in each row."
    )


class _Learner:
    def __init__(
        self,
        problem: Problem,
        settings: Settings,
        encoder: TableNetwork,
        pretrained: bool,
        seed: int,
        progress: Progress,
    ) -> None:
        assert problem.targets is not None
        self._settings, self._encoder, self._pretrained = settings, encoder, pretrained
        self._seed, self._progress = seed, progress
        groups = problem.groups[: len(problem.labelled)]
        self._examples = Examples(problem.labelled, problem.targets.values, len(problem.targets.classes), groups)
        with _seeded(seed, "folds") as generator:
            self.folds: list[RowNumbers] = folds(self._examples, generator)
        self.held = self._examples.take(np.concatenate([np.empty(0, np.intp), *self.folds]))
        owners = problem.inputs.owners()
        self._makers: dict[str, _Maker] = {
            "Gaussian process": lambda part, generator, _: fit_kernel(
                part, problem.pool, problem.groups, owners, generator
            ),
            "Linear model": lambda part, generator, _: fit_linear(part, generator),
            "Random trees": fit_forest,
            BOOSTING: lambda part, generator, _: fit_boosting(part, generator),
        }

    def learn(self) -> tuple[Model, CrossValidation | None, list[str]]:
        name = NETWORK if self._pretrained else SCRATCH
        blended = self._settings.blend and count_groups(self._examples.groups) >= FEWEST_GROUPS
        names = [name, *(self._makers if blended else ())]
        rounds, validation, own = None, None, 1.0
        weights = np.full(len(names), 1 / len(names))
        if self.folds:
            rounds, scores = self._cross_validate(name)
            shares, weights = blend(np.stack([scores[name] for name in names]), self.held)
            validation = validate(scores, dict(zip(names, shares.tolist(), strict=True)), self.held, len(self.folds))
            own = sharpness(scores[name], self.held)
        self._progress("Fitting on all labels")
        with _seeded(self._seed, "final network") as generator:
            network = FineTuner(self._encoder, self._pretrained, self._settings, generator).fit(self._examples, rounds)
        network.gain.mul_(own)
        members = {name: weight for name, weight in zip(names[1:], weights[1:].tolist(), strict=True) if weight}
        fitted = tuple((weight, self._member(member, self._examples, final=True)) for member, weight in members.items())
        steps = [f"It was fine-tuned under an output head on {len(self._examples):,} labelled rows."]
        if members:
            steps.append(f"It was blended with: {', '.join(members)}.")
        if self._examples.classes and self.folds:
            steps.append("The probabilities were calibrated on the held-out rows.")
        return Model(network, float(weights[0]) / own, fitted), validation, steps

    def network_scores(self, encoder: TableNetwork | None = None) -> tuple[int, Scores]:
        """Of the model's own encoder, or of another that isn't pretrained."""
        with _seeded(self._seed, "fold networks") as generator:
            tuner = FineTuner(encoder or self._encoder, self._pretrained and not encoder, self._settings, generator)
            return tuner.cross_validate(self._examples, self.folds)

    def _cross_validate(self, name: str) -> tuple[int, dict[str, Scores]]:
        self._progress(f"Cross-validating: {name}")
        rounds, own = self.network_scores()
        scores = {name: own}
        if self._settings.compare and self._pretrained:
            self._progress(f"Cross-validating: {SCRATCH}")
            with _seeded(self._seed, "pretraining"):
                scratch = TableNetwork(self._encoder.shape)
            scores[SCRATCH] = self.network_scores(scratch)[1]
        for other in self._makers if self._settings.blend else [BOOSTING] * self._settings.compare:
            self._progress(f"Cross-validating: {other}")
            models = (self._member(other, self._examples.without(rows), final=False) for rows in self.folds)
            held = (self._examples.features[rows] for rows in self.folds)
            scores[other] = np.concatenate([model.scores(rows) for model, rows in zip(models, held, strict=True)])
        return rounds, scores

    def _member(self, name: str, examples: Examples, *, final: bool) -> Member:
        with _seeded(self._seed, name) as generator:
            return self._makers[name](examples, generator, final)
