"""Training within limits, keeping the best state."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from paring.train.loop import Period, Progress, train

_Lesson = TypeVar("_Lesson")

_CHECKS = 4
_FEWEST_STEPS_BETWEEN_CHECKS = 20


@dataclass(frozen=True)
class Limits:
    """Retraining ends with the period, after this many steps, or once the error is under the threshold."""

    period: Period
    steps: float = math.inf
    threshold: float = 0.0


class _Stint:
    """How far along a retraining is, by whichever limit is nearer."""

    def __init__(self, period: Period, most_steps: float) -> None:
        self._period, self._most_steps, self.steps = period, most_steps, 0

    def left(self) -> float:
        return self._period.left() if self.steps < self._most_steps else 0.0

    def done(self) -> float:
        return max(self._period.done(), self.steps / self._most_steps)


def retrain(
    parts: nn.Module,
    lessons: Iterator[_Lesson],
    loss: Callable[[_Lesson], Tensor],
    *,
    error: Callable[[], float],
    rates: dict[Tensor, float],
    limits: Limits,
    progress: Progress,
) -> bool:
    """Train in place, and leave the state in which `error` was lowest. False if that is the first one."""
    parameters = {name: parameter for name, parameter in parts.named_parameters() if parameter.requires_grad}
    started = Period.lasting(0)
    first = lowest = error()
    best = [parameter.detach().clone() for parameter in parameters.values()]
    # As long as that check took is left for the last one.
    stint = _Stint(Period.lasting(limits.period.left() + started.left()), limits.steps)

    def check() -> None:
        nonlocal lowest
        if (found := error()) < lowest:
            lowest = found
            torch._foreach_copy_(best, [parameter.detach() for parameter in parameters.values()])

    def checked_lessons() -> Iterator[_Lesson]:
        last_share, last_step = 0.0, 0
        for lesson in lessons:
            if stint.done() - last_share >= 1 / _CHECKS and stint.steps - last_step >= _FEWEST_STEPS_BETWEEN_CHECKS:
                check()
                last_share, last_step = stint.done(), stint.steps
            if lowest <= limits.threshold:
                return
            stint.steps += 1
            yield lesson

    train(
        parts,
        checked_lessons(),
        lambda _, lesson: loss(lesson) / max(first, 1e-12),
        rate=lambda: 1 - stint.done(),
        period=stint,
        progress=progress,
        faster=lambda name: rates[parameters[name]],
        epsilon=1e-14,  # one code has a tiny effect on the loss
    )
    if stint.steps:
        check()
    torch._foreach_copy_([parameter.detach() for parameter in parameters.values()], best)
    return lowest < first
