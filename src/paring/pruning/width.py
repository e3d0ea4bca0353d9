"""Narrowing a stack's residual stream to the directions that its output depends on.

One orthonormal basis serves the whole stack, so that the skip connections stay plain sums. Whatever
reads the stream is then refitted by least squares, in order, on what the narrower layers really give.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from paring.ir.layers import Linear, Norm, Readout
from paring.ir.network import Batch, Network
from paring.ir.packing import Flow, Packing
from paring.ir.recording import recording
from paring.ir.stack import Stack
from paring.ir.sublayer import Sublayer
from paring.pruning.importance import random_direction
from paring.tasks.task import Task
from paring.train.devices import mixed_precision
from paring.train.least_squares import Damping, fit

_DAMPING = Damping(fixed=5e-3, per_sample=0.1, of_the_mean=0.0)


@dataclass(frozen=True)
class InputMap:
    """old = new @ matrix + offset: how values of the old width are best told from those of the new."""

    matrix: Tensor
    offset: Tensor

    def adapt(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's weight (..., old width) and bias, made to read the new values."""
        return weight @ self.matrix.T, bias + weight @ self.offset


@dataclass(frozen=True)
class _Streams:
    """A stack's stream before each sublayer and after the last, and how the output depends on it."""

    packings: list[Packing]
    values: list[list[Tensor]]  # [depth][batch], each (tokens, width)
    sensitivity: Tensor  # (width, width), pooled over the depths

    def real(self, batches: list[Tensor]) -> Tensor:
        return torch.cat([part[: p.count] for part, p in zip(batches, self.packings, strict=True)]).float()


@torch.no_grad()
def prune_width(
    network: Network, task: Task, stack: Stack, width: int, batches: Iterable[Batch], generator: torch.Generator
) -> dict[str, InputMap]:
    """In place. Returns how the first layer of each sublayer, by its name, now reads its input."""
    streams = _observe(network, task, stack, batches, generator)
    basis = _basis(streams, stack, width)
    unchanged = Linear(torch.eye(len(basis), device=basis.device))
    entry, exit = stack.entry or unchanged, stack.exit or unchanged
    stack.entry = Linear(basis.T @ entry.weight, entry.bias @ basis)
    new = [part.float() @ basis for part in streams.values[0]]
    input_maps = {}
    for index, sublayer in enumerate(stack.sublayers):
        old, old_output = (streams.real(streams.values[depth]) for depth in (index, index + 1))
        input_maps[sublayer.name] = _narrow_branch(sublayer, basis, old, streams.real(new))
        if sublayer.branch_norm and index < stack.first_only_from:
            added = streams.real(_step(stack, index, new, streams.packings)) - streams.real(new)
            _fit_norm(sublayer.branch_norm, added, (old_output - old) @ basis)
        new = _step(stack, index, new, streams.packings)
        if sublayer.norm_after:
            gain, shift = _fit_norm(sublayer.norm_after, streams.real(new), old_output @ basis)
            new = [part * gain + shift for part in new]
        if sublayer.readout:
            input_map = _fit_input_map(streams.real(new), old_output, basis.T)
            sublayer.readout = Readout(*input_map.adapt(sublayer.readout.weight, sublayer.readout.bias))
    input_map = _fit_input_map(streams.real(new), streams.real(streams.values[-1]), basis.T)
    stack.exit = Linear(*input_map.adapt(exit.weight, exit.bias))
    return input_maps


def _step(stack: Stack, index: int, values: list[Tensor], packings: list[Packing]) -> list[Tensor]:
    with mixed_precision(values[0].device):
        return [stack.step(flow, index).values for flow in map(Flow, values, packings)]


def _observe(
    network: Network, task: Task, stack: Stack, batches: Iterable[Batch], generator: torch.Generator
) -> _Streams:
    packings: list[Packing] = []
    values: list[list[Tensor]] = [[] for _ in range(len(stack.layers) + 1)]
    moments = torch.zeros(len(values), stack.width, stack.width, device=network.device)
    with recording(dict(enumerate(stack.layers)), gradients=True) as calls, mixed_precision(network.device):
        for batch in batches:
            with torch.enable_grad():
                outputs = network(**batch)
            packings.append(replace(calls[0].arguments[1], new_cache=None))
            streams = [calls[0].input, *(call.output for call in calls.values())]
            direction = random_direction(task, outputs, generator)
            for depth, gradient in enumerate(torch.autograd.grad(outputs, streams, direction, materialize_grads=True)):
                values[depth].append(streams[depth].detach())
                # Tempered, or a few tokens near the decision boundary would choose for all.
                tempered = gradient / gradient.norm(dim=1, keepdim=True).clamp(min=1e-20).sqrt()
                moments[depth] += tempered.T @ tempered
    sizes = moments.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-30)
    return _Streams(packings, values, (moments / sizes[:, None, None]).sum(0))


def _basis(streams: _Streams, stack: Stack, width: int) -> Tensor:
    """(old width, new width), orthonormal."""
    device = streams.sensitivity.device
    deviation, size = torch.zeros(2, stack.width, stack.width)
    for batches in streams.values:
        values = streams.real(batches)
        mean = values.mean(0)
        centred = values - mean
        with mixed_precision(device):
            covariance = (centred.T @ centred).float().cpu() / len(values)
        scale = covariance.diagonal().median().clamp(min=1e-12)
        deviation += covariance / scale
        size += (covariance + torch.outer(mean, mean).cpu()) / scale
    # The norms need the stream's mean and its largest directions, whether or not anything else reads them.
    needed = torch.cat([torch.ones(stack.width, 1), _leading(size, width // 16)], 1)
    known = deviation @ needed
    unknown = deviation - known @ torch.linalg.pinv(needed.T @ known, hermitian=True) @ known.T
    variances, directions = torch.linalg.eigh(unknown)
    root = directions * variances.clamp(min=0).sqrt()
    pulled = streams.sensitivity.cpu() @ root
    useful = pulled @ _leading(root.T @ pulled, width - needed.shape[1])
    constant, rest = torch.linalg.qr(torch.cat([needed, nn.functional.normalize(useful, dim=0)], 1)).Q.split(
        [1, width - 1], 1
    )
    # A norm scales each channel by itself, so turn to where the old norms' gains come closest to doing that.
    gains = [sublayer.norm_after.weight.abs().cpu() for sublayer in stack.sublayers if sublayer.norm_after]
    if gains:
        typical = torch.stack([gain / gain.median().clamp(min=1e-12) for gain in gains]).mean(0)
        rest = rest @ _leading(rest.T * typical @ rest, width - 1)
    # This reflection makes the mean over the new channels that over the old, and barely moves the rest.
    mirror = nn.functional.normalize(torch.eye(width)[0] - width**-0.5, dim=0)
    basis = torch.cat([constant.abs(), rest], 1)
    return (basis - 2 * torch.outer(basis @ mirror, mirror)).to(device)


def _leading(symmetric: Tensor, count: int) -> Tensor:
    return torch.linalg.eigh(symmetric).eigenvectors.flip(1)[:, :count]


def _narrow_branch(sublayer: Sublayer, basis: Tensor, old: Tensor, new: Tensor) -> InputMap:
    """Make a sublayer read and write the new stream, given samples of its old and new input."""
    old_norm, prior, project = sublayer.norm_before, basis.T, sublayer.project
    # Its gain must act on the old channels, so it moves into the layer before.
    writing = basis.T * sublayer.branch_norm.weight if sublayer.branch_norm else basis.T
    sublayer.project = Linear(writing @ project.weight, writing @ project.bias)
    sublayer.reset_norms(basis.shape[1])
    if old_norm and sublayer.norm_before:
        old, new, prior = old_norm(old), sublayer.norm_before(new), basis.T * old_norm.weight
    input_map = _fit_input_map(new, old, prior)
    sublayer.expand = Linear(*input_map.adapt(sublayer.expand.weight, sublayer.expand.bias))
    return input_map


def _fit_input_map(new: Tensor, old: Tensor, prior: Tensor) -> InputMap:
    """Least squares, held near `prior` where the samples say little."""
    weight, offset = fit(new, old - new @ prior, _DAMPING)
    return InputMap(prior + weight.T, offset)


def _fit_norm(norm: Norm, given: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Give a blank norm the gain and shift for each channel that bring its outputs, `given`, closest to `wanted`."""
    centred = given if norm.bias is None else given - given.mean(0)
    gain = norm.weight.copy_((centred * wanted).sum(0) / centred.square().sum(0).clamp(min=1e-12))
    return gain, torch.zeros_like(gain) if norm.bias is None else norm.bias.copy_(wanted.mean(0) - gain * given.mean(0))
