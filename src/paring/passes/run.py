"""A job that is under way, and the passes that take it from the original to a list of candidates."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from paring.ir.cascade import Cascade, Stage
from paring.ir.network import Batch, Network
from paring.passes import describe
from paring.passes.budgets import Budgets
from paring.passes.candidate import Candidate
from paring.passes.job import Job, sample_batches
from paring.passes.original import Original
from paring.passes.pricing import Latency
from paring.passes.validation import Validation
from paring.serve.manifest import MODEL_FILE
from paring.serve.recipe import Recipe
from paring.train.checkpoint import Checkpoint
from paring.train.devices import mixed_precision
from paring.train.loop import Progress
from paring.train.schedule import Deadline, Schedule

_VALIDATION_SHARE, _LEAST_VALIDATION_SECONDS = 0.01, 1.0  # of the time, for the original's answers on that set


@dataclass(frozen=True)
class Pass:
    """`apply` gets the candidates so far, from the mildest on, and returns them with its own.

    The time that is left is shared among the passes to come by their `weight`. A pass with none is skipped.
    """

    apply: Callable[[list[Candidate], Deadline], list[Candidate]]
    weight: Callable[[], float] = lambda: 1.0


@dataclass(frozen=True)
class Run:
    job: Job
    original: Original
    device: torch.device
    folders: Iterator[Path]  # new ones, for scratch files and candidates
    progress: Progress
    checkpoint: Checkpoint
    schedule: Schedule
    notes: list[str] = field(default_factory=list)  # for the report
    unmet: list[str] = field(default_factory=list)  # what was asked of a method and isn't so, a sentence each
    resources: ExitStack = field(default_factory=ExitStack)  # closed after the last pass
    _latencies: dict[bool, Latency] = field(default_factory=dict)

    @cached_property
    def network(self) -> Network:
        """The original in float, where it trains."""
        return self.original.network.to(self.device)

    @cached_property
    def sample(self) -> list[Batch]:
        return sample_batches(self.job, self.device)

    @cached_property
    def seconds_per_batch(self) -> float:
        """That the original takes in torch. Its first run, which compiles kernels, isn't counted."""
        fullest = max(self.sample, key=lambda batch: next(iter(batch.values())).numel())
        seconds = []
        for batch in ({name: values[:1] for name, values in fullest.items()}, fullest):
            start = time.monotonic()
            with torch.no_grad(), mixed_precision(self.device):
                self.network(**batch).flatten()[:1].cpu()  # a GPU would still be at work
            seconds.append(time.monotonic() - start)
        return seconds[-1]

    @cached_property
    def validation(self) -> Validation:
        seconds = max(_LEAST_VALIDATION_SECONDS, _VALIDATION_SHARE * self.job.options.seconds)
        return Validation(self.job, self.network, self.schedule, seconds)

    @cached_property
    def budgets(self) -> Budgets:
        return Budgets(self.job, self.original, self.slowdown)

    def latency(self, integer: bool) -> Latency:
        """What the parts of the original cost, in float or in integers."""
        if integer not in self._latencies:
            self._latencies[integer] = Latency(self.network, self.job, integer, self.schedule)
        return self._latencies[integer]

    def slowdown(self, network: Network) -> float:
        """Its time on the target machine, as a multiple of its time here."""
        if self.job.target is None:
            return 1.0
        return self.latency(network.is_quantized).slowdown(network.to_float())

    def mean_milliseconds(self, files: Sequence[Path], seconds: float) -> list[float]:
        """Of the original and then of each file, in turns on the validation rows."""
        job, files = self.job, [self.original.file, *files]
        speeds = job.backend.time(
            {file: file for file in files}, job.encoder, job.validation, [job.options.batch_size], seconds
        )
        return [speeds[file][0].mean_ms for file in files]

    def new_file(self) -> Path:
        return next(self.folders) / MODEL_FILE

    def export(self, model: Stage) -> Path:
        return self.original.exporter.write(model, self.new_file())

    def export_cascade(self, cascade: Cascade, stage_files: Sequence[Path]) -> Path:
        return self.original.exporter.write_cascade(cascade, stage_files, self.new_file())

    def candidate(self, network: Network, recipe: Recipe, *, retrained: bool = False, **details: Any) -> Candidate:
        """For a network that descends from the original."""
        steps = describe.steps(self.network, network, retrained=retrained)
        return Candidate(
            name=recipe.name,
            network=network,
            export=lambda: self.export(network),
            steps=steps,
            recipe=recipe,
            **details,
        )
