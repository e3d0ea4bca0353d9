"""How every job starts: the original is captured, exported and run on the checked rows."""

from pathlib import Path

from paring.plan.checking import Candidate, Checker
from paring.plan.job import Job
from paring.plan.original import Original, export_original
from paring.train.loop import Progress

_LEAST_REFERENCE_SECONDS = 20


def start(job: Job, folder: Path, reference_seconds: float, progress: Progress) -> tuple[Original, Checker]:
    progress("Capturing and exporting the original")
    original = export_original(job.source, job.task, job.encoder, job.train, folder / "original")
    progress("Running the original on the checked rows")
    unchanged = Candidate("original", original.network, original.file, [])
    return original, Checker(job, unchanged, max(_LEAST_REFERENCE_SECONDS, reference_seconds))
