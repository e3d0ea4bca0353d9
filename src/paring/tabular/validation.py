"""Models compared on held-out rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from paring.report.tables import BLEND, BOOSTING, NETWORK, SCRATCH, CrossValidation, Gain, Score
from paring.tabular.blending import blend, row_losses, sharpness
from paring.tabular.examples import Examples, Scores
from paring.tabular.sharing import count_groups, renumbered

_PARTS = 5
_RESAMPLES = 400
# Each fold is trained on the others, which can double the variance of the error. So a group counts as half of one.
_GROUP_WEIGHT = 0.5


def validate(scores: dict[str, Scores], shares: dict[str, float], held: Examples, folds: int) -> CrossValidation:
    """`shares` names the models of the blend, which is scored with weights fitted on other rows."""
    stacked = np.stack([scores[name] for name in shares])
    blended = np.empty_like(stacked[0])
    groups = renumbered(held.groups)
    for part in (np.flatnonzero(groups % _PARTS == number) for number in range(_PARTS)):
        _, weights = blend(np.delete(stacked, part, 1), held.without(part))
        blended[part] = np.tensordot(weights, stacked[:, part], 1)
    calibrated = {BLEND: blended} | {name: own * sharpness(own, held) for name, own in scores.items()}
    misses = {
        name: own.argmax(1) != held.values if held.classes else row_losses(own, held)
        for name, own in calibrated.items()
    }

    def error(name: str) -> float:
        return float(_as_error(misses[name].mean(), held))

    def gain(of: str, over: str) -> Gain:
        ours, theirs = error(of), error(over)
        percent = 100 * (theirs - ours) / (theirs or ours or 1)
        ratios = _plausible_errors(misses[of], held, 0) / _plausible_errors(misses[over], held, 1)
        return Gain(of, over, percent, *_interval(100 * (1 - ratios), percent))

    lines = [
        Score(
            name,
            error(name),
            float(row_losses(own, held).mean()) if held.classes else None,
            shares.get(name),
        )
        for name, own in calibrated.items()
    ]
    gains = [gain(*pair) for pair in ((NETWORK, SCRATCH), (BLEND, BOOSTING)) if set(pair) <= calibrated.keys()]
    guess = 1 - np.bincount(held.values).max() / len(held) if held.classes else held.values.var()
    return CrossValidation(
        metric="Errors, %" if held.classes else "RMSE",
        rows=len(held),
        folds=folds,
        scores=lines,
        gains=gains,
        groups=count_groups(groups) if held.is_grouped else None,
        interval=_interval(_plausible_errors(misses[BLEND], held, 0), error(BLEND)),
        guess=float(_as_error(guess, held)),
    )


def _as_error(mean_miss: Any, held: Examples) -> Any:
    """A percentage of wrong classes, or RMSE."""
    return 100 * mean_miss if held.classes else np.sqrt(mean_miss)


def _plausible_errors(misses: NDArray[Any], held: Examples, side: int) -> NDArray[np.float64]:
    """A model's error under each draw of a Bayesian bootstrap of the groups. Every call has the same draws.

    Jeffreys' prior adds half a group that the model misses and half a group that it doesn't, so that a model with no
    error on these rows isn't taken to have none on others. The `side`, 0 or 1, says which half it misses.
    """
    generator, groups = np.random.default_rng(0), renumbered(held.groups)
    sizes = np.bincount(groups)
    weights = generator.gamma(_GROUP_WEIGHT, size=(_RESAMPLES, len(sizes)))
    prior = sizes.mean() * generator.gamma(0.5, size=(_RESAMPLES, 2))
    usual_miss = 1.0 if held.classes else float(misses.mean()) or np.finfo(float).tiny
    missed = weights @ np.bincount(groups, misses) + usual_miss * prior[:, side]
    return _as_error(missed / (weights @ sizes + prior.sum(1)), held)


def _interval(draws: NDArray[np.float64], estimate: float) -> tuple[float, float]:
    """The middle 90% of the draws, and the estimate."""
    low, high = np.percentile(draws, [5, 95])
    return min(float(low), estimate), max(float(high), estimate)
