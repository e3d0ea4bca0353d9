"""A Gaussian process that predicts a setting's score from the results so far.

It is written on numpy alone because every worker loads it, and it must refit in milliseconds.
"""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from paring.tuning.space import Array

_COLD_STEPS, _WARM_STEPS = 25, 4
_LEAST_NOISE = 1e-5

# The standard normal's share below each knot, and the logarithm of its mean shortfall from it.
_KNOTS = np.linspace(-30, 8, 1521)
_SHARES = np.array([math.erfc(-knot / 2**0.5) / 2 for knot in _KNOTS])
_LOG_SHORTFALLS = np.log(_KNOTS * _SHARES + np.exp(-(_KNOTS**2) / 2) / (2 * np.pi) ** 0.5)


@dataclass(frozen=True)
class KernelParameters:
    """Logarithms of each parameter's length scale, then of the signal's and the noise's variance."""

    logs: Array
    strides: Array  # of the optimiser, which goes on from here at the next refit

    @property
    def signal(self) -> float:
        return float(np.exp(self.logs[-2]))

    @property
    def noise(self) -> float:
        return float(np.exp(self.logs[-1])) + _LEAST_NOISE


class Surrogate:
    """Conditioned on `features` (trials, features) and `targets` (trials, outputs), which have a mean of 0."""

    def __init__(self, features: Array, groups: NDArray[np.intp], targets: Array, shape: KernelParameters) -> None:
        self._lengths = np.exp(shape.logs[groups])
        self._known = features / self._lengths
        self._signal = shape.signal
        covariance = shape.signal * _matern(self._known, self._known)[0] + shape.noise * np.eye(len(features))
        self._inverse = np.linalg.inv(covariance)
        self._weights = self._inverse @ targets

    def predict(self, features: Array) -> tuple[Array, Array]:
        """Means (points, outputs), and variances (points,) without the noise."""
        covariance = self._signal * _matern(features / self._lengths, self._known)[0]
        explained = np.einsum("ij,ij->i", covariance @ self._inverse, covariance)
        return covariance @ self._weights, np.maximum(self._signal - explained, 1e-12)


def chance_below(bar: float, means: Array, variances: Array) -> Array:
    return np.interp((bar - means) / np.sqrt(variances), _KNOTS, _SHARES)


def log_expected_improvement(bar: float, means: Array, variances: Array) -> Array:
    return np.log(variances) / 2 + np.interp((bar - means) / np.sqrt(variances), _KNOTS, _LOG_SHORTFALLS)


def most_telling(scores: Array, most: int, generator: np.random.Generator) -> NDArray[np.intp]:
    """The trials to learn from, since the cost grows with the cube of their number: best, latest and random ones."""
    leaders, others = np.split(np.argsort(scores, kind="stable"), [most // 2])
    latest, older = np.split(np.sort(others)[::-1], [most // 4])
    return np.concatenate([leaders, latest, generator.permutation(older)[: most // 4]])


def one_thread() -> AbstractContextManager[Any]:
    """Threads only slow such small matrices down."""
    return _libraries().limit(limits=1, user_api="blas")


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


def fit_shape(
    features: Array, groups: NDArray[np.intp], targets: Array, earlier: KernelParameters | None
) -> KernelParameters:
    """Climb the posterior by resilient steps, from `earlier` if it is for the same parameters."""
    count = int(groups.max()) + 1
    usual = np.array([*[np.log(0.3 * np.sqrt(count))] * count, 0.0, -3.5])
    leeway = np.array([*[1.0] * count, 0.7, 2.0])
    warm = earlier if earlier and len(earlier.logs) == len(usual) else None
    shape = (
        KernelParameters(warm.logs, warm.strides.clip(0.05, 0.2))
        if warm
        else KernelParameters(usual, np.full(len(usual), 0.2))
    )
    before = np.zeros(len(usual))
    for _ in range(_WARM_STEPS if warm else _COLD_STEPS):
        direction = np.sign(_likelihood_gradient(features, groups, targets, shape) - (shape.logs - usual) / leeway**2)
        strides = (shape.strides * np.choose((direction * before).astype(int) + 1, [0.5, 1.0, 1.3])).clip(max=0.5)
        shape, before = KernelParameters(shape.logs + direction * strides, strides), direction
    return shape


def _likelihood_gradient(features: Array, groups: NDArray[np.intp], targets: Array, shape: KernelParameters) -> Array:
    scaled = features / np.exp(shape.logs[groups])
    correlation, slope = _matern(scaled, scaled, slope=True)
    inverse = np.linalg.inv(shape.signal * correlation + shape.noise * np.eye(len(features)))
    weights = inverse @ targets
    pull = (np.outer(weights, weights) - inverse) / 2  # the gradient for each entry of the covariance
    pairs = shape.signal * pull * slope
    lengths = 2 * (pairs.sum(1) @ scaled**2 - (scaled * (pairs @ scaled)).sum(0))
    noise = (shape.noise - _LEAST_NOISE) * pull.trace()
    return np.array([*np.bincount(groups, lengths), shape.signal * np.vdot(pull, correlation), noise])


def squared_distances(left: Array, right: Array) -> Array:
    return np.maximum((left**2).sum(1)[:, None] + (right**2).sum(1) - 2 * left @ right.T, 0)


def _matern(left: Array, right: Array, slope: bool = False) -> tuple[Array, Array]:
    """Matern 5/2 correlations; with `slope`, also their fall with half of the squared distance."""
    distance = np.sqrt(5 * squared_distances(left, right))
    decay = np.exp(-distance)
    return (1 + distance * (1 + distance / 3)) * decay, 5 / 3 * (1 + distance) * decay if slope else decay
