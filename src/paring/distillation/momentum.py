"""Sparse momentum on whole units: drop the weakest, and regrow where the momentum is."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from paring.distillation.budget import Price, allocate, unit_step
from paring.distillation.importance import Refit, Statistics, record
from paring.distillation.width import Reading
from paring.graph.layers import Linear
from paring.graph.network import Network
from paring.graph.stack import Sublayer
from paring.train.cache import Lesson
from paring.train.devices import mixed_precision

# Regrowth looks at this many of a sublayer's latest dropped columns; earlier ones were weaker still.
_RESERVE_COLUMNS = 384


def momentum_shares(network: Network, momentum: Mapping[Tensor, Tensor]) -> dict[str, float]:
    """Each sublayer's share of the mean size of the momentum of its active weights."""
    sizes = {
        layer.name: float(momentum[layer.project.weight].abs().mean())
        for layer, _ in network.sublayers()
        if layer.project.weight in momentum
    }
    total = sum(sizes.values())
    return {name: size / total for name, size in sizes.items()} if total else {}


class Pruner:
    """Changes a network's tensors in place, and keeps the input weights of dropped units in reserve."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._reserve = {layer.name: _incoming(layer)[:0] for layer, _ in network.sublayers()}

    def on(self, network: Network) -> "Pruner":
        """A pruner with the same reserve, for a copy of the network."""
        pruner = Pruner(network)
        pruner._reserve = dict(self._reserve)
        return pruner

    def follow(self, readings: Mapping[Sublayer, Reading]) -> None:
        """Keep the reserve usable after the residual stream was narrowed."""
        for layer, reading in readings.items():
            reserve = self._reserve[layer.name]
            weight, bias = reading.adapt(reserve[..., :-1], reserve[..., -1])
            self._reserve[layer.name] = torch.cat([weight, bias[..., None]], -1)

    @torch.no_grad()
    def drop(self, statistics: Mapping[Sublayer, Statistics], prices: Mapping[Sublayer, Price], budget: float) -> None:
        """Remove the least needed units until the rest fit the budget, and refit those."""
        refits = {layer: Refit(layer, item) for layer, item in statistics.items()}
        rankings = {layer: refit.ranking(unit_step(layer)) for layer, refit in refits.items()}
        harms = {layer: harm.cpu().numpy() for layer, (_, harm) in rankings.items()}
        for layer, kept in allocate(harms, prices, budget).items():
            if kept < layer.units:
                going, staying = rankings[layer][0].split([layer.units - kept, kept])
                incoming = _incoming(layer)
                reserve = torch.cat([self._reserve[layer.name], incoming[going]])
                self._reserve[layer.name] = reserve[-max(1, _RESERVE_COLUMNS // layer.mixer.size) :]
                layer.project = Linear(*refits[layer].without(going, staying))
                layer.expand = _as_product(incoming[staying])

    def regrow(
        self,
        shares: Mapping[str, float],
        prices: Mapping[Sublayer, Price],
        budget: float,
        lessons: Iterable[Lesson],
        loss: Callable[[Network, Lesson], Tensor],
    ) -> None:
        """Spend at most `budget` on dropped units, divided by `shares`. They start with zero output."""
        counts = self._divide(shares, prices, budget)
        if not counts:
            return
        pulls = self._pulls(list(counts), lessons, loss)
        with torch.no_grad():
            for layer, count in counts.items():
                waking, resting = pulls[layer].argsort(descending=True).tensor_split([count])
                reserve = self._reserve[layer.name]
                layer.expand = _as_product(torch.cat([_incoming(layer), reserve[waking]]))
                weight = functional.pad(layer.project.weight, (0, count * layer.mixer.size))
                layer.project = Linear(weight, layer.project.bias)
                self._reserve[layer.name] = reserve[resting.sort().values]

    def _divide(
        self, shares: Mapping[str, float], prices: Mapping[Sublayer, Price], budget: float
    ) -> dict[Sublayer, int]:
        """Units for each sublayer: step by step, to the one that is furthest below its share."""
        counts = {layer: 0 for layer in prices if layer.units and shares.get(layer.name)}

        def cost(layer: Sublayer) -> float:
            return unit_step(layer) * prices[layer].per_unit

        while able := [
            layer
            for layer, count in counts.items()
            if cost(layer) <= budget and count + unit_step(layer) <= len(self._reserve[layer.name])
        ]:
            layer = min(able, key=lambda it: (counts[it] * prices[it].per_unit + cost(it) / 2) / shares[it.name])
            counts[layer] += unit_step(layer)
            budget -= cost(layer)
        return {layer: count for layer, count in counts.items() if count}

    def _pulls(
        self, layers: list[Sublayer], lessons: Iterable[Lesson], loss: Callable[[Network, Lesson], Tensor]
    ) -> dict[Sublayer, Tensor]:
        """For each unit in reserve, the size of the summed gradient that its output weights would get."""
        sums: dict[Sublayer, list[Tensor]] = {layer: [] for layer in layers}
        with record(self.network) as activity:
            for lesson in lessons:
                with torch.enable_grad(), mixed_precision(self.network.device):
                    value = loss(self.network, lesson)
                gradients = torch.autograd.grad(value, [activity[layer].output for layer in layers])
                for layer, gradient in zip(layers, gradients, strict=True):
                    item = activity[layer]
                    with torch.no_grad(), mixed_precision(self.network.device):
                        values = layer.mixer(
                            _as_product(self._reserve[layer.name])(item.inputs), item.packing, item.narrow
                        )
                        sums[layer].append(((values - values.mean(0)).T @ gradient).float())
        return {
            layer: torch.stack(parts).sum(0).view(len(self._reserve[layer.name]), -1).norm(dim=1)
            for layer, parts in sums.items()
        }


def _incoming(layer: Sublayer) -> Tensor:
    """(units, parts, size, width + 1): each unit's rows of the first product, with the bias last."""
    joined = torch.cat([layer.expand.weight, layer.expand.bias[:, None]], 1).detach()
    return joined.view(3 if layer.attends else 1, layer.units, layer.mixer.size, layer.width + 1).transpose(0, 1)


def _as_product(incoming: Tensor) -> Linear:
    joined = incoming.transpose(0, 1).flatten(0, 2)
    return Linear(joined[:, :-1], joined[:, -1].clone())
