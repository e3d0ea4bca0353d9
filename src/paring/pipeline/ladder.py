"""Deciding, while the student trains, how far to cut it, and keeping milder states to fall back on."""

from collections.abc import Callable
from dataclasses import dataclass

from paring.distillation.run import Guide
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
    """`strain` and `cost`, a share of the original's, measure the student as it is now.

    With a `budget`, the cutting goes no farther than that needs.
    """

    def __init__(
        self,
        student: Network,
        strain: Callable[[], float],
        cost: Callable[[], float],
        aims: tuple[float, float],
        budget: Guide | None = None,
    ) -> None:
        self._student = student
        self._strain = strain
        self._cost = cost
        self._aims = aims
        self._budget = budget
        self.rungs: list[Rung] = []  # mildest first; each is both larger and better than the next

    def keep(self, height: float, way: float) -> float:
        """The share of its cost that the student keeps, on the way to a rung at `height`, from 0 to 1."""
        if (needed := self._budget.keep(height, 1.0) if self._budget else 0.0) == 1:
            return 1.0
        allowed, strain = self._allowed(height), max(0.0, self._strain()) if self._cost() < 1 else 0.0
        return 1.0 if strain >= allowed else max(needed, min(_SMALLEST_CUT, (strain / allowed) ** 0.5))

    def can_mend(self, height: float) -> bool:
        return self._strain() <= _MENDABLE * self._allowed(height)

    def owes(self) -> bool:
        return self._budget is not None and self.keep(1.0, 1.0) < 1

    def _allowed(self, height: float) -> float:
        return self._aims[0] + (self._aims[1] - self._aims[0]) * height

    def add_rung(self) -> None:
        new = Rung(self._student.copy(), self._cost(), self._strain())
        self.rungs = [old for old in self.rungs if old.cost >= _RUNG_SPACING * new.cost and old.strain < new.strain]
        self.rungs += [new] if new.cost < 1 else []
