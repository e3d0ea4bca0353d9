"""The cascade's passes of `compress`: training a first stage, and turning models into a fine path of candidates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from paring.cascade.choice import Chain, Option, best_chain
from paring.cascade.first_stage import train_first_stage
from paring.cascade.path import ALWAYS, Point
from paring.cascade.routing import StageRouter
from paring.ir.cascade import Cascade, Gate, Stage
from paring.ir.first_stage import FirstStage
from paring.ir.network import Network
from paring.passes import describe
from paring.passes.candidate import Candidate
from paring.passes.labelling import Labelling
from paring.passes.run import Run
from paring.passes.validation import validation_rows
from paring.serve.cascade import Exit, FirstStageSizes
from paring.serve.encoding import TextEncoder
from paring.serve.recipe import Recipe
from paring.train.schedule import Deadline


@dataclass(frozen=True)
class CascadeConfig:
    step: float = 1.05  # how much faster each candidate is than the one before
    timing_seconds: float = 0.2  # for each stage
    fewest_rows: int = 400  # of the validation set, however short the time
    slowest_stage: float = 0.6  # as a share of the last one's time
    fallback_risk: float = 0.005  # the share of its answers that may differ, for each point of the floor
    trusted_labels: float = 0.8  # the original's score on the labels, from which they stand in for its answers


CONFIG = CascadeConfig()
_ADDING_UP = ("size", "memory", "latency_p95")  # budgets that every stage counts against


class Cascades:
    def __init__(self, run: Run, labelling: Labelling, allowed: bool) -> None:
        self._run, self._labelling = run, labelling
        limits = run.budgets.limits
        # A cascade buys mean speed alone, so it is never the mildest way to meet other budgets.
        wants_speed = not limits or any(name not in _ADDING_UP for name in limits)
        self.applies = allowed and wants_speed and run.job.task.decisions is not None
        self.first_stage = self._loaded_first_stage()
        self._files: dict[Stage, Path] = {}
        self._options: list[Option] = []
        self._original_ms = math.inf

    @property
    def can_have_first_stage(self) -> bool:
        """An answerer compares a question with its context, which convolutions can't."""
        return self.applies and self._run.job.task.decisions != "span" and self._embeddings is not None

    def train_first_stage(self, candidates: list[Candidate], deadline: Deadline) -> list[Candidate]:
        run, cache = self._run, self._labelling.loader.cache
        if len(cache) and self._embeddings is not None:
            self.first_stage = train_first_stage(
                run.job,
                self._embeddings,
                cache,
                use_labels=self._labelling.score_on_labels() >= CONFIG.trusted_labels,
                schedule=run.schedule,
                deadline=deadline,
                progress=run.progress,
            ).cpu()
            run.checkpoint.save_tensors(
                "first stage", self.first_stage.state_dict(), sizes=vars(self.first_stage.sizes)
            )
        return candidates

    def first_stage_floor_used(self) -> float:
        """If it answered every row."""
        if self.first_stage is None:
            return math.inf
        return self._run.validation.floor_used_by(self._run.job.backend.open(self._file(self.first_stage)))

    def path(self, candidates: list[Candidate], deadline: Deadline) -> list[Candidate]:
        """The single models as far as the cascade's last stage, and then its thresholds."""
        if not candidates:
            return candidates
        self._run.progress("Choosing the stages of a cascade")
        uncut = max(
            (index for index, item in enumerate(candidates) if item.recipe and item.recipe.cost == 1), default=0
        )
        singles = candidates[uncut:]
        self._options = self._timed_options(singles)
        if len(self._options) < 2:
            return candidates
        row_seconds = sum(option.mean_ms for option in self._options) / self._run.job.options.batch_size / 1000
        count = self._run.schedule.number(
            "cascade rows", lambda: max(CONFIG.fewest_rows, deadline.left() / 2 / row_seconds)
        )
        for index, single in enumerate(singles):
            last, *later = self._options[index:]
            early = [option for option in later if option.mean_ms <= CONFIG.slowest_stage * last.mean_ms]
            if chain := self._best_chain(early, last, count):
                return [*candidates[: uncut + index + 1], *self._candidates(chain, single)]
        return candidates

    def fallback(self, exact: Candidate) -> Candidate | None:
        """For when even the whole model in integers fails the test: the rows that it is unsure of go on to float.

        The test rows have been seen by then, so there is no path to choose from, only one point of very low risk.
        """
        if not self._options:
            return None
        (last,) = self._timed_options([exact], "fallback times")[:1]
        early = [option for option in self._options if option.mean_ms < last.mean_ms]
        chain = self._best_chain(early, last, CONFIG.fewest_rows)
        most_risk = CONFIG.fallback_risk * self._run.job.floor / self._run.job.metric.floor
        safe = [point for point in chain.points if point.risk <= most_risk] if chain else []
        return self._candidate(chain, safe[-1], self._router(chain, exact)) if chain and safe else None

    def _timed_options(self, singles: list[Candidate], name: str = "stage times") -> list[Option]:
        """These models, and then the stages that are no candidates by themselves."""
        models: list[tuple[str, Stage, Path, Recipe | None]]
        models = [(item.name, item.network, item.file, item.recipe) for item in singles]
        models += [(label, stage, self._file(stage), None) for label, stage in self._other_stages()]
        files, seconds = [model[2] for model in models], CONFIG.timing_seconds * (len(models) + 1)
        self._original_ms, *mean_ms = self._run.schedule.numbers(
            name, partial(self._run.mean_milliseconds, files, seconds)
        )
        return [Option(*model, milliseconds) for model, milliseconds in zip(models, mean_ms, strict=False)]

    def _best_chain(self, early: list[Option], last: Option, rows: float) -> Chain | None:
        if not any(self._fits([option, last]) for option in early):
            return None
        job, early = self._run.job, sorted(early, key=lambda option: option.mean_ms)
        some = validation_rows(job).take(slice(int(min(rows, len(job.validation) * 2))))
        return best_chain(job, self._gate, some, early, last, self._fits, self._original_ms)

    @cached_property
    def _embeddings(self) -> Tensor | None:
        encoder = self._run.job.encoder
        if not isinstance(encoder, TextEncoder):
            return None
        return self._run.network.word_table(encoder.tokenizer.get_vocab_size())

    @cached_property
    def _gate(self) -> Gate:
        encoder, kind = self._run.job.encoder, self._run.job.task.decisions
        assert kind
        return Gate(kind, _deciding_tokens(encoder) if kind == "tags" and isinstance(encoder, TextEncoder) else None)

    def _loaded_first_stage(self) -> FirstStage | None:
        tensors = self._run.checkpoint.load_tensors("first stage")
        if tensors is None:
            return None
        stage = FirstStage(FirstStageSizes(**self._run.checkpoint.fact("sizes")))
        stage.load_state_dict(tensors)
        return stage.eval().requires_grad_(False)

    def _other_stages(self) -> Iterator[tuple[str, Stage]]:
        if self.first_stage:
            yield "convolutions", self.first_stage
        if earlier := self._run.job.source.cascade:
            yield from ((f"the source's stage {number}", stage) for number, stage in enumerate(earlier.early, 1))

    def _file(self, stage: Stage) -> Path:
        if stage not in self._files:
            self._files[stage] = self._run.export(stage)
        return self._files[stage]

    def _fits(self, stages: Sequence[Option]) -> bool:
        budgets = self._run.budgets
        names = [name for name in budgets.limits if name in _ADDING_UP]
        values = [self._static_values(stage, names) for stage in stages]
        return budgets.worst_excess({name: sum(own[name] for own in values) for name in names}) <= 1

    def _static_values(self, stage: Option, names: list[str]) -> dict[str, float]:
        network = stage.model if isinstance(stage.model, Network) else self._run.network
        measure = partial(self._run.budgets.measure, network, stage.file, names)
        values = self._run.schedule.numbers(f"costs of {stage.name}", lambda: list(measure().values())) if names else []
        return dict(zip(names, values, strict=True))

    def _router(self, chain: Chain, last: Candidate) -> StageRouter:
        return StageRouter(self._run.job, self._gate, [stage.file for stage in chain.stages[:-1]], chain.exits, last)

    def _candidates(self, chain: Chain, last: Candidate) -> Iterator[Candidate]:
        router, milliseconds = self._router(chain, last), chain.stages[-1].mean_ms
        for point in chain.points:
            if point.mean_ms * CONFIG.step <= milliseconds:
                milliseconds = point.mean_ms
                yield self._candidate(chain, point, router)

    def _candidate(self, chain: Chain, point: Point, router: StageRouter) -> Candidate:
        """Stages that no row can reach are left out, as far as a network is left to end with."""
        run, count = self._run, len(chain.stages)
        for number, threshold in enumerate(point.thresholds):
            if threshold == ALWAYS and number > 0 and isinstance(chain.stages[number].model, Network):
                count = min(count, number + 1)
        stages = chain.stages[:count]
        exits = [replace(exit, threshold=own) for exit, own in zip(chain.exits, point.thresholds, strict=True)]
        cascade = Cascade([stage.model for stage in stages], [*exits, Exit()][:count], self._gate)
        steps = describe.cascade(run.network, cascade, [stage.name for stage in stages])
        recipes = [stage.recipe for stage in stages if stage.recipe]
        return Candidate(
            name=f"cascade, {' / '.join(f'{100 * share:.0f}' for share in point.shares[:count])}% of the rows",
            network=cascade.last,
            export=lambda: run.export_cascade(cascade, [stage.file for stage in stages]),
            steps=steps,
            recipe=replace(recipes[0], cascade=True),
            cascade=cascade,
            parts={stage.name: stage.file for stage in stages},
            route=partial(router.route, point.thresholds),
        )


def _deciding_tokens(encoder: TextEncoder) -> Tensor:
    """A word has the tag of its first token. So special tokens don't count, nor those marked as going on a word."""
    tokenizer = encoder.tokenizer
    mark = getattr(tokenizer.model, "continuing_subword_prefix", None)
    vocabulary = tokenizer.get_vocab()
    deciding = torch.ones(max(vocabulary.values()) + 1, dtype=torch.bool)
    deciding[[number for token, number in vocabulary.items() if mark and token.startswith(mark)]] = False
    deciding[tokenizer.encode("").ids] = False
    return deciding
