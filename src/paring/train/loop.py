"""The one training loop."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from paring.train.devices import mixed_precision
from paring.train.team import Team

Progress = Callable[[str], None]
AfterStep = Callable[[Mapping[Tensor, Mapping[str, Tensor]]], None]  # it gets Adam's state for each parameter
_Model = TypeVar("_Model", bound=nn.Module)
_Lesson = TypeVar("_Lesson")

_WARM_UP_STEPS = 10
_AVERAGE_EVERY = 4


def _now() -> float:
    return time.monotonic()


@dataclass(frozen=True)
class Period:
    """A stretch of time on the monotonic clock, or on another, such as a count of lessons."""

    start: float
    end: float
    clock: Callable[[], float] = _now

    @classmethod
    def lasting(cls, seconds: float) -> "Period":
        now = time.monotonic()
        return cls(now, now + seconds)

    @property
    def length(self) -> float:
        return self.end - self.start

    def left(self) -> float:
        return self.end - self.clock()

    def done(self) -> float:
        """The share that has passed, from 0 to 1."""
        return min(1.0, (self.clock() - self.start) / max(self.length, 1e-9))

    def between(self, one: float, other: float) -> "Period":
        """From one share of it to another."""
        return Period(self.start + one * self.length, self.start + other * self.length, self.clock)

    def next(self, length: float) -> "Period":
        """As much of it, from now on."""
        now = self.clock()
        return Period(now, min(self.end, now + length), self.clock)


def train(
    network: _Model,
    lessons: Iterator[_Lesson],
    loss: Callable[[_Model, _Lesson], Tensor],
    *,
    rate: Callable[[], float],
    period: Period,
    progress: Progress,
    faster: Callable[[str], float] = lambda name: 1.0,
    epsilon: float = 1e-8,
    after_step: AfterStep | None = None,
    team: Team | None = None,
) -> dict[Tensor, Tensor]:
    """Train in place with Adam until the period or the lessons end, and return each trained parameter's momentum.

    The weights that remain are the mean over the second half of the period, which takes out the noise of
    the last steps. `faster` multiplies the learning rate of a parameter by its name.
    """
    by_factor: dict[float, list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        if parameter.numel() and parameter.requires_grad:
            by_factor.setdefault(faster(name), []).append(parameter)
    parameters = [parameter for group in by_factor.values() for parameter in group]
    device = parameters[0].device
    groups = [{"params": group, "factor": factor} for factor, group in by_factor.items()]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), eps=epsilon, fused=True)
    means = [parameter.detach().clone() for parameter in parameters]
    steps = averaged = 0
    while period.left() > 0 and (lesson := next(lessons, None)) is not None:
        if team:
            team.begin_step()
        with torch.enable_grad(), mixed_precision(device):
            value = loss(network, lesson)
        value.backward()
        if team:
            team.end_step()
        steps += 1
        for group in optimizer.param_groups:
            group["lr"] = rate() * group["factor"] * min(1.0, steps / _WARM_UP_STEPS)
        if nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True).isfinite():
            optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step(optimizer.state)
        if period.done() > 0.5 and steps % _AVERAGE_EVERY == 0:
            averaged += 1
            torch._foreach_lerp_(means, [parameter.detach() for parameter in parameters], 1 / averaged)
        progress(f"step {steps}, loss {value.item():.3f}")
    if averaged:
        torch._foreach_copy_([parameter.detach() for parameter in parameters], means)
    return {parameter: state["exp_avg"] for parameter, state in optimizer.state.items()}
