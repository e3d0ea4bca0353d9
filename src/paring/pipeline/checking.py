"""Checking exported candidates against the original, and choosing one."""

import time
from dataclasses import dataclass
from pathlib import Path

from paring.evaluation.preflight import make_judge
from paring.graph.network import Network
from paring.pipeline import describe
from paring.pipeline.disagreements import disagreements
from paring.pipeline.evidence import evidence
from paring.pipeline.job import Job
from paring.report.measurements import Disagreement, Measured, Quality, Report, describe_machine
from paring.runtime.encoders import Encoder, Runner, run_rows, run_within
from paring.runtime.recipe import Recipe
from paring.runtime.session import Session, file_megabytes
from paring.runtime.timing import THROUGHPUT_BATCH, Speed, time_serving, with_own_cache
from paring.tasks import Generation
from paring.tasks.task import Array
from paring.train.loop import Period

_LONGEST_FULL_TURN_SECONDS = 12
_TIMED_TOKENS_IN_A_PASSAGE = 50  # a passage costs about as much as this many generated tokens


@dataclass(frozen=True)
class Candidate:
    name: str
    network: Network
    file: Path
    steps: list[str]
    encoder: Encoder | None = None  # a student's own, if it isn't the job's
    recipe: Recipe | None = None


class Checker:
    """Uses as many of the job's checked rows as the original answers in about `seconds`."""

    def __init__(self, job: Job, original: Candidate, seconds: float) -> None:
        self._job = job
        self.original = original
        start = time.monotonic()
        outputs = run_within(self._runner(original), job.encoder, job.test, seconds)
        self._seconds = time.monotonic() - start
        self._judge = make_judge(job.task, job.metric, job.floor, outputs, job.labels, job.test, job.options)
        self.rows = job.test.take(slice(len(outputs)))
        self._qualities = {original.file: self._judge(outputs)}
        self._outputs: dict[Path, Array] = {}
        self._speeds: dict[Path, list[Speed]] = {}

    def _runner(self, candidate: Candidate) -> Runner:
        return self._job.task.digesting(Session(candidate.file, self._job.options.threads))

    def seconds_needed(self, timing: float, passes: float = 1) -> float:
        """An allowance for checking and timing all candidates, which cost this many `passes` of the original."""
        # A turn of timing is three padded batches for each file, or one if it takes seconds.
        batch = max(THROUGHPUT_BATCH, self._job.options.batch_size)
        rows = batch / _TIMED_TOKENS_IN_A_PASSAGE if self._job.task.name == Generation.name else batch
        once = 3.3 * rows * self._seconds / len(self.rows)
        turn = max(once, min(3 * once, _LONGEST_FULL_TURN_SECONDS))
        return passes * self._seconds + timing + turn + 2

    def holding(self, candidates: list[Candidate]) -> list[Candidate]:
        """Those before the first miss. Stopping there is what keeps the 95% true of the one chosen."""
        accepted = ("proven",) if self._job.options.strict else ("proven", "likely")
        for index, candidate in enumerate(candidates):
            if self.quality(candidate).verdict not in accepted:
                return candidates[:index]
        return candidates

    def quality(self, candidate: Candidate) -> Quality:
        if candidate.file not in self._qualities:
            outputs = run_rows(self._runner(candidate), candidate.encoder or self._job.encoder, self.rows)
            self._qualities[candidate.file], self._outputs[candidate.file] = self._judge(outputs), outputs
        return self._qualities[candidate.file]

    def disagreements(self, candidate: Candidate) -> list[Disagreement]:
        outputs = self._outputs.get(candidate.file)
        return [] if outputs is None else disagreements(self._job.task, self.rows, outputs, self._judge.original)

    def time(self, candidates: list[Candidate], seconds: float) -> None:
        """These and the original take turns."""
        options = self._job.options
        sessions = {
            it.file: with_own_cache(Session(it.file, options.serve_threads, takes_turns=True), it.encoder)
            for it in (self.original, *candidates)
        }
        self._speeds = time_serving(sessions, self._job.encoder, self.rows, options.batch_size, seconds)

    def speedup(self, candidate: Candidate) -> float:
        return self._speeds[self.original.file][0].median_ms / self._speeds[candidate.file][0].median_ms

    def measured(self, candidate: Candidate) -> Measured:
        file = candidate.file
        return Measured(candidate.name, file_megabytes(file), self._speeds.get(file, []), self._qualities.get(file))


def make_report(
    job: Job,
    checker: Checker,
    candidates: list[Candidate],
    chosen: Candidate,
    notes: list[str],
    period: Period,
    uncut: Network | None = None,
) -> Report:
    """`uncut` is what the chosen network started as, if that isn't the original."""
    original, quality = checker.original, checker.quality(chosen)
    if (late := -period.left()) > 0:
        notes = [*notes, f"Exporting and checking alone took {late:.0f} s longer than --time allowed."]
    return Report(
        source=job.source.origin.name,
        task=job.task.name,
        verdict=quality.verdict,
        improved=chosen is not original,
        speedup=checker.speedup(chosen),
        quality=quality,
        original=checker.measured(original),
        compressed=checker.measured(chosen),
        candidates=[checker.measured(candidate) for candidate in candidates],
        steps=chosen.steps,
        layers=describe.layers(uncut or original.network, chosen.network),
        evidence=evidence(job, len(checker.rows)),
        notes=[*notes, *chosen.network.untouched],
        machine=describe_machine(job.options.serve_threads),
        seconds=time.monotonic() - period.start,
    )
