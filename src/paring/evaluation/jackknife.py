"""An upper bound on the loss in any metric, from how it varies when rows are left out."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaincinv, ndtri, stdtrit

from paring.tasks.task import Array, Scorer

_GROUPS = 100


def replicates(scorer: Scorer, count: int) -> Array:
    """The score without each group of rows in turn."""
    groups = np.random.default_rng(0).permutation(count) % _GROUPS
    return np.array([scorer(np.flatnonzero(groups != group)) for group in range(min(count, _GROUPS))])


@dataclass(frozen=True)
class Estimate:
    loss: float
    standard_error: float
    row_weight: float  # what one spoiled row adds to the loss
    groups: int

    @classmethod
    def of(cls, loss: float, replicated: Array, row_weight: float) -> "Estimate":
        """From the losses of the `replicates`. If they are skewed, some rows weigh more than `row_weight`."""
        groups = len(replicated)
        if not np.isfinite(replicated).all():  # the metric hangs on a single row
            return cls(loss, math.inf, row_weight, groups)
        influences = (replicated.mean() - replicated) * (groups - 1) / groups
        squares = float(np.square(influences).sum())
        heaviest = float((influences**3).sum()) / squares if squares else 0.0
        return cls(loss, math.sqrt(squares * groups / (groups - 1)), max(row_weight, heaviest), groups)

    def bound(self, confidence: float, scale: float = 1.0) -> float:
        """Fay and Feuer's gamma bound, if there were `scale` times as many rows.

        When many rows differ it is the normal bound. When few do it is the Poisson one, which allows for
        spoiled rows that the sample happens to lack: with none, the familiar 3 / rows.
        """
        if math.isinf(self.standard_error):
            return math.inf
        student = stdtrit(self.groups - 1, confidence) / ndtri(confidence)
        error = student * self.standard_error / math.sqrt(scale)
        weight = max(self.row_weight / scale, 1e-3 * error)
        if not weight:
            return self.loss
        events = (error / weight) ** 2
        return self.loss + float(weight * (gammaincinv(events + 1, confidence) - events))
