"""How every job starts: all is read and checked, and the original is captured, exported and run."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
import torch

from paring.options import Options
from paring.pipeline.checking import Candidate, Checker
from paring.pipeline.identity import identity
from paring.pipeline.job import Job, prepare
from paring.pipeline.needs import check_memory
from paring.pipeline.original import Original, export_original
from paring.pipeline.request import Request
from paring.runtime.sequences import SequenceEncoder, with_answers
from paring.runtime.session import Session
from paring.train.devices import choose_device, working
from paring.train.journal import Journal
from paring.train.loop import Period, Progress

_LEAST_REFERENCE_SECONDS = 20
_SHORT_RUN_SHARE, _SHORT_RUN_SECONDS = 0.08, 5  # the same, where the time is short and Paring picked the rows
_TRAINING_FACTOR = 2


@dataclass(frozen=True)
class Run:
    """A job that is under way."""

    job: Job
    original: Original
    device: torch.device
    folders: Iterator[Path]  # new ones, for scratch files and candidates
    progress: Progress
    journal: Journal
    period: Period  # all of it, with what earlier runs had used


def read_job(request: Request[Options]) -> Job:
    request.progress("Reading the data and the model")
    job = prepare(
        request.model, request.data, request.eval_data, request.options, request.tokenizer, request.image_processor
    )
    check_memory(job)
    return job


@contextmanager
def started(
    request: Request[Options], job: Job, reference_seconds: float, *others: Job
) -> Iterator[tuple[Run, Checker]]:
    """`reference_seconds` are for the original's answers on the checked rows. `others` are a student's."""
    options, progress, journal = request.options, request.progress, request.journal
    with (
        journal.opened(lambda: identity(job, *others), request.started),
        tempfile.TemporaryDirectory(prefix="paring-") as scratch,
    ):
        folders = (Path(scratch) / str(number) for number in count())
        progress("Capturing and exporting the original")
        with working(options.threads):
            original = export_original(job.source, job.task, job.encoder, job.train, next(folders))
        journal.start_from(original.network, original.exporter.example)
        affordable = math.inf if job.test_is_given else max(_SHORT_RUN_SECONDS, _SHORT_RUN_SHARE * options.seconds)
        seconds = max(min(_LEAST_REFERENCE_SECONDS, affordable), reference_seconds)
        if isinstance(job.encoder, SequenceEncoder):
            progress("Writing the original's answers")
            job = _answered(job, job.encoder, Session(original.file, options.threads), seconds)
        progress("Running the original on the checked rows")
        checker = Checker(job, Candidate("original", original.network, original.file, []), seconds)
        start = request.started - journal.spent
        period = Period(start, start + options.seconds)
        yield Run(job, original, choose_device(options.device), folders, progress, journal, period), checker


def _answered(job: Job, encoder: SequenceEncoder, session: Session, seconds: float) -> Job:
    """An encoder-decoder model is led along the original's answers; or, to check it, along the labels."""
    shuffled = job.train.take(np.random.default_rng(job.options.seed).permutation(len(job.train)))
    test = encoder.answered(session, job.test, seconds) if job.labels is None else with_answers(job.test, job.labels)
    return replace(
        job,
        train=encoder.answered(session, shuffled, _TRAINING_FACTOR * seconds),
        validation=encoder.answered(session, job.validation, seconds / 5),
        test=test,
    )
