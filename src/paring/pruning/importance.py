"""What heads, neurons and channels give on sample data, and their effect on the model's output."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from paring.ir.capture.program import Batch
from paring.ir.layers import Convolution
from paring.ir.network import Network
from paring.ir.stack import Packing, Sublayer
from paring.train import least_squares as regression
from paring.train.devices import mixed_precision


@dataclass(frozen=True)
class Activity:
    """What a sublayer's units did on a batch, a line for each token."""

    inputs: Tensor  # (tokens, width), what its first layer read
    values: Tensor  # (tokens, inner), what its units gave
    output: Tensor  # (tokens, width), what its last layer made of them
    rows: Tensor  # (tokens,) the row that each belongs to; tokens past its end are filler
    packing: Packing
    narrow: bool


@contextmanager
def record(network: Network) -> Iterator[dict[Sublayer, Activity]]:
    """While this is open, the dict holds the latest activity of each sublayer that has units."""
    activity: dict[Sublayer, Activity] = {}
    seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    first_only = dict(network.sublayers())

    def record_layer(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        seen[layer] = inputs[0], output

    def mark(sublayer: Sublayer, inputs: tuple[Tensor, Packing, bool], _: Tensor) -> None:
        _, packing, narrow = inputs
        count, length = packing.mask.shape
        rows = (
            torch.arange(count).to(packing.tokens)
            if first_only[sublayer]
            else packing.tokens[: packing.count] // length
        )
        activity[sublayer] = Activity(seen[sublayer.expand][0], *seen[sublayer.project], rows, packing, narrow)

    with ExitStack() as markers:
        for sublayer in first_only:
            if sublayer.units:
                markers.enter_context(sublayer.expand.register_forward_hook(record_layer))
                markers.enter_context(sublayer.project.register_forward_hook(record_layer))
                markers.enter_context(sublayer.register_forward_hook(mark))
        yield activity


@dataclass(frozen=True)
class Moments:
    """Of what a layer reads, from so many tokens; and each unit's effect on the model's output."""

    mean: Tensor
    covariance: Tensor
    effect: Tensor
    tokens: int


class Statistics:
    """Moments while they are being gathered."""

    def __init__(self, first: Tensor, units: int) -> None:
        self._sums = regression.Moments(first, 0)
        self.effect = self._sums.origin.new_zeros(units)

    def add(self, values: Tensor) -> Tensor:
        """Count these (tokens, inner) values, and return them roughly centred."""
        with mixed_precision(values.device):
            self._sums.add(values, values[:, :0].float())
        return values - self._sums.origin

    def moments(self) -> Moments:
        return Moments(*self._sums.finish()[:2], self.effect, round(self._sums.count))


def random_direction(outputs: Tensor, generator: torch.Generator) -> Tensor:
    """Random signs. One backward pass along them estimates the squared effects on all outputs at once."""
    direction = torch.randn(outputs.shape, generator=generator).sign().to(outputs)
    if outputs.shape[1:] == (2,):
        direction[:, 1] = -direction[:, 0]  # of two logits, only the difference matters
    return direction


def observe(network: Network, batches: Iterable[Batch], generator: torch.Generator) -> dict[Sublayer | str, Moments]:
    """The moments of each sublayer's units, and by its name those of each reader of a channel group.

    A unit's effect is the squared change in the output if it were held at its mean, to first order.
    """
    statistics: dict[Sublayer | str, Statistics] = {}
    with record(network) as activity, _reading(network) as inputs:
        for batch in batches:
            with torch.enable_grad(), mixed_precision(network.device):
                outputs = network(**batch)
            direction = (
                _likely_direction(outputs, generator) if network.caches else random_direction(outputs, generator)
            )
            tensors = {sublayer: item.values for sublayer, item in activity.items()} | inputs
            gradients = torch.autograd.grad(outputs, list(tensors.values()), direction, materialize_grads=True)
            # Each of a language model's tokens is a case of its own.
            cases = outputs.shape[: 1 + bool(network.caches)].numel()
            effects = {}
            for (key, values), gradient in zip(tensors.items(), gradients, strict=True):
                if isinstance(key, Sublayer):
                    rows, units = activity[key].rows, key.units
                else:
                    values, gradient = (_by_channel(network, key, it) for it in (values, gradient))
                    rows = torch.arange(len(values), device=values.device) * cases // len(values)
                    units = values.shape[1]
                values = values.detach()[: len(rows)]
                if key not in statistics:
                    statistics[key] = Statistics(values, units)
                effects[key] = _effects(statistics[key].add(values), gradient[: len(rows)], rows, cases, units)
            # A few rows near the decision boundary would otherwise decide everything.
            weights = torch.cat(list(effects.values()), 1).sum(1).clamp(min=1e-20) ** -0.5
            for key, effect in effects.items():
                statistics[key].effect += weights @ effect
    return {key: it.moments() for key, it in statistics.items()}


@contextmanager
def _reading(network: Network) -> Iterator[dict[Sublayer | str, Tensor]]:
    """The latest input of each layer that reads a channel group, as a tensor of its own, to get its own gradient."""
    inputs: dict[Sublayer | str, Tensor] = {}

    def mark(name: str, _: nn.Module, given: tuple[Tensor]) -> Tensor:
        inputs[name] = given[0].view_as(given[0])
        return inputs[name]

    with ExitStack() as markers:
        for name, layout in network.coupling.readers.items():
            if network.coupling.free.keys() & dict(layout):
                markers.enter_context(getattr(network.body, name).register_forward_pre_hook(partial(mark, name)))
        yield inputs


def _by_channel(network: Network, reader: str, values: Tensor) -> Tensor:
    """(rows x places, channels). A flattened map is taken apart again."""
    if isinstance(getattr(network.body, reader), Convolution):
        values = values.movedim(1, -1)
    channels = sum(network.channels[name] for name, _ in network.coupling.readers[reader])
    return values.unflatten(-1, (channels, -1)).transpose(-1, -2).reshape(-1, channels)


def _likely_direction(logits: Tensor, generator: torch.Generator) -> Tensor:
    """The gradient for a token drawn from the model's own guess. Most of a vocabulary's logits hardly matter."""
    probabilities = logits.detach().float().softmax(-1)
    draws = torch.rand((*probabilities.shape[:-1], 1), generator=generator).to(probabilities)
    drawn = torch.searchsorted(probabilities.cumsum(-1), draws).clamp(max=probabilities.shape[-1] - 1)
    return probabilities.scatter_add_(-1, drawn, -torch.ones_like(draws)).to(logits.dtype)


def _effects(centred: Tensor, gradient: Tensor, rows: Tensor, cases: int, units: int) -> Tensor:
    """(cases, units), from the units' outputs and the gradient for them, both (tokens, inner).

    The first term is the change where a unit really fires. The second is that of the same variance landing
    on any token, as a refit's error does. It guards the few units with huge outputs on special tokens: the
    norm after them saturates, so that their own gradient is next to zero, yet the model fails without them.
    """

    def by_row(values: Tensor) -> Tensor:
        return values.new_zeros(cases, values.shape[1]).index_add_(0, rows, values).view(cases, units, -1).sum(2)

    return by_row(centred * gradient).square() + by_row(gradient.square() * centred.square().mean(0))
