"""How far a network is from the original on the validation set, which is neither trained on nor reported."""

import math

import numpy as np
import torch

from paring.data.rows import Rows, text_rows
from paring.evaluation.verdict import Judge
from paring.ir.network import Network, to_batch
from paring.passes.job import Job
from paring.serve.encoders import Runner, run_within
from paring.serve.encoding import Encoder
from paring.serve.session import Feed
from paring.tasks.task import Array, all_finite
from paring.train.augment import remix
from paring.train.devices import run_network
from paring.train.schedule import Schedule

_ROWS_BY_CHANCE = 2
_MOST_KEPT_BYTES = 500_000_000


def validation_rows(job: Job) -> Rows:
    """The original may know these by heart, and would then agree with a damaged copy on them.

    So if the test set is one that it hasn't seen, every other text is remixed.
    """
    rows = job.validation
    if not (rows.is_text and job.test_is_given):
        return rows
    mixed = remix(rows, len(rows), np.random.default_rng(job.options.seed))
    pairs = zip(rows.inputs.values(), mixed.inputs.values(), strict=True)
    return text_rows(*(np.stack(pair, 1).ravel() for pair in pairs))


def run_scheduled(
    model: Runner,
    encoder: Encoder,
    rows: Rows,
    schedule: Schedule,
    name: str,
    seconds: float,
    needed: tuple[float, float] = (0, 0),
) -> Array:
    """The outputs for as many of the first rows as take about `seconds`, or as the schedule has fixed.

    `needed` is a number of rows that is worth more time, and the most seconds that they may add.
    """
    parts: list[Array] = []

    def count() -> int:
        parts.append(run_within(model, encoder, rows, seconds))
        if len(more := rows.take(slice(len(parts[0]), int(min(needed[0], len(rows)))))):
            parts.append(run_within(model, encoder, more, needed[1]))
        return sum(map(len, parts))

    fixed = int(schedule.number(name, count))
    return np.concatenate(parts) if parts else run_within(model, encoder, rows.take(slice(fixed)), math.inf)


class Validation:
    """Uses as many of the validation rows as the `original` answers in about `seconds`."""

    def __init__(self, job: Job, original: Network, schedule: Schedule, seconds: float) -> None:
        self._task = job.task
        self._feeds: list[Feed] = []
        self._outputs: list[Array] = []  # for the first feeds only: a language model's logits are huge

        def answer(feed: Feed) -> Array:
            outputs = run_network(original, feed)
            if len(self._outputs) == len(self._feeds) and sum(kept.nbytes for kept in self._outputs) < _MOST_KEPT_BYTES:
                self._outputs.append(outputs)
            self._feeds.append(feed)
            digests.append(job.task.digest(outputs, feed))
            return digests[-1]

        digests: list[Array] = []
        run_scheduled(answer, job.encoder, validation_rows(job), schedule, "validation rows", seconds)
        wanted = np.concatenate(digests)
        # Labels would mislead here, since the original may have been trained on these very rows.
        agreement = job.task.agreement()
        floor = agreement.floor * job.floor / job.metric.floor
        self._judge = Judge(job.task, agreement, floor, wanted, None)
        self.noise = (
            100 * _ROWS_BY_CHANCE / len(wanted) / max(floor, 1e-9) * (not agreement.relative)
        )  # as a share of the floor

    def floor_used(self, network: Network) -> float:
        """The agreement with the original that is lost, as a share of what the floor allows without labels."""
        return self.floor_used_by(lambda feed: run_network(network, feed))

    def floor_used_by(self, model: Runner) -> float:
        outputs = np.concatenate([self._task.digest(model(feed), feed) for feed in self._feeds])
        if not all_finite(outputs):
            return math.inf
        return max(0.0, self._judge.drop(outputs)) / max(self._judge.floor, 1e-9)

    def divergence(self, network: Network) -> float:
        """A smooth measure, which can tell apart two networks that are close."""
        each = []
        for feed, wanted in zip(self._feeds, self._outputs, strict=False):
            both = run_network(network, feed), wanted
            counted = (self._task.counted(torch.from_numpy(outputs), to_batch(feed)) for outputs in both)
            each.append(float(self._task.divergence(*counted)))
        return float(np.average(each, weights=list(map(len, self._outputs))))
