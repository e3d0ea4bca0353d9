"""Which errors in the stream between two blocks would reach the model's output."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from paring.ir.blocks import Block, Stream, stream_values
from paring.ir.layers import Convolution
from paring.ir.network import Batch, Network
from paring.ir.packing import Flow
from paring.tasks.task import Task
from paring.train.devices import mixed_precision
from paring.train.layerwise import token_energy, without_padding

# The share of the weight that all directions get alike, since a small sample can't show all that matters.
_EVEN_SHARE = 0.3


class Influence:
    """A measure of a stream's error, in which each direction counts by its effect on the output."""

    def __init__(self, is_map: bool) -> None:
        self._is_map = is_map  # channels come first, and a place's size says nothing about its weight
        self._moments: Tensor | float = 0.0

    def add(self, stream: Tensor, gradient: Tensor, batch: Batch) -> None:
        rows = self._rows(gradient.float(), batch)
        if not self._is_map:
            rows = rows * token_energy(self._rows(stream, batch)).sqrt()
        # Nor may a few tokens decide it.
        lengths = rows.norm(dim=1, keepdim=True)
        rows = rows * (4 * lengths.mean() / lengths.clamp(min=1e-30)).clamp(max=1)
        moments = rows.T @ rows
        self._moments = self._moments + moments / moments.trace().clamp(min=1e-30)

    def error(self, actual: Tensor, wanted: Tensor, batch: Batch) -> Tensor:
        """As a share of the stream's own size. Tokens are normalised before they are read, so each counts alike."""
        assert isinstance(self._moments, Tensor)
        weights = self._moments * ((1 - _EVEN_SHARE) * len(self._moments) / self._moments.trace().clamp(min=1e-30))
        weights.diagonal().add_(_EVEN_SHARE)
        gaps, energy = self._rows(actual - wanted, batch), token_energy(self._rows(wanted, batch))
        squares = ((gaps @ weights.to(gaps.dtype)) * gaps).sum(1, keepdim=True).float()
        return (squares / (energy.mean() if self._is_map else energy)).mean()

    def _rows(self, values: Tensor, batch: Batch) -> Tensor:
        values = values.movedim(1, -1) if self._is_map else without_padding(values, batch)
        return values.reshape(-1, values.shape[-1])


def measure_influence(float_model: Network, blocks: list[Block], task: Task, batches: list[Batch]) -> list[Influence]:
    """For the stream out of each block but the last. Each runs again on the way back, to bound the memory."""
    influences: list[Influence] = []
    generator = torch.Generator().manual_seed(0)
    for batch in batches if len(blocks) > 1 else ():
        streams: list[Stream] = [None]
        with torch.enable_grad(), mixed_precision(float_model.device):
            for block in blocks:
                streams.append(checkpoint(block, float_model, batch, streams[-1], use_reentrant=False))
                _tensor(streams[-1]).requires_grad_()
        *inner, outputs = map(_tensor, streams[1:])
        direction = _direction(task, outputs.detach().float(), batch, generator).to(outputs.dtype)
        gradients = torch.autograd.grad(outputs, inner, direction, materialize_grads=True)
        influences = influences or [
            Influence(_is_map(float_model, *both)) for both in zip(blocks[:-1], inner, strict=True)
        ]
        for influence, stream, gradient in zip(influences, streams[1:], gradients, strict=False):
            real = stream_values(stream).detach()
            influence.add(real, gradient[: len(real)], batch)
    return influences


def _tensor(stream: Stream) -> Tensor:
    assert stream is not None
    return stream.values if isinstance(stream, Flow) else stream


def _is_map(float_model: Network, block: Block, stream: Tensor) -> bool:
    last = float_model.get_submodule(list(block.layers)[-1])
    return stream.ndim > 3 or (isinstance(last, Convolution) and stream.ndim == last.weight.ndim)


@torch.enable_grad()
def _direction(task: Task, outputs: Tensor, batch: Batch, generator: torch.Generator) -> Tensor:
    """A random change of each row's outputs, among those that the task would notice."""
    moved = (outputs + 0.3 * torch.randn(outputs.shape, generator=generator).to(outputs)).requires_grad_()
    (gradient,) = torch.autograd.grad(task.divergence(task.counted(moved, batch), task.counted(outputs, batch)), moved)
    return gradient.sign() if gradient.ndim == 1 else torch.nn.functional.normalize(gradient, dim=-1, eps=1e-30)
