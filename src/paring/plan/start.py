"""How every job starts: the original is captured, exported and run on the checked rows."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from paring.plan.checking import Candidate, Checker
from paring.plan.job import Job
from paring.plan.original import Original, export_original
from paring.runtime.sequences import SequenceEncoder, with_answers
from paring.runtime.session import Session
from paring.train.loop import Progress

_LEAST_REFERENCE_SECONDS = 20
_TRAINING_FACTOR = 2


def start(job: Job, folder: Path, reference_seconds: float, progress: Progress) -> tuple[Job, Original, Checker]:
    progress("Capturing and exporting the original")
    original = export_original(job.source, job.task, job.encoder, job.train, folder / "original")
    seconds = max(_LEAST_REFERENCE_SECONDS, reference_seconds)
    if isinstance(job.encoder, SequenceEncoder):
        progress("Writing the original's answers")
        job = _answered(job, job.encoder, Session(original.file, job.options.threads), seconds)
    progress("Running the original on the checked rows")
    unchanged = Candidate("original", original.network, original.file, [])
    return job, original, Checker(job, unchanged, seconds)


def _answered(job: Job, encoder: SequenceEncoder, session: Session, seconds: float) -> Job:
    """An encoder-decoder model is led along the original's answers; or, to check it, along the labels."""
    shuffled = job.train.take(np.random.default_rng(job.options.seed).permutation(len(job.train)))
    return replace(
        job,
        train=encoder.answered(session, shuffled, _TRAINING_FACTOR * seconds),
        steer=encoder.answered(session, job.steer, seconds / 5),
        check=encoder.answered(session, job.check, seconds)
        if job.labels is None
        else with_answers(job.check, job.labels),
    )
