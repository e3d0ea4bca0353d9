"""Training on the user's labels: as a part of the loss, or to fine-tune the original first."""

from collections.abc import Iterator
from itertools import chain, count, islice

import numpy as np
import torch
from numpy.typing import NDArray

from paring.data.rows import Rows
from paring.evaluation.verdict import has_label, with_labels
from paring.ir.network import Batch, Network
from paring.passes.job import Job
from paring.serve.session import Feed
from paring.tasks import Generation
from paring.train.fine_tuning import Labelled, fine_tune
from paring.train.loader import Labeller, numbered_batches
from paring.train.loop import Progress
from paring.train.schedule import Deadline, Schedule
from paring.train.teacher import Loss

_HELD_OUT_BATCHES = 16


def labeller_of(job: Job, rows: Rows) -> Labeller | None:
    """None if the rows have no labels. A language model's are its own tokens."""
    if isinstance(job.task, Generation):
        return _next_tokens
    if (labels := with_labels(rows, job.task)[1]) is None:
        return None
    present = np.ones(len(rows), bool) if job.task.empty_label_counts else has_label(rows)
    positions = present.cumsum() - 1

    def label(batch: Batch, numbers: NDArray[np.intp]) -> Batch:
        some, device = present[numbers], next(iter(batch.values())).device
        if not some.any():
            return {}

        def feed() -> Feed:
            whole = job.encoder(rows.take(numbers)).feed(np.arange(len(numbers)))
            return {name: array[some] for name, array in whole.items()}

        found = {"rows": np.flatnonzero(some), "values": job.task.targets(labels[positions[numbers[some]]], feed)}
        return {name: torch.tensor(array, device=device) for name, array in found.items()}

    return label


def _next_tokens(batch: Batch, _: NDArray[np.intp]) -> Batch:
    ids = batch["input_ids"]
    return {"rows": torch.arange(len(ids), device=ids.device), "values": ids.where(batch["attention_mask"] != 0, -1)}


def fine_tuned(
    job: Job, original: Network, loss: Loss, seconds: float, schedule: Schedule, progress: Progress
) -> tuple[Network, str]:
    """The network to imitate from here on, and a sentence on how it came about."""
    generator = np.random.default_rng(job.options.seed)

    def labelled(rows: Rows) -> Iterator[Labelled]:
        rows = with_labels(rows, job.task)[0]
        label = labeller_of(job, rows)
        assert label
        for batch, numbers in numbered_batches(rows, job.encoder, generator, original.device):
            yield batch, label(batch, numbers)["values"]

    batches = chain.from_iterable(labelled(job.train) for _ in count())
    held_out = list(islice(labelled(job.validation), _HELD_OUT_BATCHES))
    steps = schedule.steps("fine-tuning", Deadline.after(seconds))
    if tuned := fine_tune(original, loss, batches, held_out, steps, progress):
        return tuned, "The float model was first fine-tuned on the labels, and then was the target."
    return original, "Fine-tuning gained nothing on the held-out rows, so the original was the target."
