"""Labelling rows with the teacher once, in its fastest faithful form, for all the students of a run."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import cached_property

import numpy as np
import torch

from paring.evaluation.verdict import with_labels
from paring.ir.network import Batch
from paring.ir.sublayer import Sublayer
from paring.passes.candidate import Candidate
from paring.passes.run import Run
from paring.serve.encoders import run_rows
from paring.train.cache import TeacherBatch
from paring.train.loader import TeacherLoader
from paring.train.schedule import Deadline
from paring.train.teacher import Teacher

_TEACHER_BATCHES = 3  # of the sample, which fix the scales of the loss
_SCORED_ROWS = 100
_MOST_FLOOR_USED = 0.5  # by a quantized model that answers in the teacher's place


class Labelling:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._quantized: Candidate | None = None

    @cached_property
    def teacher(self) -> Teacher:
        return Teacher(self._run.network, self._run.job.task, self._run.sample[:_TEACHER_BATCHES])

    @cached_property
    def loader(self) -> TeacherLoader:
        """A student must have been given to the teacher before, if it is to get hints."""
        run, job = self._run, self._run.job
        seed = job.options.seed + int(run.checkpoint.spent)  # a resumed run mustn't repeat its batches
        loader = TeacherLoader(self.teacher, job.train, job.encoder, seed, answer=self._faster_form())
        return run.resources.enter_context(closing(loader))

    def offer(self, whole: Candidate, floor_used: float) -> None:
        """The original in integers, which answers in the teacher's place if it is faithful and faster."""
        if floor_used <= _MOST_FLOOR_USED and not self._run.job.task.generates:
            self._quantized = whole

    def score_on_labels(self) -> float:
        """The teacher's, from 0 to 1, on a few validation rows; 0 if they have none that could be trained on."""
        job = self._run.job
        rows, labels = with_labels(job.validation, job.task) if job.trains_on_labels else (job.validation, None)
        if labels is None:
            return 0.0
        session = job.backend.open(self._quantized.file if self._quantized else self._run.original.file)
        outputs = run_rows(job.task.digesting(session), job.encoder, rows.take(slice(_SCORED_ROWS)))
        return job.task.metrics()[0].scorer(outputs, labels[: len(outputs)])(np.arange(len(outputs)))

    def label(self, candidates: list[Candidate], deadline: Deadline) -> list[Candidate]:
        loader = self.loader
        loader.label_ahead(self._run.schedule.steps("labelling", deadline), self._run.progress)
        return candidates

    def _faster_form(self) -> Callable[[Batch], TeacherBatch] | None:
        run, readouts = self._run, self.teacher.readouts
        if self._quantized is None or readouts is None or run.device.type != "cpu":
            return None
        network = self._quantized.network.copy(sharing=self._quantized.network)
        layers = {path: sublayer for path, sublayer in network.find(Sublayer).items() if path in readouts}
        for path, sublayer in layers.items():
            sublayer.readout = readouts[path]
        session = run.job.backend.open(run.export(network) if layers else self._quantized.file)

        def answer(batch: Batch) -> TeacherBatch:
            given = session.all_outputs({name: values.numpy() for name, values in batch.items()})
            count = len(given) - len(layers)
            outputs, hints = ([torch.from_numpy(array) for array in part] for part in (given[:count], given[count:]))
            joined = outputs[0] if count == 1 else torch.cat([part.reshape(len(part), -1) for part in outputs], 1)
            return TeacherBatch(batch, joined, {path: hint.half() for path, hint in zip(layers, hints, strict=True)})

        def is_faster() -> bool:
            start = time.monotonic()
            answer(run.sample[0])
            return time.monotonic() - start < run.seconds_per_batch

        return answer if run.schedule.number("labelling in integers", is_faster) else None
