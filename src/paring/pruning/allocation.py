"""Sharing a budget among sublayers and channel groups of channels."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from paring.ir.stack import Sublayer
from paring.passes.prices import Part, Price, unit_step


def smaller_sizes(part: Part, now: int, may_go: bool = False) -> list[int]:
    """The numbers of units that it may be cut to, from the fewest. A channel group is never left empty."""
    step = unit_step(part)
    if isinstance(part, Sublayer):
        return list(range(0 if may_go else step, now, step))
    slim = [size for size in (4, 8) if size < min(step, now) and size % part.parts == 0]
    return [*slim, *range(step, now, step)]


def allocate(
    saliencies: Mapping[Part, NDArray[np.floating]], prices: Mapping[Part, Price], budget: float
) -> dict[Part, int]:
    """How many units each part keeps. `saliencies` are for losing one unit after another.

    The cut with the least harm for what it saves goes first. A cut may be of any depth, so a sublayer goes
    as a whole once the saving of its fixed cost makes up for its last units.
    """
    kept = {part: len(saliency) for part, saliency in saliencies.items()}

    def best_cut(part: Part) -> tuple[float, int]:
        now, price = kept[part], prices[part]
        lost = np.cumsum(saliencies[part][len(saliencies[part]) - now :], dtype=float)
        # Without any attention, tokens would never meet.
        others = isinstance(part, Sublayer) and any(
            units and isinstance(other, Sublayer) and other.attends == part.attends
            for other, units in kept.items()
            if other is not part
        )
        sizes = reversed(smaller_sizes(part, now, others))
        cuts = [
            (lost[now - size - 1] / max(price.of(now) - price.of(size), 1e-30) / price.urgency, size) for size in sizes
        ]
        return min(cuts, key=lambda cut: cut[0], default=(np.inf, now))

    cuts = {part: best_cut(part) for part in kept}
    excess = sum(price.of(kept.get(part, part.units)) for part, price in prices.items()) - budget
    while cuts and excess > 0:
        part = min(cuts, key=cuts.__getitem__)
        if cuts[part][0] == np.inf:
            break
        # A deep cut goes no farther than the budget needs.
        price, deepest = prices[part], cuts[part][1]
        sizes = [deepest, *(size for size in smaller_sizes(part, kept[part]) if size > deepest)]
        size = max((it for it in sizes if price.of(kept[part]) - price.of(it) >= excess), default=deepest)
        excess -= price.of(kept[part]) - price.of(size)
        kept[part] = size
        cuts |= {changed: best_cut(changed) for changed in ([part] if size else kept)}
    return kept
