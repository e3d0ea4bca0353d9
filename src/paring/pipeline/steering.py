"""How far a network has strayed from the original, on rows that aren't trained on or reported."""

import numpy as np
import torch

from paring.data.rows import text_rows
from paring.evaluation.verdict import Judge
from paring.graph.network import Network
from paring.pipeline.job import Job
from paring.runtime.encoders import run_within
from paring.runtime.session import Feed
from paring.tasks.task import Array, all_finite
from paring.train.augment import remix
from paring.train.cache import Lesson
from paring.train.devices import mixed_precision, run_network, to_batch
from paring.train.teacher import Teacher


class Steering:
    """Uses as many of the job's steering rows as the teacher answers in about `seconds`."""

    def __init__(self, job: Job, teacher: Teacher, seconds: float) -> None:
        rows = job.validation
        if rows.is_text and job.test_is_given:
            # The original may know these rows by heart, and would then agree with a damaged copy on them.
            # Remixed ones stand in for the unseen rows of the check.
            mixed = remix(rows, len(rows), np.random.default_rng(job.options.seed))
            pairs = zip(rows.inputs.values(), mixed.inputs.values(), strict=True)
            rows = text_rows(*(np.stack(pair, 1).ravel() for pair in pairs))
        self._task, self._teacher = job.task, teacher
        self._lessons: list[tuple[Feed, Lesson]] = []
        wanted = []

        def teach(feed: Feed) -> Array:
            self._lessons.append((feed, teacher.lesson(to_batch(feed, teacher.device))))
            wanted.append(job.task.digest(self._lessons[-1][1].outputs.cpu().numpy(), feed))
            return wanted[-1]

        run_within(teach, job.encoder, rows, seconds)
        # Labels would mislead here, since the original may have been trained on these very rows.
        likeness = job.task.likeness()
        floor = likeness.floor * job.floor / job.metric.floor
        self._judge = Judge(job.task, likeness, floor, np.concatenate(wanted), None)

    def strain(self, network: Network) -> float:
        """The likeness lost, as a share of what the job's floor comes to without labels."""
        outputs = np.concatenate([self._task.digest(run_network(network, feed), feed) for feed, _ in self._lessons])
        return self._judge.drop(outputs) / max(self._judge.floor, 1e-9) if all_finite(outputs) else np.inf

    def load(self, network: Network) -> float:
        """The strain, on a scale on which the harms of two changes add up."""
        return max(0.0, self.strain(network)) ** self._judge.metric.power

    @torch.no_grad()
    def divergence(self, network: Network) -> float:
        """A smooth measure, which can tell apart two states that are close."""
        with mixed_precision(network.device):
            each = [float(self._teacher.divergence(network(**it.inputs).float(), it)) for _, it in self._lessons]
        return float(np.average(each, weights=[len(it.outputs) for _, it in self._lessons]))
