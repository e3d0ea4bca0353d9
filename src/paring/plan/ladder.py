"""Deciding, while the student trains, how far to cut it, and keeping milder states to fall back on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from paring.graph.network import Network

# The strains at which cutting stops, for the first and the last rung. Without labels the check uses the very
# measure that strain does, so both lie inside the floor. With labels the exchange rate between the two is
# only roughly known, so the last rung reaches past it, and the check decides.
AIMS_WITHOUT_LABELS = (0.6, 0.85)
AIMS_WITH_LABELS = (0.75, 1.05)
_SMALLEST_CUT = 0.93
_MENDABLE = 1.35  # times the allowed strain: from there, training brings a fresh cut back
# Every rung is one more chance of a miss by bad luck, so one that is nearly the size of the next is dropped.
_RUNG_SPACING = 1.1


@dataclass(frozen=True)
class Rung:
    network: Network
    cost: float  # as a share of the original's
    strain: float


class Ladder:
    """`strain` and `cost` measure the student as it is now."""

    def __init__(
        self, student: Network, strain: Callable[[], float], cost: Callable[[], float], aims: tuple[float, float]
    ) -> None:
        self._student = student
        self._strain = strain
        self._cost = cost
        self._full_cost = cost()
        self._aims = aims

    def keep(self, height: float, way: float) -> float:
        """The share of its cost that the student keeps, on the way to a rung at `height`, from 0 to 1."""
        allowed = self._allowed(height)
        strain = self._strain()
        return 1.0 if strain >= allowed else min(_SMALLEST_CUT, (strain / allowed) ** 0.5)

    def can_mend(self, height: float) -> bool:
        return self._strain() <= _MENDABLE * self._allowed(height)

    def owes(self) -> bool:
        return False

    def _allowed(self, height: float) -> float:
        return self._aims[0] + (self._aims[1] - self._aims[0]) * height

    def climb(self, stages: Iterable[None]) -> list[Rung]:
        """The student after each stage, mildest first. Each is both larger and better than the next."""
        rungs: list[Rung] = []
        for _ in stages:
            new = Rung(self._student.copy(), self._cost() / self._full_cost, self._strain())
            rungs = [old for old in rungs if old.cost >= _RUNG_SPACING * new.cost and old.strain < new.strain]
            rungs += [new] if new.cost < 1 else []
        return rungs
