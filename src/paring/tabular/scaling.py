"""The piecewise linear map from a column's numbers to a feature. Its knots give no person's value away."""

import numpy as np
from scipy.special import ndtr, ndtri

from paring.data.cells import Floats
from paring.tabular.sharing import Groups, lowest_shared

_QUANTILES = ndtr(np.linspace(-3, 3, 31))
_CLIP = 3.0  # standard deviations


def knots_of(values: Floats, groups: Groups, by_rank: bool) -> Floats:
    """Quantiles, top-coded and bottom-coded so that `FEWEST_GROUPS` groups lie at or beyond each."""
    lowest, highest = lowest_shared(values, groups), -lowest_shared(-values, groups)
    if lowest > highest:
        return _around_the_mean(values)
    inner = np.quantile(values, _QUANTILES, method="nearest").clip(lowest, highest) if by_rank else []
    quantiles = np.unique([lowest, *inner, highest])
    radii = [lowest_shared(np.abs(values - value), groups) for value in quantiles]
    knots = np.unique(list(map(_rounded, quantiles, radii)))
    if len(knots) == 1 and all(radii):
        return _around_the_mean(values)
    # The few values past the ends are still told apart, up to a distance that they have no say in.
    middle = np.median(knots)
    below = [knots[0] - (middle - knots[0])] if values.min() < knots[0] else []
    above = [knots[-1] + (knots[-1] - middle)] if values.max() > knots[-1] else []
    return np.unique([*below, *knots, *above])


def _around_the_mean(values: Floats) -> Floats:
    """Two knots, where there are too few groups for each end to have its own."""
    deviation = float(values.std())
    return np.unique([_rounded(values.mean() + side * deviation, deviation) for side in (-2, 2)])


def _rounded(value: float, radius: float) -> float:
    """To a grid whose step is over half of `radius`, the distance within which enough groups lie.

    The grid is shifted by a seventh of a step, so that it misses the round numbers that tables hold.
    """
    if not radius:
        return value
    step = 2.0 ** np.floor(np.log2(radius))
    return float((np.round(value / step - 1 / 7) + 1 / 7) * step)


def levels_of(knots: Floats, values: Floats, by_rank: bool) -> Floats:
    """What each knot maps to, so that the values get mean 0 and variance 1.

    `by_rank`, a level lies halfway between the normal quantile of its rank and its softly clipped standard score.
    """
    values = np.sort(values)
    levels = _standard(knots / (np.abs(knots).max() or 1), knots, values)
    if by_rank:
        ranks = (np.searchsorted(values, knots, "left") + np.searchsorted(values, knots, "right")) / 2
        normal = _standard(ndtri(ranks.clip(0.25, len(values) - 0.25) / len(values)), knots, values)
        levels = _standard(normal + levels / np.hypot(1, levels / _CLIP), knots, values)
    return levels.round(6)


def _standard(levels: Floats, knots: Floats, values: Floats) -> Floats:
    mapped = np.interp(values, knots, levels)
    return (levels - mapped.mean()) / (mapped.std() or 1)
