"""Models compared on held-out rows."""

import numpy as np
from numpy.typing import NDArray

from paring.report.tables import BLEND, BOOSTING, NETWORK, SCRATCH, Gain, Score, Validation
from paring.table.blending import blend, row_losses, sharpness
from paring.table.examples import Examples, Scores

_PARTS = 5
_RESAMPLES = 400


def validate(scores: dict[str, Scores], shares: dict[str, float], held: Examples, folds: int) -> Validation:
    """`shares` names the models of the blend, which is scored with weights fitted on other rows."""
    stacked = np.stack([scores[name] for name in shares])
    blended = np.empty_like(stacked[0])
    for part in np.array_split(np.arange(len(held)), _PARTS):
        _, weights = blend(np.delete(stacked, part, 1), held.without(part))
        blended[part] = np.tensordot(weights, stacked[:, part], 1)
    calibrated = {BLEND: blended} | {name: own * sharpness(own, held) for name, own in scores.items()}
    misses = {
        name: own.argmax(1) != held.values if held.classes else row_losses(own, held)
        for name, own in calibrated.items()
    }

    def error(name: str, rows: NDArray[np.intp] | slice) -> NDArray[np.float64]:
        mean = misses[name][rows].mean(-1)
        return 100 * mean if held.classes else np.sqrt(mean)

    def gain(of: str, over: str) -> Gain:
        """The interval is that of the difference, over the other's error on all rows."""
        resamples = np.random.default_rng(0).integers(len(held), size=(_RESAMPLES, len(held)))
        ours, theirs = (float(error(name, slice(None))) for name in (of, over))
        unit = (theirs or ours or 1) / 100
        low, high = np.percentile(error(over, resamples) - error(of, resamples), [5, 95]) / unit
        return Gain(of, over, (theirs - ours) / unit, float(low), float(high))

    lines = [
        Score(
            name,
            float(error(name, slice(None))),
            float(row_losses(own, held).mean()) if held.classes else None,
            shares.get(name),
        )
        for name, own in calibrated.items()
    ]
    gains = [gain(*pair) for pair in ((NETWORK, SCRATCH), (BLEND, BOOSTING)) if set(pair) <= calibrated.keys()]
    return Validation("Errors, %" if held.classes else "RMSE", len(held), folds, lines, gains)
