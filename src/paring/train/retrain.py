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
    period, steps = Period.lasting(limits.period.left() + started.left()), 0
    stint = Period(0, 1, lambda: max(period.done(), steps / limits.steps, period.left() <= 0))  # by the nearer limit

    def check() -> None:
        nonlocal lowest
        if (found := error()) < lowest:
            lowest = found
            torch._foreach_copy_(best, [parameter.detach() for parameter in parameters.values()])

    def checked_lessons() -> Iterator[_Lesson]:
        nonlocal steps
        last_share, last_step = 0.0, 0
        for lesson in lessons:
            if stint.done() - last_share >= 1 / _CHECKS and steps - last_step >= _FEWEST_STEPS_BETWEEN_CHECKS:
                check()
                last_share, last_step = stint.done(), steps
            if lowest <= limits.threshold:
                return
            steps += 1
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
    if steps:
        check()
    torch._foreach_copy_([parameter.detach() for parameter in parameters.values()], best)
    return lowest < first
