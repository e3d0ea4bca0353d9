"""Sharing a budget out greedily: among the units of layers, their bit widths, or their experts."""

import heapq
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

_Key = TypeVar("_Key")


class Levels(NamedTuple):
    """The sizes that one part can have, from the cheapest: what each costs, and what the model loses with it."""

    costs: ArrayLike
    losses: ArrayLike


def allocate(parts: Mapping[_Key, Levels], budget: float) -> dict[_Key, int]:
    """The index of each part's level. From the cheapest on, the rise that gains most for its cost comes first.

    A rise may skip levels, so a fixed cost is paid only where all that it opens up is worth it.
    """
    costs, losses = ([np.asarray(levels[side], float) for levels in parts.values()] for side in (0, 1))
    chosen, spare = [0] * len(parts), budget - sum(own[0] for own in costs)
    rises: list[tuple[float, int, int]] = []

    def offer(part: int) -> None:
        now = chosen[part]
        extra, gains = costs[part][now + 1 :] - costs[part][now], losses[part][now] - losses[part][now + 1 :]
        if len(worths := (gains / np.maximum(extra, 1e-30))[extra <= spare]):
            heapq.heappush(rises, (-worths.max(), part, now + 1 + int(worths.argmax())))

    for part in range(len(parts)):
        offer(part)
    while rises:
        _, part, level = heapq.heappop(rises)
        if (extra := costs[part][level] - costs[part][chosen[part]]) <= spare:
            chosen[part], spare = level, spare - extra
        offer(part)
    return dict(zip(parts, chosen, strict=True))
