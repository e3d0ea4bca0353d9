"""Sparse momentum on whole units (Dettmers and Zettlemoyer): drop the weakest, and regrow where the momentum is."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from paring.ir.channels import ChannelGroup, ungrouped
from paring.ir.layers import Layer, Linear
from paring.ir.network import Network
from paring.ir.sublayer import Sublayer
from paring.passes.prices import Part, Price, Pricing, cost_of, unit_step
from paring.pruning.allocation import units_to_keep, units_to_regrow
from paring.pruning.channels import Channels
from paring.pruning.importance import Reader, Statistics
from paring.pruning.refit import Refit, ranking
from paring.pruning.reserve import Reserve, taken
from paring.train.cache import TeacherBatch
from paring.train.devices import mixed_precision

Loss = Callable[[Network, TeacherBatch], Tensor]


def momentum_shares(network: Network, momentum: Mapping[Tensor, Tensor]) -> dict[str, float]:
    """By name, each part's share of the mean size of the momentum. `momentum` has that of each trained weight."""
    parts = [part for part in _parts(network) if all(layer.weight in momentum for layer in _readers(network, part))]
    sizes = {part.name: float(_unit_sizes(network, part, momentum).mean()) for part in parts}
    return {name: size / (sum(sizes.values()) or 1) for name, size in sizes.items()}


@torch.no_grad()
def drop(
    network: Network,
    reserve: Reserve,
    statistics: Mapping[Reader, Statistics],
    prices: Mapping[Part, Price],
    budget: float,
) -> Reserve:
    """Remove the least needed units until the rest fit the budget, and refit those, in place."""
    refits = {part: Refit(part.project.weight, own) for part, own in statistics.items() if isinstance(part, Sublayer)}
    channels = Channels(network, {name: own for name, own in statistics.items() if isinstance(name, str)})
    rankings: dict[Part, tuple[Tensor, Tensor]] = {part: ranking([refits[part]], unit_step(part)) for part in refits}
    rankings |= {part: channels.ranking(part, unit_step(part)) for part in prices if isinstance(part, ChannelGroup)}
    saliencies = {part: saliency.cpu().numpy() for part, (_, saliency) in rankings.items()}
    kept_channels = {}
    for part, count in units_to_keep(saliencies, prices, budget).items():
        going, staying = rankings[part][0].split([part.units - count, count])
        if len(going) and isinstance(part, ChannelGroup):
            kept_channels[part.name] = part.channels_of(staying)
        elif len(going) and isinstance(part, Sublayer):
            units, (weight, shift) = part.get_units(), refits[part].without(going, staying)
            reserve = reserve.with_units(part, taken(units, going))
            part.set_units(taken(units, staying), Linear(weight, part.project.bias + shift))
    channels.make_up_for(kept_channels)
    return reserve.set_channels(network, {name: reserve.active[name][kept] for name, kept in kept_channels.items()})


def regrow(
    network: Network,
    reserve: Reserve,
    shares: Mapping[str, float],
    pricing: Pricing,
    budget: float,
    batches: Iterable[TeacherBatch],
    loss: Loss,
) -> Reserve:
    """Bring dropped units back until the network costs `budget`, divided by the `shares`. No output changes."""
    prices = pricing(network)
    own_shares = {part: shares.get(part.name, 0.0) for part in _parts(network) if part in prices}
    room = {part: reserve.room(part) for part in own_shares}
    spare, orders = budget - cost_of(network, pricing), None
    while counts := units_to_regrow(own_shares, room, prices, spare):
        orders = orders or _by_gradient(
            network, reserve, [part.name for part in own_shares if room[part]], batches, loss
        )
        trial = network.copy(sharing=network)
        after = _with_units(trial, reserve, {part.name: orders[part.name][:count] for part, count in counts.items()})
        if (excess := cost_of(trial, pricing) - budget) <= 0:
            network.body = trial.body
            return after
        # A channel's price rises with the channels that it reads, and that read it.
        spare = sum(count * prices[part].per_unit for part, count in counts.items()) - excess
    return reserve


def _by_gradient(
    network: Network, reserve: Reserve, names: list[str], batches: Iterable[TeacherBatch], loss: Loss
) -> dict[str, Tensor]:
    """These parts' dropped units, from the most to the least momentum that their output weights would gather."""
    grown = network.copy(sharing=network)
    dropped = {part.name: _dropped(reserve, part) for part in _parts(network) if part.name in names}
    _with_units(grown, reserve, dropped)
    parts = [part for part in _parts(grown) if part.name in names]
    weights = list({layer.weight: None for part in parts for layer in _readers(grown, part)})
    sums: dict[Tensor, Tensor] = {weight: torch.zeros_like(weight) for weight in weights}
    for batch in batches:
        with torch.enable_grad(), mixed_precision(network.device):
            value = loss(grown, batch)
        torch._foreach_add_(list(sums.values()), torch.autograd.grad(value, weights, materialize_grads=True))
    orders = {}
    for part in parts:
        sizes, units = _unit_sizes(grown, part, sums).cpu(), dropped[part.name]
        if isinstance(part, Sublayer):
            orders[part.name] = sizes[-len(units) :].argsort(descending=True)
        else:
            order = units[sizes[units].argsort(descending=True)]
            orders[part.name] = order[part.in_turns(order)]
    return orders


def _dropped(reserve: Reserve, part: Part) -> Tensor:
    """Their numbers: in a sublayer's reserve, or in the uncut channel group."""
    if isinstance(part, Sublayer):
        return torch.arange(reserve.room(part))
    units = torch.arange(reserve.widths[part.name] // part.size)
    return units[~torch.isin(units * part.size, reserve.active[part.name])]


@torch.no_grad()
def _with_units(network: Network, reserve: Reserve, chosen: Mapping[str, Tensor]) -> Reserve:
    active = {}
    for part in (part for part in _parts(network) if part.name in chosen):
        if isinstance(part, Sublayer):
            reserve = reserve.regrow_units(part, chosen[part.name])
        else:
            active[part.name] = (
                torch.cat([reserve.active[part.name], part.channels_of(chosen[part.name])]).sort().values
            )
    return reserve.set_channels(network, active)


def _parts(network: Network) -> list[Part]:
    return [*(sublayer for sublayer, _ in network.sublayers() if sublayer.units), *network.channel_groups()]


def _readers(network: Network, part: Part) -> list[Layer]:
    if isinstance(part, Sublayer):
        return [part.project]
    return [getattr(network.body, name) for name in network.coupling.readers_of(part.name)]


@torch.no_grad()
def _unit_sizes(network: Network, part: Part, values: Mapping[Tensor, Tensor]) -> Tensor:
    """(units,): the mean size of the `values` of the weights that read each, on the scale of those weights."""
    if isinstance(part, Sublayer):
        layouts = [[(part.name, part.units)]]
    else:
        readers = (network.coupling.readers[name] for name in network.coupling.readers_of(part.name))
        layouts = [[(name, network.channels[name]) for name, _ in layout] for layout in readers]
    sizes = []
    for layer, layout in zip(_readers(network, part), layouts, strict=True):
        names, widths = zip(*layout, strict=True)
        columns = ungrouped(values[layer.weight].abs(), layer.form.groups).mean(0).reshape(sum(widths), -1)
        own = columns.split(widths)[names.index(part.name)]
        sizes.append(own.reshape(part.units, -1).mean(1) * layer.weight.square().mean().sqrt() * layer.form.groups)
    return torch.stack(sizes).mean(0)
