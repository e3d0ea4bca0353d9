"""Running exported candidates on the test set, and timing them in turns with the original."""

import math
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from paring.evaluation.preflight import make_judge
from paring.passes.candidate import Candidate
from paring.passes.job import Job
from paring.passes.validation import run_scheduled
from paring.pipeline.disagreements import disagreements
from paring.report.measurements import Disagreement, Measured, Quality, StageUse
from paring.serve.encoders import Runner, run_rows
from paring.serve.recipe import LOSSLESS
from paring.serve.session import file_megabytes
from paring.serve.timing import THROUGHPUT_BATCH, Speed, reported_sizes
from paring.tasks.task import Array
from paring.train.schedule import Schedule

_TIMING_SHARE, _MOST_TIMING_SECONDS = 0.025, 10.0
_ROWS_IN_THE_FLOOR, _MOST_EXTRA_SHARE = 7, 0.1  # the floor should be worth so many; of the time, to get them
_TIMED_TOKENS_IN_A_PASSAGE = 50  # a passage costs about as much as this many generated tokens
_BATCHES_IN_A_TURN = 8  # of the original's, without padding: each file runs two padded ones


class Checker:
    """Uses as many of the job's test rows as the original answers in about `seconds`."""

    def __init__(self, job: Job, original: Candidate, seconds: float, schedule: Schedule) -> None:
        self._job, self.original = job, original
        # Few rows leave a candidate no room to differ at all. Each of a language model's holds many predictions.
        fewest = 0 if job.metric.relative else _ROWS_IN_THE_FLOOR * 100 / max(job.floor, 1e-3)
        needed = fewest, max(seconds, _MOST_EXTRA_SHARE * job.options.seconds)
        start = time.monotonic()
        outputs = run_scheduled(
            self._runner(original.file), job.encoder, job.test, schedule, "test rows", seconds, needed
        )
        self.seconds = time.monotonic() - start  # that the original takes for them
        self._judge = make_judge(job.task, job.metric, job.floor, outputs, job.labels, job.test, job.options)
        self.rows = job.test.take(slice(len(outputs)))
        self.qualities: dict[Candidate, Quality] = {original: self._judge(outputs)}
        self.speeds: dict[Candidate, list[Speed]] = {}
        self._outputs: dict[Candidate, Array] = {}
        self._judged: dict[Candidate, Quality] = {}
        self._timing_seconds = min(_MOST_TIMING_SECONDS, _TIMING_SHARE * job.options.seconds)

    def seconds_needed(self, passes: float) -> float:
        """For timing, and for running candidates that together cost this many `passes` of the original."""
        rows: float = max(THROUGHPUT_BATCH, self._job.options.batch_size)
        if self._job.task.generates:
            rows /= _TIMED_TOKENS_IN_A_PASSAGE
        turn = _BATCHES_IN_A_TURN * rows * self.seconds / len(self.rows)
        return passes * self.seconds + max(self._timing_seconds, self._timing_seconds / 2 + turn)

    def outputs(self, candidate: Candidate) -> Array:
        """Of its exported file."""
        if candidate not in self._outputs:
            encoder = (candidate.job or self._job).encoder
            self._outputs[candidate] = run_rows(self._runner(candidate.file), encoder, self.rows)
        return self._outputs[candidate]

    def quality(self, candidate: Candidate) -> Quality:
        """Of its exported file."""
        if candidate not in self._judged:
            self._judged[candidate] = self._judge(self.outputs(candidate), lossless=candidate.recipe == LOSSLESS)
        return self._judged[candidate]

    def quality_from_parts(self, candidate: Candidate) -> Quality:
        """A cascade isn't exported for this: its answers are put together from those of its stages' files."""
        if candidate.route is None:
            return self.quality(candidate)
        return self._judge(candidate.route(self.rows, self.outputs).outputs)

    def time(self, candidates: Sequence[Candidate], longer: float = 1.0) -> None:
        """These and the original take turns. Earlier times are dropped, as they can't be compared with these."""
        job, files = self._job, {candidate: candidate.file for candidate in (self.original, *candidates)}
        sizes = reported_sizes(job.options.batch_size)
        self.speeds = job.backend.time(files, job.encoder, self.rows, sizes, longer * self._timing_seconds)

    def speedup(self, candidate: Candidate) -> float:
        return self.speeds[self.original][0].mean_ms / self.speeds[candidate][0].mean_ms

    def measured(self, candidate: Candidate) -> Measured:
        from_parts = candidate.parts and candidate not in self._outputs
        megabytes = math.fsum(map(file_megabytes, candidate.parts.values() if from_parts else [candidate.file]))
        return Measured(candidate.name, megabytes, self.speeds.get(candidate, []), self.qualities.get(candidate))

    def stage_uses(self, candidate: Candidate) -> list[StageUse]:
        if candidate.route is None:
            return []
        stages = candidate.route(self.rows, self.outputs).stages
        errors = self._job.task.score_errors(self.outputs(candidate), self._judge.original)
        return [
            StageUse(
                name,
                file_megabytes(file),
                float(np.mean(stages == number)),
                float(errors[stages == number].mean()) if (stages == number).any() else None,
            )
            for number, (name, file) in enumerate(candidate.parts.items())
        ]

    def disagreements(self, candidate: Candidate) -> list[Disagreement]:
        outputs = self._outputs.get(candidate)
        return [] if outputs is None else disagreements(self._job.task, self.rows, outputs, self._judge.original)

    def _runner(self, file: Path) -> Runner:
        return self._job.task.digesting(self._job.backend.open(file))
