"""Rounding that gradients pass through, for activations and for weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def straight_through(values: Tensor, rounded: Tensor) -> Tensor:
    """Exactly `rounded`, with the gradient of `values`: values + detach(rounded - values)."""
    return _StraightThrough.apply(values, rounded.detach()) if values.requires_grad else rounded


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, rounded: Tensor) -> Tensor:
        return rounded

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _FakeQuantize(torch.autograd.Function):
    """clip(round(x / step)) * step, with no gradient to x where it is clipped (Esser et al., LSQ).

    Written out, since autograd would take three times as many passes over the activations.
    """

    @staticmethod
    def forward(context: Any, inputs: Tensor, log_scale: Tensor, zero: Tensor, step: Tensor, top: int) -> Tensor:
        # A plain number is quicker on a CPU, and reading one would stall a GPU.
        low: Any = -float(zero) if zero.is_cpu else -zero.detach()
        steps = inputs / step
        outputs = steps.round().clamp_(low, low + top).mul_(step)
        context.save_for_backward(inputs, steps, outputs, step)
        context.bounds = low - 0.5, low + top + 0.5
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, steps, outputs, step = context.saved_tensors
        low, high = context.bounds
        if steps.is_cpu:
            inside = torch.ops.aten.hardtanh_backward(gradient, steps, low, high)
        else:
            inside = gradient * ((low < steps) & (steps < high))
        to_log_scale = (gradient * outputs).addcmul_(inside, inputs, value=-1).sum(dtype=torch.float32)
        to_zero = (inside - gradient).mul_(step).sum(dtype=torch.float32) if context.needs_input_grad[2] else None
        return inside, to_log_scale, to_zero, None, None


class ActivationQuantizer(nn.Module):
    """Activations on a fixed grid, (integer - zero) x scale, so that a row's answer can't depend on its batch.

    `channel_scale` makes some channels' steps longer than others'; it is shaped to broadcast over the activations.
    With a `peak`, a token whose highest value is above that gets a grid as many times as wide. So a few tokens with
    huge activations don't make the steps of all others coarse.
    """

    channel_scale: Tensor | None
    peak: Tensor | None

    def __init__(
        self,
        bits: int,
        log_scale: Tensor,
        offset: Tensor,
        channel_scale: Tensor | None = None,
        peak: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.bits = bits
        self.log_scale = nn.Parameter(log_scale)
        self.offset = nn.Parameter(offset)  # in steps
        self.register_buffer("channel_scale", channel_scale)
        self.register_buffer("peak", peak)

    @property
    def top(self) -> int:
        return 2**self.bits - 1

    def scale(self) -> Tensor:
        return self.log_scale.exp()

    def step(self) -> Tensor:
        return self.scale() if self.channel_scale is None else self.scale() * self.channel_scale

    def zero(self) -> Tensor:
        return straight_through(self.offset, self.offset.detach().round().clamp(0, self.top))

    def forward(self, inputs: Tensor) -> Tensor:
        step = self.step() if self.peak is None else self.step() * token_gains(inputs, self.peak)
        return _FakeQuantize.apply(inputs, self.log_scale, self.zero(), step.detach(), self.top)


def token_gains(inputs: Tensor, peak: Tensor) -> Tensor:
    """(..., 1): how many times the `peak` each token's highest value is, and at least 1."""
    return (inputs.detach().amax(-1, keepdim=True) / peak).clamp(min=1)


def in_groups(values: Tensor, group: int | None) -> Tensor:
    """(..., width) as (..., groups, group), with zeros to fill the last. No `group` means a single one."""
    if group and (missing := -values.shape[-1] % group):
        values = functional.pad(values, (0, missing))
    return values.unflatten(-1, (-1, group or values.shape[-1]))


def group_steps(inputs: Tensor, bits: int, group: int) -> tuple[Tensor, Tensor]:
    """Each group of each token on a symmetric grid of its own: its steps (..., groups, group), and their length."""
    groups = in_groups(inputs.detach(), group)
    scale = groups.abs().amax(-1, keepdim=True).clamp_(min=1e-20) / (2 ** (bits - 1) - 1)
    return (groups / scale).round_(), scale


def round_groups(inputs: Tensor, bits: int, group: int) -> Tensor:
    steps, scale = group_steps(inputs, bits, group)
    return straight_through(inputs, steps.mul_(scale).flatten(-2)[..., : inputs.shape[-1]])


def to_nibbles(integers: Tensor) -> Tensor:
    """Integers from 0 to 15, two to a byte along the last axis, low half first."""
    pairs = in_groups(integers.to(torch.uint8), 2)
    return pairs[..., 0] | pairs[..., 1] << 4


def from_nibbles(pairs: Tensor, width: int) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)[..., :width]
