"""Narrowing a stack's residual stream to the directions that its output depends on.

One orthonormal basis serves the whole stack, so that the skip connections stay plain sums. Whatever
reads the stream is then refitted by least squares, in order, on what the narrower layers really give.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from paring.ir.capture.program import Batch
from paring.ir.layers import Linear, Readout
from paring.ir.network import Network
from paring.ir.stack import Packing, Stack, Sublayer
from paring.pruning.importance import random_direction
from paring.train.devices import mixed_precision

_RIDGE = 5e-3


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
    values: list[list[Tensor]]  # [place][batch], each (tokens, width)
    sensitivity: Tensor  # (width, width), pooled over the places

    def real(self, batches: list[Tensor]) -> Tensor:
        return torch.cat([part[: p.count] for part, p in zip(batches, self.packings, strict=True)]).float()


@torch.no_grad()
def narrow(
    network: Network, stack: Stack, width: int, batches: Iterable[Batch], generator: torch.Generator
) -> dict[Sublayer, InputMap]:
    """Narrow the stack in place. Returns how each sublayer's first layer now reads its input."""
    streams = _observe(network, stack, batches, generator)
    basis = _basis(streams, stack, width)
    unchanged = Linear(torch.eye(len(basis), device=basis.device))
    entry, exit = stack.entry or unchanged, stack.exit or unchanged
    stack.entry = Linear(basis.T @ entry.weight, entry.bias @ basis)
    new = [part.float() @ basis for part in streams.values[0]]
    input_maps = {}
    for index, sublayer in enumerate(stack.sublayers):
        old, old_output = (streams.real(streams.values[place]) for place in (index, index + 1))
        input_maps[sublayer] = _narrow_branch(sublayer, basis, old, streams.real(new))
        with mixed_precision(basis.device):
            new = [
                sublayer(part, p, index == stack.first_only_from) for part, p in zip(new, streams.packings, strict=True)
            ]
        if sublayer.norm_after:
            gain, shift = _fit_channels(streams.real(new), old_output @ basis)
            sublayer.norm_after.weight.copy_(gain)
            sublayer.norm_after.bias.copy_(shift)
            new = [part * gain + shift for part in new]
        if sublayer.readout:
            input_map = _fit_input_map(streams.real(new), old_output, basis.T)
            sublayer.readout = Readout(*input_map.adapt(sublayer.readout.weight, sublayer.readout.bias))
    input_map = _fit_input_map(streams.real(new), streams.real(streams.values[-1]), basis.T)
    stack.exit = Linear(*input_map.adapt(exit.weight, exit.bias))
    return input_maps


def _observe(network: Network, stack: Stack, batches: Iterable[Batch], generator: torch.Generator) -> _Streams:
    packings: list[Packing] = []
    places: list[Tensor] = []

    def mark_start(_: nn.Module, inputs: tuple[Tensor, Packing, bool]) -> None:
        places[:] = [inputs[0].requires_grad_()]
        packings.append(inputs[1])

    values: list[list[Tensor]] = [[] for _ in range(len(stack.layers) + 1)]
    moments = torch.zeros(len(values), stack.width, stack.width, device=network.device)
    with ExitStack() as markers, mixed_precision(network.device):
        markers.enter_context(stack.layers[0].register_forward_pre_hook(mark_start))
        for sublayer in stack.layers:
            markers.enter_context(sublayer.register_forward_hook(lambda _, __, output: places.append(output)))
        for batch in batches:
            with torch.enable_grad():
                outputs = network(**batch)
            gradients = torch.autograd.grad(outputs, places, random_direction(outputs, generator))
            for place, gradient in enumerate(gradients):
                values[place].append(places[place].detach())
                # Tempered, or a few tokens near the decision boundary would choose for all.
                tempered = gradient / gradient.norm(dim=1, keepdim=True).clamp(min=1e-20).sqrt()
                moments[place] += tempered.T @ tempered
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
    width, prior = basis.shape[1], basis.T
    if norm := sublayer.norm_before:
        sublayer.norm_before = nn.LayerNorm(width, norm.eps, device=basis.device)
        old, new, prior = norm(old), sublayer.norm_before(new), basis.T * norm.weight
    if norm := sublayer.norm_after:
        sublayer.norm_after = nn.LayerNorm(width, norm.eps, device=basis.device)
    input_map = _fit_input_map(new, old, prior)
    sublayer.expand = Linear(*input_map.adapt(sublayer.expand.weight, sublayer.expand.bias))
    sublayer.project = Linear(basis.T @ sublayer.project.weight, basis.T @ sublayer.project.bias)
    return input_map


def _fit_input_map(new: Tensor, old: Tensor, prior: Tensor) -> InputMap:
    """Least squares, held near `prior` where the samples say little."""
    new_mean, old_mean = new.mean(0), old.mean(0)
    centred = new - new_mean
    with mixed_precision(new.device):
        gram = (centred.T @ centred).float()
        across = (centred.T @ (old - old_mean - centred @ prior)).float()
    diagonal = gram.diagonal()
    diagonal += (diagonal + diagonal.median() + 1e-12) * (_RIDGE + 0.1 * len(gram) / len(new))
    matrix = prior + torch.linalg.solve(gram, across)
    return InputMap(matrix, old_mean - new_mean @ matrix)


def _fit_channels(given: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The gain and shift for each channel that bring `given` closest to `wanted`."""
    centred = given - given.mean(0)
    gain = (centred * wanted).sum(0) / centred.square().sum(0).clamp(min=1e-12)
    return gain, wanted.mean(0) - gain * given.mean(0)
