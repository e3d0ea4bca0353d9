"""Sharing a budget among sublayers and bundles of channels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paring.graph.channels import Bundle
from paring.graph.network import Network
from paring.graph.stack import Sublayer

Part = Sublayer | Bundle
_KERNEL_WIDTH = 16


@dataclass(frozen=True)
class Price:
    """What a part costs, in milliseconds or weights: with no units, for having any, and for each."""

    base: float
    fixed: float
    per_unit: float
    urgency: float = 1.0  # how much what it saves is worth, beyond the budget

    def of(self, units: int) -> float:
        return self.base + (self.fixed + self.per_unit * units if units else 0.0)


Pricing = Callable[[Network], dict[Part, Price]]


def cost_of(network: Network, pricing: Pricing) -> float:
    return sum(price.of(part.units) for part, price in pricing(network).items())


def unit_step(part: Part) -> int:
    """Neurons and channels come and go in sixteens, the width of the kernels; heads one by one."""
    if isinstance(part, Sublayer):
        return 1 if part.attends else _KERNEL_WIDTH
    return int(np.lcm(part.parts, 1 if part.size > 1 else _KERNEL_WIDTH))


def smaller_sizes(part: Part, now: int, may_go: bool = False) -> list[int]:
    """The numbers of units that it may be cut to, from the fewest. A bundle is never left empty."""
    step = unit_step(part)
    if isinstance(part, Sublayer):
        return list(range(0 if may_go else step, now, step))
    slim = [size for size in (4, 8) if size < min(step, now) and size % part.parts == 0]
    return [*slim, *range(step, now, step)]


def allocate(
    harms: Mapping[Part, NDArray[np.floating]], prices: Mapping[Part, Price], budget: float
) -> dict[Part, int]:
    """How many units each part keeps. `harms` are for losing one unit after another.

    The cut with the least harm for what it saves goes first. A cut may be of any depth, so a sublayer goes
    as a whole once the saving of its fixed cost makes up for its last units.
    """
    kept = {part: len(harm) for part, harm in harms.items()}

    def best_cut(part: Part) -> tuple[float, int]:
        now, price = kept[part], prices[part]
        lost = np.cumsum(harms[part][len(harms[part]) - now :], dtype=float)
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
