"""Making and exporting the candidates, from the mildest to the deepest."""

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch

from paring.distillation.budget import cost_of
from paring.distillation.folding import fold_entries
from paring.distillation.run import distill, stages_for
from paring.graph.experts import Experts
from paring.graph.integers import IntegerTable
from paring.graph.network import Network
from paring.plan import describe
from paring.plan.checking import Candidate
from paring.plan.job import Job, token_counts
from paring.plan.ladder import AIMS_WITH_LABELS, AIMS_WITHOUT_LABELS, Ladder, Rung
from paring.plan.original import Original
from paring.plan.pricing import Latency
from paring.plan.steering import Steering
from paring.quantization.calibrate import quantize_products
from paring.quantization.retrain import retrain_at_once
from paring.quantization.tables import quantize_tables
from paring.runtime.manifest import MODEL_FILE
from paring.train.lessons import Lessons, shuffled_batches
from paring.train.loop import Period, Progress
from paring.train.teacher import Teacher

_SAMPLE_ROWS = 256
_SAMPLE_BATCHES = 6
_STEERING_SHARE = 0.005  # of the time, for one pass of the teacher over the steering rows
_LEAST_STEERING_SECONDS = 2
_RETRAINING_SHARE = 0.03
# Tables go to 4 bits if that alone causes no more strain than this. It buys size and no speed, so tables
# that are small at 8 bits get less leeway.
_TABLE_STRAIN, _SMALL_TABLE_STRAIN = 0.6, 0.1
_SMALL_TABLE_BYTES = 16_000_000


class Workshop:
    def __init__(self, job: Job, original: Original, device: torch.device, folder: Path, progress: Progress) -> None:
        self._job = job
        self._original = original
        self._float = original.network.to(device)
        self._folders: Iterator[Path] = (folder / f"candidate-{number}" for number in count())
        self._progress = progress
        self.notes: list[str] = []
        generator = np.random.default_rng(job.options.seed)
        self._token_counts = token_counts(job, generator)
        rows = job.train.take(generator.permutation(len(job.train))[:_SAMPLE_ROWS])
        self._sample = list(islice(shuffled_batches(rows, job.encoder, generator, device), _SAMPLE_BATCHES))
        self._teacher = Teacher(self._float, job.task, self._sample)
        self._steering = Steering(
            job, self._teacher, max(_LEAST_STEERING_SECONDS, job.options.seconds * _STEERING_SHARE)
        )

    def exact(self) -> Candidate:
        """Only the savings that change no answer."""
        return self._export("float, exact savings", self._float)

    def candidates(self, period: Period) -> list[Candidate]:
        job = self._job
        self._progress("Quantizing the whole model")
        started = time.monotonic()
        self._original.exporter.prepare(self._float)
        converting = time.monotonic() - started
        whole = self._float.copy()
        quantize_tables(whole, 8)
        quantize_products(whole, self._sample)
        made = [self._export("int8", whole)]
        # Each cut of channels needs a conversion of its own.
        finishing = time.monotonic() - started + converting * (2 if self._float.bundles() else -1)
        retraining = job.options.seconds * _RETRAINING_SHARE
        prunes = self._can_prune(period.left() - finishing - retraining)
        table_bits = self._table_bits() if prunes else 8

        with closing(Lessons(self._teacher, job.train, job.encoder, job.options.seed)) as lessons:
            # The pruned candidates together are about as much work to finish as the whole model was.
            rungs = self._distill(lessons, Period.lasting(period.left() - finishing - retraining)) if prunes else []
            for index, rung in enumerate(rungs):
                self._progress("Quantizing the pruned models")
                fold_entries(rung.network, self._sample)
                quantize_tables(rung.network, table_bits, self._token_counts)
                quantize_products(rung.network, self._sample)
                share = Period.lasting(min(retraining, period.left() - finishing * rung.cost) / (len(rungs) - index))
                retrained = self._retrain(rung.network, lessons, share)
                made.append(self._export(f"int8, layers cut to {rung.cost:.0%}", rung.network, retrained))
            if not rungs and self._retrain(whole, lessons, Period.lasting(min(retraining, period.left() - finishing))):
                made = [self._export("int8", whole, retrained=True)]
        return made

    def _retrain(self, network: Network, lessons: Lessons, period: Period) -> bool:
        if period.left() < 20 * self._teacher.seconds_per_batch:
            return False
        return retrain_at_once(
            network, lessons, error=self._steering.divergence, period=period, progress=self._progress
        )

    def _can_prune(self, seconds: float) -> bool:
        if self._float.find(Experts):
            self.notes.append("Nothing was pruned: it is a mixture of experts.")
            return False
        if not self._float.bundles() and not any(layer.units for layer, _ in self._float.sublayers()):
            self.notes.append("Nothing was pruned: it has no heads, neurons or channels that are free to go.")
            return False
        if seconds < 150 * self._teacher.seconds_per_batch:
            self.notes.append("Nothing was pruned: --time left no room for training. Allow more.")
            return False
        return True

    def _distill(self, lessons: Lessons, period: Period) -> list[Rung]:
        job = self._job
        self._progress("Measuring what each part costs")
        prices = Latency(self._float, job, next(self._folders), integer=True)
        batches = period.length / self._teacher.seconds_per_batch
        student = self._float.copy()
        self._teacher.enrol(student)
        aims = AIMS_WITHOUT_LABELS if job.labels is None else AIMS_WITH_LABELS
        ladder = Ladder(student, lambda: self._steering.strain(student), lambda: cost_of(student, prices), aims)
        stages = distill(
            student,
            lessons,
            pricing=prices,
            guide=ladder,
            period=Period(time.monotonic(), period.end),
            batches=batches,
            stages=stages_for(batches),
            seed=job.options.seed,
            progress=self._progress,
        )
        rungs = ladder.climb(stages)
        if job.target and rungs:
            self.notes.append(describe.on_target(job.target, prices.slowdown(rungs[-1].network)))
        return rungs

    def _table_bits(self) -> int:
        trial = self._float.copy()
        quantize_tables(trial, 4, self._token_counts)
        small = sum(table.codes.numel() for table in trial.find(IntegerTable).values()) < _SMALL_TABLE_BYTES
        return 4 if self._steering.strain(trial) <= (_SMALL_TABLE_STRAIN if small else _TABLE_STRAIN) else 8

    def _export(self, name: str, network: Network, retrained: bool = False) -> Candidate:
        network.drop_readouts()
        file = self._original.exporter.write(network, next(self._folders) / MODEL_FILE)
        return Candidate(name, network, file, describe.steps(self._float, network, retrained=retrained))
