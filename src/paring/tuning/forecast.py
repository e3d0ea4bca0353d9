"""How much more a search will gain, told from its results so far, and how well that has been told before.

Scores here are lower for better, and infinite for a trial that gave none.
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from paring.tuning.space import Array, Space
from paring.tuning.surrogate import (
    KernelParameters,
    Surrogate,
    fit_shape,
    log_expected_improvement,
    most_telling,
    one_thread,
)

HORIZON = 30  # the trials that a forecast looks ahead
FEWEST_SCORES = 10
PRIOR_FILE = Path(__file__).with_name("prior.json")
_OPTIMISM = 3  # the prior's simulated searches gain about this many times what recorded ones do
_LEAST_GAP = 3e-4
_POOR = 0.7  # the share of the trials that are better
_MOST_KNOWN = 128
_CANDIDATES = 128
_LEAST_YARDSTICK = 0.02  # of the way from a typical early score to the best
_MOST_YARDSTICK = 3  # times the spread of all but the worst scores
_TESTED_FORECASTS = 60
_NEGLIGIBLE_GAIN = 2e-3
_RECENT = 20
_STRETCH = 10


@dataclass(frozen=True)
class Forecast:
    """Gains over the next `HORIZON` trials, as shares of `yardstick`, which is in the score's own units."""

    gain: float
    base_gain: float  # if the search went on gaining as it has on average
    yardstick: float
    shape: KernelParameters | None


def forecast(scores: Array, space: Space, points: Array, earlier: Forecast | None) -> Forecast | None:
    """None while there are too few scores to go by."""
    if np.isfinite(scores).sum() < FEWEST_SCORES:
        return None
    features, shape = signs(scores, space, points, earlier.shape if earlier else None)
    unit = yardstick(scores)
    start = np.flatnonzero(np.isfinite(scores))[FEWEST_SCORES - 1] + 1
    gained = (scores[:start].min() - scores.min()) / unit
    gain = float(expected_gain(features, _prior())) / _OPTIMISM
    if np.isfinite(scores[: -2 * _STRETCH]).any():
        # The prior has never seen a steady climb. One that lasted two stretches is expected to last one more.
        earliest, middle, latest = np.minimum.accumulate(scores)[[-1 - 2 * _STRETCH, -1 - _STRETCH, -1]]
        gain = max(gain, float(min(earliest - middle, middle - latest)) / unit)
    return Forecast(gain, gained * HORIZON / max(1, len(scores) - start), unit, shape)


def yardstick(scores: Array) -> float:
    """What gains are shares of: the best score itself, within bounds set by the spread of the scores.

    The upper bound is for scores with an offset, such as an accuracy, and the lower for those that tend to 0.
    """
    finite = scores[np.isfinite(scores)]
    ordered, opening = np.sort(finite), np.sort(finite[:FEWEST_SCORES])
    best = ordered[0]
    deviation = ordered[int(0.95 * len(ordered))] - best or ordered[-1] - best
    least = _LEAST_YARDSTICK * (opening[len(opening) // 2] - best)
    return float(max(min(abs(best), _MOST_YARDSTICK * deviation), least) or deviation or 1.0)


def signs(
    scores: Array, space: Space, points: Array, earlier: KernelParameters | None
) -> tuple[Array, KernelParameters | None]:
    """What the prior reads, as logarithms; and the shape of the surrogate that some of it comes from.

    The gaps from the best score to the runners-up show how thin the top is, and those to earlier bests whether
    the search is still moving.
    """
    count = len(scores)
    gaps = np.log1p((scores - scores.min()) / yardstick(scores)).round(9)  # rounded, so that scale changes nothing
    ordered, bests = np.sort(gaps[np.isfinite(gaps)]), np.minimum.accumulate(gaps)
    # How bad the poor trials were says nothing of the top, and would drown it.
    ceiling = ordered[int(_POOR * len(ordered))] or ordered[-1]
    hopes, shape = _hopes(np.minimum(gaps, ceiling), space, points, earlier)
    sizes = [*hopes, *ordered[[3, 8, len(ordered) // 2]], *bests[[3 * count // 4, count // 2]]]
    return np.log([*(np.clip(sizes, 0, 2) + _LEAST_GAP), count, count - int(scores.argmin()) + 4]), shape


def _hopes(
    gaps: Array, space: Space, points: Array, earlier: KernelParameters | None
) -> tuple[list[float], KernelParameters | None]:
    """By a surrogate: the most and the usual improvement to be expected of one trial, the regret, and the noise."""
    if not space.axes or not gaps.any():
        return [0.0] * 4, earlier
    generator = np.random.default_rng(len(gaps))
    known = most_telling(gaps, _MOST_KNOWN, generator)
    deviation = gaps[known].std() or gaps.std()
    targets = (gaps[known] - gaps[known].mean()) / deviation
    features, groups = space.features(points[known])
    candidates = [space.anywhere(_CANDIDATES, generator), space.near(points[known[0]], 0.2, _CANDIDATES, generator)]
    with one_thread():
        shape = fit_shape(features, groups, targets, earlier)
        means, variances = Surrogate(features, groups, targets, shape).predict(space.features(np.vstack(candidates))[0])
    gains = np.exp(log_expected_improvement(targets[0], means, variances + shape.noise))
    regret = targets[0] - (means - 2 * np.sqrt(variances)).min()
    return [deviation * size for size in (gains.max(), gains[_CANDIDATES:].mean(), regret, shape.noise**0.5)], shape


def expected_gain(features: Array, prior: dict[str, Array]) -> Array:
    """A network with one hidden layer and a direct path gives the gain's logarithm."""
    standard = (features - prior["centre"]) / prior["scale"]
    hidden = np.tanh(standard @ prior["inner"] + prior["inner_bias"])
    return np.exp(standard @ prior["direct"] + hidden @ prior["outer"] + prior["bias"])


@cache
def _prior() -> dict[str, Array]:
    return {name: np.array(numbers) for name, numbers in json.loads(PRIOR_FILE.read_bytes()).items()}


def came_true(scores: Array, forecasts: list[Forecast | None]) -> list[tuple[int, Forecast, float]]:
    """For the forecasts made after the last trials of `scores` whose time is up: the trials before, and the gain."""
    bests, first = np.minimum.accumulate(scores), len(scores) - len(forecasts)
    return [
        (index + 1, made, float(bests[index] - bests[index + HORIZON]) / made.yardstick)
        for index, made in enumerate(forecasts[:-HORIZON], first)
        if made
    ]


def accuracy(scores: Array, forecasts: list[Forecast | None]) -> float:
    """The base rate's share of its own and the recent forecasts' errors together. A half means no better.

    Errors are Poisson deviances, by which always saying "no" is far off as soon as anything is gained.
    """
    tested = came_true(scores, forecasts[-HORIZON - _TESTED_FORECASTS :])
    gains = np.array([(gain, made.gain, made.base_gain) for _, made, gain in tested]).reshape(-1, 3)
    actual, said = np.hsplit(gains.clip(max=2) + _NEGLIGIBLE_GAIN, [1])
    # Both start with some error, so that the first few tests can't decide.
    own, base = (actual * np.log(actual / said) - actual + said).sum(0) + HORIZON * _NEGLIGIBLE_GAIN
    return float(base / (own + base))


def search_accuracy(scores: Array) -> float:
    """How often one of the latest trials beats one of those just before them by more than the noise.

    The noise is the spread of the ten best scores, since what parts the leaders is mostly luck.
    """
    size = min(_RECENT, len(scores) // 2)
    leaders = np.sort(scores[np.isfinite(scores)])[:FEWEST_SCORES]
    if not size or not len(leaders):
        return 0.0
    noise = (leaders - leaders[0]).std()
    return float((scores[-size:, None] + noise < scores[-2 * size : -size]).mean())
