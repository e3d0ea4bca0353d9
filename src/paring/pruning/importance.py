"""What heads, neurons and channels give on sample data, and their effect on the model's output."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from paring.ir.layers import Convolution
from paring.ir.network import Batch, Network
from paring.ir.recording import recording
from paring.ir.sublayer import Sublayer
from paring.tasks.task import Task
from paring.train.devices import mixed_precision
from paring.train.least_squares import Moments

Reader = Sublayer | str  # a sublayer, whose last layer reads its units; or the name of a layer that reads channels


@dataclass(frozen=True)
class Statistics:
    """Of what a layer reads, from so many tokens; and each unit's effect on the model's output."""

    mean: Tensor
    covariance: Tensor
    effect: Tensor
    tokens: int


def random_direction(task: Task, outputs: Tensor, generator: torch.Generator) -> Tensor:
    """One backward pass along it estimates the squared effects on all outputs at once."""
    if task.generates:
        # The gradient for a token drawn from the model's own guess: most of a vocabulary's logits hardly matter.
        probabilities = outputs.detach().float().softmax(-1)
        draws = torch.rand((*outputs.shape[:-1], 1), generator=generator).to(probabilities)
        drawn = torch.searchsorted(probabilities.cumsum(-1), draws).clamp(max=outputs.shape[-1] - 1)
        return probabilities.scatter_add_(-1, drawn, -torch.ones_like(draws)).to(outputs.dtype)
    signs = torch.randn(outputs.shape, generator=generator).sign().to(outputs)
    if outputs.shape[1:] == (2,):
        signs[:, 1] = -signs[:, 0]  # of two logits, only the difference matters
    return signs


def observe(
    network: Network, task: Task, batches: Iterable[Batch], generator: torch.Generator
) -> dict[Reader, Statistics]:
    """A unit's effect is the squared change in the output if it were held at its mean, to first order."""
    first_only = {sublayer: is_first_only for sublayer, is_first_only in network.sublayers() if sublayer.units}
    layers: dict[Reader, torch.nn.Module] = {sublayer: sublayer.project for sublayer in first_only}
    layers |= {name: getattr(network.body, name) for name in network.coupling.free_readers}
    moments: dict[Reader, Moments] = {}
    totals: dict[Reader, Tensor] = {}
    calls: list[tuple[Reader, Tensor]] = []  # a layer may run several times
    with (
        recording(layers, lambda reader, call: calls.append((reader, call.input)), gradients=True),
        recording({part: part for part in first_only}) as sublayer_calls,
    ):
        for batch in batches:
            calls.clear()
            with torch.enable_grad(), mixed_precision(network.device):
                outputs = network(**batch)
            direction = random_direction(task, outputs, generator)
            gradients = torch.autograd.grad(outputs, [values for _, values in calls], direction, materialize_grads=True)
            cases = outputs.shape[: 2 if task.generates else 1].numel()  # a row, or each token of a language model
            effects: dict[Reader, Tensor] = {}
            for (reader, values), gradient in zip(calls, gradients, strict=True):
                if isinstance(reader, str):
                    values, gradient = (_by_channel(network, reader, tensor) for tensor in (values, gradient))
                    owners, units = torch.arange(len(values)) * cases // len(values), values.shape[1]
                elif first_only[reader]:
                    owners, units = torch.arange(cases), reader.units
                else:
                    packing = sublayer_calls[reader].arguments[1]
                    owners, units = packing.tokens[: packing.count] * cases // packing.mask.numel(), reader.units
                values, gradient = values.detach()[: len(owners)], gradient[: len(owners)]
                if reader not in moments:
                    moments[reader] = Moments(values)
                moments[reader].add(values)
                effects[reader] = effects.get(reader, 0) + _effects(
                    values - moments[reader].origin, gradient, owners.to(values.device), cases, units
                )
            # A few rows near the decision boundary would otherwise decide everything.
            weights = torch.stack([effect.sum(1) for effect in effects.values()]).sum(0).clamp(min=1e-20) ** -0.5
            totals = {reader: totals.get(reader, 0) + weights @ effect for reader, effect in effects.items()}
    return {reader: Statistics(*own.finish()[:2], totals[reader], round(own.count)) for reader, own in moments.items()}


def _by_channel(network: Network, reader: str, values: Tensor) -> Tensor:
    """(rows x positions, channels). A flattened map is taken apart again."""
    if isinstance(getattr(network.body, reader), Convolution):
        values = values.movedim(1, -1)
    channels = sum(network.channels[name] for name, _ in network.coupling.readers[reader])
    return values.unflatten(-1, (channels, -1)).transpose(-1, -2).reshape(-1, channels)


def _effects(centred: Tensor, gradient: Tensor, owners: Tensor, cases: int, units: int) -> Tensor:
    """(cases, units), from the units' outputs and the gradient for them, both (tokens, inner), and each token's case.

    The first term is the change where a unit really fires. The second is that of the same variance landing
    on any token, as a refit's error does. It guards the few units with huge outputs on special tokens: the
    norm after them saturates, so that their own gradient is next to zero, yet the model fails without them.
    """

    def by_case(values: Tensor) -> Tensor:
        return values.new_zeros(cases, values.shape[1]).index_add_(0, owners, values).view(cases, units, -1).sum(2)

    return by_case(centred * gradient).square() + by_case(gradient.square() * centred.square().mean(0))
