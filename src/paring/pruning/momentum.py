"""Sparse momentum on whole units: drop the weakest, and regrow where the momentum is."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from paring.ir.channels import ChannelGroup
from paring.ir.layers import Linear
from paring.ir.network import Network
from paring.ir.stack import Sublayer
from paring.passes.prices import Part, Price, unit_step
from paring.pruning.allocation import allocate
from paring.pruning.channels import Channels
from paring.pruning.importance import Moments, record
from paring.pruning.refit import Refit, ranking
from paring.pruning.width import InputMap
from paring.train.cache import TeacherBatch
from paring.train.devices import mixed_precision

# Regrowth looks at this many of a sublayer's latest dropped columns; earlier ones were weaker still.
_RESERVE_COLUMNS = 384
_Part = TypeVar("_Part", Sublayer, ChannelGroup)


@dataclass(frozen=True)
class Momenta:
    """What the latest training left, by name."""

    shares: dict[str, float] = field(default_factory=dict)  # each sublayer's, of the mean size of the momentum
    readers: dict[str, Tensor] = field(default_factory=dict)  # the momentum of each layer outside the sublayers

    @classmethod
    def of(cls, network: Network, momentum: Mapping[Tensor, Tensor]) -> "Momenta":
        sizes = {
            sublayer.name: float(momentum[sublayer.project.weight].abs().mean())
            for sublayer, _ in network.sublayers()
            if sublayer.project.weight in momentum
        }
        total = sum(sizes.values())
        weights = {name: getattr(network.body, name).weight for name in network.coupling.readers}
        readers = {name: momentum[weight] for name, weight in weights.items() if weight in momentum}
        return cls({name: size / total for name, size in sizes.items()} if total else {}, readers)


class Pruner:
    """Changes a network's tensors in place, and keeps the input weights of dropped units in reserve."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._reserve = {sublayer.name: _incoming(sublayer)[:0] for sublayer, _ in network.sublayers()}

    def on(self, network: Network) -> "Pruner":
        """A pruner with the same reserve, for a copy of the network."""
        pruner = Pruner(network)
        pruner._reserve = dict(self._reserve)
        return pruner

    def follow(self, input_maps: Mapping[Sublayer, InputMap]) -> None:
        """Keep the reserve usable after the residual stream was narrowed."""
        for sublayer, input_map in input_maps.items():
            reserve = self._reserve[sublayer.name]
            weight, bias = input_map.adapt(reserve[..., :-1], reserve[..., -1])
            self._reserve[sublayer.name] = torch.cat([weight, bias[..., None]], -1)

    @torch.no_grad()
    def drop(
        self,
        moments: Mapping[Sublayer | str, Moments],
        prices: Mapping[Part, Price],
        budget: float,
        regrown: float = 0.0,
        momenta: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Remove the least needed units until the rest fit the budget, and refit those.

        Channels keep no reserve, as what they read is cut too. So the channel groups regrow at once, by `regrown` of
        their cost, among the channels that they were about to lose.
        """
        refits = {key: Refit(key.project.weight, it) for key, it in moments.items() if isinstance(key, Sublayer)}
        channels = Channels(self.network, {key: it for key, it in moments.items() if isinstance(key, str)})
        rankings: dict[Part, tuple[Tensor, Tensor]] = {it: ranking([refits[it]], unit_step(it)) for it in refits}
        rankings |= {it: channels.ranking(it, unit_step(it)) for it in prices if isinstance(it, ChannelGroup)}
        saliencies = {part: saliency.cpu().numpy() for part, (_, saliency) in rankings.items()}
        going, staying = {}, {}
        for part, kept in allocate(saliencies, prices, budget).items():
            gone, left = rankings[part][0].split([part.units - kept, kept])
            if isinstance(part, ChannelGroup):
                going[part], staying[part] = channels.by_momentum(part, gone, momenta or {}), left
            elif len(gone):
                incoming, (weight, shift) = _incoming(part), refits[part].without(gone, left)
                reserve = torch.cat([self._reserve[part.name], incoming[gone]])
                self._reserve[part.name] = reserve[-max(1, _RESERVE_COLUMNS // part.mixer.size) :]
                part.project = Linear(weight, part.project.bias + shift)
                part.expand = _as_linear(incoming[left])
        # A channel is paid for where it is written and where it is read, so their prices add up to twice the cost.
        spare = regrown * sum(prices[group].per_unit * len(left) for group, left in staying.items()) / 2
        room = {it: len(units) * (len(staying[it]) >= unit_step(it)) for it, (units, _) in going.items()}
        for group, count in _divide({it: size for it, (_, size) in going.items()}, room, prices, spare).items():
            staying[group] = torch.cat([staying[group], going[group][0][:count]])
        channels.keep(staying)

    def regrow(
        self,
        shares: Mapping[str, float],
        prices: Mapping[Part, Price],
        budget: float,
        batches: Iterable[TeacherBatch],
        loss: Callable[[Network, TeacherBatch], Tensor],
    ) -> None:
        """Spend at most `budget` on dropped units, divided by `shares`. They start with zero output."""
        layers = {
            sublayer: shares.get(sublayer.name, 0.0) for sublayer, _ in self.network.sublayers() if sublayer.units
        }
        counts = _divide(layers, {sublayer: len(self._reserve[sublayer.name]) for sublayer in layers}, prices, budget)
        if not counts:
            return
        pulls = self._pulls(list(counts), batches, loss)
        with torch.no_grad():
            for sublayer, count in counts.items():
                waking, resting = pulls[sublayer].argsort(descending=True).tensor_split([count])
                reserve = self._reserve[sublayer.name]
                sublayer.expand = _as_linear(torch.cat([_incoming(sublayer), reserve[waking]]))
                weight = functional.pad(sublayer.project.weight, (0, count * sublayer.mixer.size))
                sublayer.project = Linear(weight, sublayer.project.bias)
                self._reserve[sublayer.name] = reserve[resting.sort().values]

    def _pulls(
        self, layers: list[Sublayer], batches: Iterable[TeacherBatch], loss: Callable[[Network, TeacherBatch], Tensor]
    ) -> dict[Sublayer, Tensor]:
        """For each unit in reserve, the size of the summed gradient that its output weights would get."""
        sums: dict[Sublayer, list[Tensor]] = {sublayer: [] for sublayer in layers}
        with record(self.network) as activity:
            for batch in batches:
                with torch.enable_grad(), mixed_precision(self.network.device):
                    value = loss(self.network, batch)
                gradients = torch.autograd.grad(value, [activity[sublayer].output for sublayer in layers])
                for sublayer, gradient in zip(layers, gradients, strict=True):
                    item = activity[sublayer]
                    with torch.no_grad(), mixed_precision(self.network.device):
                        values = sublayer.mixer(
                            _as_linear(self._reserve[sublayer.name])(item.inputs), item.packing, item.narrow
                        )
                        sums[sublayer].append(((values - values.mean(0)).T @ gradient).float())
        return {
            sublayer: torch.stack(parts).sum(0).view(len(self._reserve[sublayer.name]), -1).norm(dim=1)
            for sublayer, parts in sums.items()
        }


def _divide(
    shares: Mapping[_Part, float], room: Mapping[_Part, int], prices: Mapping[Part, Price], budget: float
) -> dict[_Part, int]:
    """Units for each part: step by step, to the one that is furthest below its share."""
    counts = {part: 0 for part, share in shares.items() if share}

    def cost(part: Part) -> float:
        return unit_step(part) * prices[part].per_unit

    while able := [it for it, count in counts.items() if cost(it) <= budget and count + unit_step(it) <= room[it]]:
        part = min(able, key=lambda it: (counts[it] * prices[it].per_unit + cost(it) / 2) / shares[it])
        counts[part] += unit_step(part)
        budget -= cost(part)
    return {part: count for part, count in counts.items() if count}


def _incoming(sublayer: Sublayer) -> Tensor:
    """(units, parts, size, width + 1): each unit's rows of the first layer, with the bias last."""
    joined = torch.cat([sublayer.expand.weight, sublayer.expand.bias[:, None]], 1).detach()
    return joined.view(3 if sublayer.attends else 1, sublayer.units, sublayer.mixer.size, sublayer.width + 1).transpose(
        0, 1
    )


def _as_linear(incoming: Tensor) -> Linear:
    joined = incoming.transpose(0, 1).flatten(0, 2)
    return Linear(joined[:, :-1], joined[:, -1].clone())
