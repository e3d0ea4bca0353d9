"""Pruning as far as the quality floor allows, and keeping snapshots on the way."""

from collections.abc import Callable
from dataclasses import dataclass

from paring.ir.network import Network
from paring.pruning.run import Guide


@dataclass(frozen=True)
class FloorGuideConfig:
    first_allowance: float = 0.65  # of the last one
    smallest_cut: float = 0.9
    mild_cut: float = 0.8
    recoverable: float = 1.5  # times the allowance: from there, training brings a fresh cut back
    most_snapshots: int = 5
    closest_snapshots: float = 1.1  # the ratio of their costs


CONFIG = FloorGuideConfig()


@dataclass(frozen=True)
class Snapshot:
    network: Network
    cost: float  # as a share of the original's
    floor_used: float


class FloorGuide:
    """Cuts while the share of the floor used on the validation set is under an allowance that rises to `aim`.

    `floor_used` and `cost` measure the student as it is now. With a `budget`, it cuts no farther than that needs.
    If it `starts_mildly`, there is a snapshot to fall back on between the whole model and those near the floor.
    """

    def __init__(
        self,
        floor_used: Callable[[], float],
        cost: Callable[[], float],
        aim: float,
        budget: Guide | None = None,
        *,
        starts_mildly: bool = False,
    ) -> None:
        self._floor_used, self._cost, self._aim, self._budget = floor_used, cost, aim, budget
        self.limits = budget.limits if budget else []
        self._first_cut = CONFIG.mild_cut if starts_mildly else 0.0

    def keep(self, progress: float) -> float:
        needed = self._budget.keep(1.0) if self._budget else 0.0
        if needed == 1:
            return 1.0
        if self._cost() >= 1:
            return max(needed, self._first_cut)
        used = self._floor_used()
        if used >= self._allowance(progress):
            return 1.0
        return max(needed, min(CONFIG.smallest_cut, (used / self._allowance(progress)) ** 0.5))

    def can_recover(self, progress: float) -> bool:
        return self._floor_used() <= CONFIG.recoverable * self._allowance(progress)

    def must_cut(self) -> bool:
        return self._budget is not None and self.keep(1.0) < 1

    def _allowance(self, progress: float) -> float:
        return self._aim * (CONFIG.first_allowance + (1 - CONFIG.first_allowance) * progress)


def with_snapshot(snapshots: list[Snapshot], new: Snapshot) -> list[Snapshot]:
    """From the mildest on. Each is both larger and better than the next, and their costs are spread out."""
    kept = [
        old for old in snapshots if old.cost >= CONFIG.closest_snapshots * new.cost and old.floor_used < new.floor_used
    ]
    kept.append(new)
    if len(kept) > CONFIG.most_snapshots:
        costs = [1.0, *(snapshot.cost for snapshot in kept)]
        # The one goes whose neighbours are closest to each other.
        del kept[min(range(len(kept) - 1), key=lambda index: costs[index] / costs[index + 2])]
    return kept
