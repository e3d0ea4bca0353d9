"""How far a network has strayed from the original, on rows that aren't trained on or reported."""

from functools import partial

import numpy as np
import torch

from paring.data.rows import text_rows
from paring.graph.network import Network
from paring.plan.job import Job
from paring.plan.verdict import Judge
from paring.runtime.encoders import run_rows, run_within
from paring.tasks.task import Array
from paring.train.augment import remix
from paring.train.devices import run_network
from paring.train.teacher import Teacher


class Steering:
    """Uses as many of the job's steering rows as the teacher answers in about `seconds`."""

    def __init__(self, job: Job, teacher: Teacher, seconds: float) -> None:
        rows = job.steer
        if rows.is_text and job.check_is_given:
            # The original may know these rows by heart, and would then agree with a damaged copy on them.
            # Remixed ones stand in for the unseen rows of the check.
            mixed = remix(rows, len(rows), np.random.default_rng(job.options.seed))
            pairs = zip(rows.inputs.values(), mixed.inputs.values(), strict=True)
            rows = text_rows(*(np.stack(pair, 1).ravel() for pair in pairs))
        self._wanted = run_within(partial(run_network, teacher.network), job.encoder, rows, seconds)
        self.rows = rows.take(slice(len(self._wanted)))
        self._encoder = job.encoder
        self._teacher = teacher
        # Labels would mislead here, since the original may have been trained on these very rows.
        likeness = job.task.likeness()
        self._judge = Judge(job.task, likeness, likeness.floor * job.floor / job.metric.floor, self._wanted, None)

    def strain(self, network: Network) -> float:
        """The likeness lost, as a share of what the job's floor comes to without labels."""
        outputs = self._outputs(network)
        if not np.isfinite(outputs).all():
            return np.inf
        return self._judge.drop(outputs) / max(self._judge.floor, 1e-9)

    def divergence(self, network: Network) -> float:
        """A smooth measure, which can tell apart two states that are close."""
        return float(self._teacher.divergence(*map(torch.from_numpy, (self._outputs(network), self._wanted))))

    def _outputs(self, network: Network) -> Array:
        return run_rows(partial(run_network, network), self._encoder, self.rows)
