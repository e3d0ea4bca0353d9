"""Sharing a latency budget among sublayers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paring.graph.network import Network
from paring.graph.stack import Sublayer


@dataclass(frozen=True)
class Price:
    """The measured milliseconds of a sublayer: for its sum and norm, for having any units, and for each."""

    base: float
    fixed: float
    per_unit: float

    def of(self, units: int) -> float:
        return self.base + (self.fixed + self.per_unit * units if units else 0.0)


Pricing = Callable[[Network], dict[Sublayer, Price]]


def cost_of(network: Network, pricing: Pricing) -> float:
    return sum(price.of(layer.units) for layer, price in pricing(network).items())


def unit_step(layer: Sublayer) -> int:
    """Neurons come and go in sixteens, the width of the integer kernels."""
    return 1 if layer.attends else 16


def allocate(
    harms: Mapping[Sublayer, NDArray[np.floating]], prices: Mapping[Sublayer, Price], budget: float
) -> dict[Sublayer, int]:
    """How many units each sublayer keeps. `harms` are for losing one unit after another.

    The cut with the least harm for each millisecond saved goes first. A cut may be of any depth, so a
    sublayer goes as a whole once the saving of its fixed cost makes up for its last units.
    """
    kept = {layer: len(harm) for layer, harm in harms.items()}

    def best_cut(layer: Sublayer) -> tuple[float, int]:
        now, price = kept[layer], prices[layer]
        lost = np.cumsum(harms[layer][len(harms[layer]) - now :], dtype=float)
        # Without any attention, tokens would never meet.
        others = any(units for other, units in kept.items() if other is not layer and other.attends == layer.attends)
        sizes = range(0 if others else unit_step(layer), now, unit_step(layer))
        cuts = [(lost[now - size - 1] / (price.of(now) - price.of(size)), size) for size in reversed(sizes)]
        return min(cuts, key=lambda cut: cut[0], default=(np.inf, now))

    cuts = {layer: best_cut(layer) for layer in kept}
    while cuts and sum(price.of(kept.get(layer, 0)) for layer, price in prices.items()) > budget:
        layer = min(cuts, key=cuts.__getitem__)
        if cuts[layer][0] == np.inf:
            break
        kept[layer] = cuts[layer][1]
        cuts |= {changed: best_cut(changed) for changed in ([layer] if kept[layer] else kept)}
    return kept
