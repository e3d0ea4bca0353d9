"""Exact tests for metrics that count rows, such as accuracy and agreement. Losses are shares, from 0 to 1."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, betaincinv, gammaln, ndtri, xlog1py, xlogy

# With more gained rows than this, the score test is within a few percent of its error rate, and stands as it is.
_MOST_EXACT_GAINS = 200
_GAIN_RATES = 400  # at which a test's error rate is computed
_BISECTIONS = 40

Counts = NDArray[np.float64] | NDArray[np.int_] | float


@dataclass(frozen=True)
class Disagreements:
    """Rows on which a candidate differs from the original."""

    differing: int
    rows: int

    def bound(self, confidence: float, scale: float = 1.0) -> float:
        """Clopper and Pearson's upper bound, if there were `scale` times as many rows of each kind."""
        if self.differing == self.rows:
            return 1.0
        return float(betaincinv(scale * self.differing + 1, scale * (self.rows - self.differing), confidence))


@dataclass(frozen=True)
class PairedCounts:
    """Rows that only the original gets right (`lost`), and that only the candidate does (`gained`)."""

    lost: int
    gained: int
    rows: int
    floor: float

    def bound(self, confidence: float, scale: float = 1.0) -> float:
        """Tango's upper bound, moved to the side of the floor on which the exact test puts the loss."""
        bound = score_bound(scale * self.lost, scale * self.gained, scale * self.rows, confidence)
        if scale != 1 or self.gained > _MOST_EXACT_GAINS or not 0 < self.floor < 1:
            return bound
        if self.lost <= most_lost(self.rows, self.floor, confidence)[self.gained]:
            return min(bound, self.floor)
        return max(bound, self.floor + 1e-9)


def tango_score(lost: Counts, gained: Counts, rows: float, loss: float) -> NDArray[np.float64]:
    """How many standard errors the counts lie below a true `loss`, with a continuity correction (Tango, 1998)."""
    linear = (2 * rows - lost + gained) * loss - lost - gained
    discriminant = np.maximum(linear**2 + 8 * rows * gained * loss * (1 - loss), 0)
    gain_rate = (np.sqrt(discriminant) - linear) / (4 * rows)  # the likeliest one, given that loss
    variance = rows * (2 * gain_rate + loss * (1 - loss))
    return (rows * loss - (lost - gained) - 0.5) / np.sqrt(np.maximum(variance, 1e-12))


@lru_cache(maxsize=4096)
def score_bound(lost: float, gained: float, rows: float, confidence: float) -> float:
    low, high = (lost - gained) / rows, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if tango_score(lost, gained, rows, middle) >= ndtri(confidence):
            high = middle
        else:
            low = middle
    return high


@lru_cache(maxsize=16)
def most_lost(rows: int, floor: float, confidence: float) -> NDArray[np.int_]:
    """For each number of gained rows, the most lost rows that pass; -1 if none do.

    This is an exact unconditional test, built as Barnard's is: outcomes are added, the most convincing first,
    while a loss at the floor passes at most 1 - `confidence` of the time, whatever the rate of gains.
    """
    gained = np.arange(min(rows, 2 * _MOST_EXACT_GAINS) + 1)
    exact = gained <= _MOST_EXACT_GAINS
    lost = np.arange(min(rows, math.ceil(rows * floor) + len(gained)) + 1)[:, None]
    passing = (tango_score(lost, gained, rows, floor) >= ndtri(confidence)) & (lost + gained <= rows)
    # The score test can pass slightly too much, so start one row short of it.
    limits = np.maximum(passing.sum(0) - 1 - exact, -1)

    highest_rate = min((1 - floor) / 2, 1.5 * _MOST_EXACT_GAINS / rows)
    gain_rates = highest_rate * np.linspace(0, 1, _GAIN_RATES) ** 2
    loss_rates = np.minimum((gain_rates + floor) / (1 - gain_rates), 1)  # among the rows that aren't gained
    gain_probabilities = _binomial(gained[:, None], rows, gain_rates)  # (gained, rates)
    others = rows - gained[:, None]
    passes = bdtr(np.maximum(limits, 0)[:, None], others, loss_rates) * (limits >= 0)[:, None]
    error_rates = (gain_probabilities * passes).sum(0)
    # At a rate where the score test alone is over, only outcomes that have no chance there may be added.
    allowed = np.maximum(1 - confidence, error_rates + 1e-9)

    for _ in range(2):
        possible = exact & (limits + gained < rows)
        following = limits + possible
        added = gain_probabilities * _binomial(following[:, None], others, loss_rates)
        for count in np.argsort(-tango_score(following, gained, rows, floor), kind="stable"):
            if possible[count] and (error_rates + added[count] <= allowed).all():
                error_rates += added[count]
                limits[count] += 1
    return limits


def _binomial(hits: Counts, trials: Counts, rates: Counts) -> NDArray[np.float64]:
    """As `scipy.stats.binom.pmf`, which takes most of a second to import."""
    ways = gammaln(trials + 1) - gammaln(hits + 1) - gammaln(trials - hits + 1)
    return np.exp(ways + xlogy(hits, rates) + xlog1py(trials - hits, -rates))
