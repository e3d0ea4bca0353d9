"""How long each part of a run trains: a number of steps, fixed from one measurement. The clock is only a deadline."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

_MEASURING_SHARE = 0.06  # of a stretch of training, over which its steps are timed
_PLANNED_SHARE = 0.97  # of the time that is then left


@dataclass(frozen=True)
class Deadline:
    """A moment on the monotonic clock."""

    end: float = math.inf

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        return cls(time.monotonic() + seconds)

    def left(self) -> float:
        return self.end - time.monotonic()

    def share(self, share: float) -> "Deadline":
        """When this share of the time that is left has passed."""
        return Deadline.after(share * self.left()) if math.isfinite(self.end) else self

    def earlier(self, seconds: float) -> "Deadline":
        return Deadline(self.end - seconds)


class Steps:
    """A stretch of training of `total` steps. `start` is the share of it that an earlier run has done."""

    is_shared = False  # among data-parallel processes

    def __init__(self, total: float, deadline: Deadline | None = None, start: float = 0.0) -> None:
        self.total, self.deadline, self.start = total, deadline or Deadline(), start
        self.taken = 0
        self.timed = 0  # the first steps, which run before their number is known

    @property
    def done(self) -> float:
        """The share that has passed, from 0 to 1. Learning rates follow it."""
        own = max(0, self.taken - self.timed) / max(1, self.total - self.timed)
        return self.start + (1 - self.start) * min(1.0, own)

    def remain(self) -> bool:
        """Asked before each step."""
        return self.taken < self.total and self.deadline.left() > 0


class _MeasuredSteps(Steps):
    """As many steps as fit before the deadline at the pace of the first ones, up to `most`."""

    def __init__(self, most: float, deadline: Deadline, start: float, record: Callable[[list[float]], None]) -> None:
        super().__init__(math.inf, deadline, start)
        self._most, self._record = most, record
        self._timed_until, self._timed_from = deadline, 0.0

    def remain(self) -> bool:
        if self.taken == 0:
            self._timed_until = self.deadline.share(_MEASURING_SHARE)
        elif self.taken == 1:
            self._timed_from = time.monotonic()  # the first step also compiles kernels
        elif self.total == math.inf and (self._timed_until.left() <= 0 or self.taken >= _MEASURING_SHARE * self._most):
            pace = (time.monotonic() - self._timed_from) / (self.taken - 1)
            fitting = _PLANNED_SHARE * max(0.0, self.deadline.left()) / max(pace, 1e-9)
            self.timed, self.total = self.taken, int(min(self._most, self.taken + fitting))
        remains = super().remain() and self.taken < self._most
        total = self.taken + remains if self.total == math.inf else self.total
        self._record([self.timed if self.total < math.inf else total, total, total if remains else self.taken])
        return remains


class _RepeatedSteps(Steps):
    """The steps that an earlier run planned, as far as it got with them."""

    def __init__(self, recorded: Sequence[float], deadline: Deadline) -> None:
        super().__init__(recorded[1], deadline)
        self.timed, self._last = int(recorded[0]), recorded[2]

    def remain(self) -> bool:
        return super().remain() and self.taken < self._last


@dataclass(frozen=True)
class Schedule:
    """Every number of a run that rests on a measured time, by name. With these and the seed, a run can be repeated.

    Those in `given` come from a recipe, and aren't measured again. `deadline` is that of all training.
    """

    given: Mapping[str, Sequence[float]] = field(default_factory=dict)
    deadline: Deadline = field(default_factory=Deadline)
    values: dict[str, list[float]] = field(default_factory=dict)
    prefix: str = ""

    def within(self, name: str) -> "Schedule":
        """The same schedule, for a part of the run that names its numbers by itself."""
        return replace(self, prefix=f"{self.prefix}{name}: ")

    def numbers(self, name: str, measure: Callable[[], Sequence[float]]) -> list[float]:
        key = self.prefix + name
        if key not in self.values:
            self.values[key] = [float(number) for number in self.given.get(key) or measure()]
        return self.values[key]

    def number(self, name: str, measure: Callable[[], float]) -> float:
        return self.numbers(name, lambda: [measure()])[0]

    def steps(self, name: str, deadline: Deadline, most: float = math.inf, start: float = 0.0) -> Steps:
        """As many as fit before the `deadline`, up to `most`. An earlier run may have done the share `start`."""
        key, most = self.prefix + name, most * (1 - start) if start < 1 else 0
        if key in self.given and not start:
            self.values[key] = list(self.given[key])
            return _RepeatedSteps(self.given[key], self.deadline)
        if deadline.end == math.inf:
            return Steps(most, start=start)
        return _MeasuredSteps(most, deadline, start, lambda numbers: self.values.update({key: numbers}))
