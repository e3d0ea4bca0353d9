"""Training within limits, keeping the best state."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from paring.train.loop import Progress, train
from paring.train.schedule import Steps

_Batch = TypeVar("_Batch")

_CHECKS = 4
_FEWEST_STEPS_BETWEEN_CHECKS = 20


def retrain(
    parts: nn.Module,
    batches: Iterator[_Batch],
    loss: Callable[[_Batch], Tensor],
    *,
    error: Callable[[], float],
    rates: dict[Tensor, float],
    steps: Steps,
    progress: Progress,
    threshold: float = 0.0,
) -> bool:
    """Train in place, and leave the state in which `error` was lowest. False if that is the first one.

    It ends early once the error is under the `threshold`.
    """
    parameters = {name: parameter for name, parameter in parts.named_parameters() if parameter.requires_grad}
    started = time.monotonic()
    first = lowest = error()
    best = [parameter.detach().clone() for parameter in parameters.values()]
    steps.deadline = steps.deadline.earlier(time.monotonic() - started)  # for the last check

    def check() -> None:
        nonlocal lowest
        if (found := error()) < lowest:
            lowest = found
            torch._foreach_copy_(best, [parameter.detach() for parameter in parameters.values()])

    def checked_batches() -> Iterator[_Batch]:
        last_share, last_step = steps.done, 0
        for batch in batches:
            if steps.done - last_share >= 1 / _CHECKS and steps.taken - last_step >= _FEWEST_STEPS_BETWEEN_CHECKS:
                check()
                last_share, last_step = steps.done, steps.taken
            if lowest <= threshold:
                return
            yield batch

    train(
        parts,
        checked_batches(),
        lambda _, batch: loss(batch) / max(first, 1e-12),
        rate=lambda done: 1 - done,
        steps=steps,
        progress=progress,
        faster=lambda name: rates[parameters[name]],
        epsilon=1e-14,  # one code has a tiny effect on the loss
    )
    if steps.taken:
        check()
    torch._foreach_copy_([parameter.detach() for parameter in parameters.values()], best)
    return lowest < first
