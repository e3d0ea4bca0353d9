"""Checking exported candidates against the original, and choosing one."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from paring.errors import InputError
from paring.graph.network import Network
from paring.plan.job import Job
from paring.plan.verdict import Judge
from paring.report.measurements import Measured, Quality
from paring.runtime.encoding import run_rows, run_within
from paring.runtime.session import Session, file_megabytes
from paring.runtime.timing import THROUGHPUT_BATCH, Speed, time_serving

_LEAST_SPEEDUP = 1.05  # less could be noise


@dataclass(frozen=True)
class Candidate:
    name: str
    network: Network
    file: Path
    steps: list[str]


class Checker:
    """Uses as many of the job's checked rows as the original answers in about `seconds`."""

    def __init__(self, job: Job, original: Candidate, seconds: float) -> None:
        self._job = job
        self.original = original
        start = time.monotonic()
        outputs = run_within(Session(original.file, job.options.threads), job.encoder, job.check, seconds)
        self._seconds = time.monotonic() - start
        if not np.isfinite(outputs).all():
            raise InputError(
                f"The original model gives NaN or infinity on rows of {job.check.origin}. Repair it or them."
            )
        used = slice(len(outputs))
        self.rows = job.check.take(used)
        self._judge = Judge(job.task, job.metric, job.floor, outputs, None if job.labels is None else job.labels[used])
        self._qualities = {original.file: self._judge(outputs)}
        self._speeds: dict[Path, list[Speed]] = {}

    def seconds_needed(self, timing: float) -> float:
        """An allowance for checking and timing all candidates, which together cost less than the original."""
        # A turn of timing is three padded batches for each file, however long those take.
        turn = 10 * max(THROUGHPUT_BATCH, self._job.options.batch_size) * self._seconds / len(self.rows)
        return self._seconds + timing + turn + 2

    def holding(self, candidates: list[Candidate]) -> list[Candidate]:
        """Those before the first miss. Stopping there is what keeps the 95% true of the one chosen."""
        accepted = ("proven",) if self._job.options.strict else ("proven", "likely")
        for index, candidate in enumerate(candidates):
            if self.quality(candidate).verdict not in accepted:
                return candidates[:index]
        return candidates

    def quality(self, candidate: Candidate) -> Quality:
        if candidate.file not in self._qualities:
            outputs = run_rows(Session(candidate.file, self._job.options.threads), self._job.encoder, self.rows)
            self._qualities[candidate.file] = self._judge(outputs)
        return self._qualities[candidate.file]

    def fastest(self, candidates: list[Candidate], seconds: float) -> Candidate | None:
        """Time these beside the original. None if none is clearly faster."""
        options = self._job.options
        files = [candidate.file for candidate in (self.original, *candidates)]
        sessions = {file: Session(file, options.serve_threads, takes_turns=True) for file in files}
        self._speeds = time_serving(sessions, self._job.encoder, self.rows, options.batch_size, seconds)
        best = max(candidates, key=self.speedup, default=None)
        return best if best and self.speedup(best) >= _LEAST_SPEEDUP else None

    def speedup(self, candidate: Candidate) -> float:
        return self._speeds[self.original.file][0].median_ms / self._speeds[candidate.file][0].median_ms

    def measured(self, candidate: Candidate) -> Measured:
        file = candidate.file
        return Measured(candidate.name, file_megabytes(file), self._speeds.get(file, []), self._qualities.get(file))
