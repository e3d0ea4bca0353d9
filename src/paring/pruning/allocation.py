"""How many units each sublayer and channel group keeps within a budget, and how many it regrows."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from paring.ir.sublayer import Sublayer
from paring.passes.allocation import Levels, allocate
from paring.passes.prices import Part, Price, unit_step


def possible_sizes(part: Part, may_go: bool = False) -> list[int]:
    """The numbers of units that it may be left with, from the fewest. A channel group is never left empty."""
    step = unit_step(part)
    if isinstance(part, Sublayer):
        return [*range(0 if may_go else step, part.units, step), part.units]
    slim = [size for size in (4, 8) if size < min(step, part.units) and size % part.parts == 0]
    return [*slim, *range(step, part.units, step), part.units]


def units_to_keep(
    saliencies: Mapping[Part, NDArray[np.floating]], prices: Mapping[Part, Price], budget: float
) -> dict[Part, int]:
    """`saliencies` are the losses from dropping one unit after another. A sublayer may go as a whole."""
    # Of each kind one stays: without any attention, tokens would never meet.
    by_worth = sorted(saliencies, key=lambda part: saliencies[part].sum() / prices[part].of(part.units))
    staying = {part.kind: part for part in by_worth if isinstance(part, Sublayer)}.values()
    sizes = {part: possible_sizes(part, may_go=part not in staying) for part in saliencies}

    def levels(part: Part) -> Levels:
        losses = np.append(0, np.cumsum(saliencies[part], dtype=float))[part.units - np.array(sizes[part])]
        return Levels([prices[part].of(size) for size in sizes[part]], losses / prices[part].urgency)

    fixed = sum(price.of(part.units) for part, price in prices.items() if part not in saliencies)
    chosen = allocate({part: levels(part) for part in saliencies}, budget - fixed)
    return {part: sizes[part][index] for part, index in chosen.items()}


def units_to_regrow(
    shares: Mapping[Part, float], room: Mapping[Part, int], prices: Mapping[Part, Price], budget: float
) -> dict[Part, int]:
    """The budget in proportion to the `shares`, as far as each part has `room` and whole steps allow (Sainte-Laguë)."""

    def counts(part: Part) -> NDArray[np.intp]:
        step = unit_step(part)
        return np.append(0, np.arange(step - part.units % step, room[part] + 1, step))

    def levels(part: Part) -> Levels:
        gains = shares[part] * np.cumsum(1 / (np.arange(len(counts(part))) - 0.5))
        return Levels(counts(part) * prices[part].per_unit, -gains)

    chosen = allocate({part: levels(part) for part, share in shares.items() if share}, budget)
    return {part: int(counts(part)[index]) for part, index in chosen.items() if index}
