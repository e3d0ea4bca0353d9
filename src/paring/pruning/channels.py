"""Ranking a channel group's channels, and refitting every layer that reads them when some go."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction

import torch
from torch import Tensor

from paring.ir.channels import ChannelGroup, gathered, keep_channels, places, remade, ungrouped
from paring.ir.layers import Convolution, Layer
from paring.ir.network import Network
from paring.pruning.importance import Moments
from paring.pruning.refit import Refit, ranking


class Reader:
    """A layer as a matrix over the channels that it reads: each place in its window counts as more outputs."""

    def __init__(self, network: Network, name: str, moments: Moments) -> None:
        self._network, self._name = network, name
        self._layer: Layer = getattr(network.body, name)
        self._layout = tuple((group, Fraction(1)) for group, _ in network.coupling.readers[name])
        groups, channels = self._layer.form.groups, len(moments.mean)
        weight = ungrouped(self._layer.weight.detach(), groups)
        self._matrix = weight.reshape(len(weight), channels, -1).transpose(1, 2).flatten(0, 1)
        if isinstance(self._layer, Convolution) and any(self._layer.form.padding):
            # At the edges it reads zeros, so a bias can't stand in for a channel's mean.
            second = moments.covariance + torch.outer(moments.mean, moments.mean)
            moments = replace(moments, mean=torch.zeros_like(moments.mean), covariance=second)
        owner = torch.arange(channels, device=weight.device) // (channels // groups)
        self._moments = replace(moments, covariance=moments.covariance * (owner[:, None] == owner))

    def refit_of(self, group: ChannelGroup) -> Refit:
        """For the channel group alone, as if the layer read nothing else."""
        own, moments = self._columns_of(group), self._moments
        effect = moments.effect[own].view(group.units, -1).sum(1)
        part = Moments(moments.mean[own], moments.covariance[own][:, own], effect, moments.tokens)
        return Refit(self._matrix[:, own], part)

    def make_up_for(self, kept: Mapping[str, Tensor]) -> None:
        """Have the kept channels do the work of all. The others are no longer read."""
        layer, staying = self._layer, self._columns(kept)
        gone = torch.ones_like(self._moments.mean, dtype=torch.bool).index_fill_(0, staying, False)
        weight, shift = Refit(self._matrix, self._moments).without(gone.nonzero()[:, 0], staying)
        matrix = torch.zeros_like(self._matrix).index_copy_(1, staying, weight)
        whole = matrix.unflatten(0, (len(layer.weight), -1)).transpose(1, 2)
        whole = whole.reshape(len(whole), -1, *layer.weight.shape[2:])
        bias = layer.bias + shift.view(len(whole), -1).sum(1)
        setattr(self._network.body, self._name, remade(layer, gathered(whole, layer.form.groups), bias))

    def momentum_of(self, group: ChannelGroup, momentum: Tensor) -> Tensor:
        """For each unit, the mean size of the momentum of the weights that read it, on the weights' own scale."""
        sizes = ungrouped(momentum.abs(), self._layer.form.groups).reshape(len(momentum), self._matrix.shape[1], -1)
        own = sizes.mean((0, 2))[self._columns_of(group)]
        return own.view(group.units, -1).mean(1) * self._layer.weight.detach().square().mean().sqrt()

    def _columns_of(self, group: ChannelGroup) -> Tensor:
        nothing = {name: torch.zeros(0, dtype=torch.long) for name, _ in self._layout if name != group.name}
        return self._columns(nothing)[: group.units * group.size]

    def _columns(self, kept: Mapping[str, Tensor]) -> Tensor:
        return places(self._layout, self._network.channels, kept).to(self._matrix.device)


class Channels:
    """The channel groups of a network as it is now. `moments` are of each reader's inputs, by its name."""

    def __init__(self, network: Network, moments: Mapping[str, Moments]) -> None:
        self._network = network
        self._readers = {name: Reader(network, name, it) for name, it in moments.items()}

    def ranking(self, group: ChannelGroup, step: int) -> tuple[Tensor, Tensor]:
        """As `refit.ranking`, over all its readers. Its parts take turns."""
        names = self._network.coupling.readers_of(group.name)
        order, saliencies = ranking([self._readers[name].refit_of(group) for name in names], step)
        turns = _in_turns(order, group)
        return order[turns], saliencies[turns]

    def by_momentum(self, group: ChannelGroup, units: Tensor, momenta: Mapping[str, Tensor]) -> tuple[Tensor, float]:
        """These units from the most momentum to the least, their parts taking turns; and the channel group's mean."""
        names = [name for name in self._network.coupling.readers_of(group.name) if name in momenta]
        if not names:
            return units, 0.0
        sizes = torch.stack([self._readers[name].momentum_of(group, momenta[name]) for name in names]).mean(0)
        order = units[sizes[units].argsort(descending=True)]
        return order[_in_turns(order, group)], float(sizes.mean())

    def keep(self, staying: Mapping[ChannelGroup, Tensor]) -> None:
        coupling = self._network.coupling
        kept = {
            group.name: (units.sort().values[:, None].cpu() * group.size + torch.arange(group.size)).flatten()
            for group, units in staying.items()
            if len(units) < group.units
        }
        for name in {name for group in kept for name in coupling.readers_of(group)}:
            self._readers[name].make_up_for(kept)
        if kept:
            keep_channels(self._network.body, coupling, kept)


def _in_turns(order: Tensor, group: ChannelGroup) -> Tensor:
    """The places in `order`, so that each run of them takes one unit from each part."""
    by_part = (order // (group.units // group.parts)).argsort(stable=True)
    return by_part.view(group.parts, -1).T.flatten()
