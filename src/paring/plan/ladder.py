"""Deciding, while the student trains, how far to cut it, and keeping milder states to fall back on."""

from collections.abc import Callable
from dataclasses import dataclass

from paring.graph.network import Network

# The strain that may be reached. Without labels the check uses the very measure that strain does, so the
# aim is inside the floor. With labels the exchange rate between the two is only a guess, and rows that
# the original was trained on overstate the loss, so the ladder reaches past it and the check decides.
AIM_WITHOUT_LABELS = 0.9
AIM_WITH_LABELS = 1.6
_FIRST_ALLOWANCE = 0.5  # of the aim; it rises to all of it, so that earlier rungs are safer ones
_SMALLEST_CUT = 0.94
_RUNG_SPACING = 1.3  # in cost. Every rung is one more chance of a miss by bad luck, so there are few.
_MOST_FALLBACKS = 2


@dataclass(frozen=True)
class Rung:
    network: Network
    cost: float  # as a share of the original's
    strain: float


class Ladder:
    """`strain` and `cost` measure the student as it is now."""

    def __init__(
        self, student: Network, strain: Callable[[], float], cost: Callable[[], float], aim: float
    ) -> None:
        self._student = student
        self._strain = strain
        self._cost = cost
        self._full_cost = cost()
        self._aim = aim
        self._rungs: list[Rung] = []

    def keep(self, done: float) -> float:
        """The share of its cost that the student keeps: the more room below the allowance, the less."""
        allowed = self._aim * (_FIRST_ALLOWANCE + (1 - _FIRST_ALLOWANCE) * done)
        strain, cost = self._strain(), self._cost() / self._full_cost
        import os

        if "X_V" in os.environ:
            print(
                f"done={done:.2f} cost={cost:.3f} strain={strain:.2f}/{allowed:.2f}",
                [l.units for l, _ in self._student.sublayers()],
                flush=True,
            )
        if strain >= allowed:
            return 1.0
        if cost < 1 and (not self._rungs or cost * _RUNG_SPACING**0.5 <= self._rungs[-1].cost):
            self._rungs.append(Rung(self._student.copy(), cost, strain))
            del self._rungs[: -3 * _MOST_FALLBACKS]
        return min(_SMALLEST_CUT, (strain / allowed) ** 0.5)

    def rungs(self) -> list[Rung]:
        """The student and its fallbacks, mildest first. A fallback is both larger and closer to the original."""
        cost = self._cost() / self._full_cost
        chosen = [Rung(self._student, cost, self._strain())] if cost < 1 else []
        import os

        if "X_V" in os.environ:
            print(chosen[0].cost, chosen[0].strain, [(r.cost, r.strain) for r in self._rungs])
        for rung in reversed(self._rungs):
            last = chosen[-1]
            if (
                len(chosen) <= _MOST_FALLBACKS
                and rung.cost >= last.cost * _RUNG_SPACING
                and rung.strain < last.strain
            ):
                chosen.append(rung)
        return chosen[::-1]
