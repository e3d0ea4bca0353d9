"""Telling which rows a verdict rests on, and what was left out of them."""

import numpy as np

from paring.data.rows import Rows
from paring.passes.job import Job
from paring.serve.encoding import TextEncoder
from paring.serve.prompts import PromptEncoder
from paring.serve.sequences import SequenceEncoder

_MOST_COUNTED_TRAINING_ROWS = 1000


def evidence(job: Job, checked: int) -> str:
    """`checked` of the job's test rows were used."""
    origin = f"{checked:,} rows {'of' if job.test_is_given else 'held out of'} {job.test.origin}"
    if checked < len(job.test):
        origin += f" (a random sample of {len(job.test):,}, to keep to the time)"
    sentences = [
        f"Quality was checked on {origin}.",
        f"Neither they nor their near-duplicates were used to train or shape any candidate; {len(job.train):,} other "
        f"rows were{'' if job.trains_on_labels else ', without their labels'}.",
        *job.notes,
        *_cut_texts(job, checked),
        _measure(job),
    ]
    return " ".join(sentences)


def _measure(job: Job) -> str:
    if isinstance(job.encoder, SequenceEncoder):
        return f"The model was led along {'the original' if job.labels is None else 'the label'}'s text for each."
    if isinstance(job.encoder, PromptEncoder):
        return f"A row is a passage of the text, of up to {job.encoder.inputs.max_length} tokens."
    if job.labels is None:
        return "No labels were used to check, so the measure is agreement with the original's own answers."
    return "If the original was trained on the checked rows, they flatter it and its copies."


def _cut_texts(job: Job, checked: int) -> list[str]:
    encoder = job.encoder
    if not isinstance(encoder, TextEncoder | SequenceEncoder):
        return []

    def count(rows: Rows) -> int:
        texts = encoder.texts(rows) if isinstance(encoder, SequenceEncoder) else encoder(rows)
        return int((texts.lengths >= encoder.inputs.max_length).sum())

    sample = job.train.take(np.random.default_rng(0).permutation(len(job.train))[:_MOST_COUNTED_TRAINING_ROWS])
    in_test, in_train = count(job.test.take(slice(checked))), round(count(sample) * len(job.train) / len(sample))
    if not in_test + in_train:
        return []
    about = "about " if len(sample) < len(job.train) else ""
    return [
        f"{in_test:,} of the checked texts and {about}{in_train:,} of the others reach the maximum length of "
        f"{encoder.inputs.max_length:,} tokens, and were cut there."
    ]
