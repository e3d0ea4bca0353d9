"""Ranking a channel group's channels, and refitting every layer that reads them when some go."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction

import torch
from torch import Tensor

from paring.ir.channels import ChannelGroup, gathered, positions, remade, ungrouped
from paring.ir.layers import Convolution, Layer
from paring.ir.network import Network
from paring.pruning.importance import Statistics
from paring.pruning.refit import Refit, ranking


class _ReadingLayer:
    """A layer as a matrix over the channels that it reads: each place in its window counts as more outputs."""

    def __init__(self, network: Network, name: str, statistics: Statistics) -> None:
        self._network, self._name = network, name
        self._layer: Layer = getattr(network.body, name)
        self._layout = tuple((group, Fraction(1)) for group, _ in network.coupling.readers[name])
        groups, channels = self._layer.form.groups, len(statistics.mean)
        weight = ungrouped(self._layer.weight.detach(), groups)
        self._matrix = weight.reshape(len(weight), channels, -1).transpose(1, 2).flatten(0, 1)
        if isinstance(self._layer, Convolution) and any(self._layer.form.padding):
            # At the edges it reads zeros, so a bias can't stand in for a channel's mean.
            second = statistics.covariance + torch.outer(statistics.mean, statistics.mean)
            statistics = replace(statistics, mean=torch.zeros_like(statistics.mean), covariance=second)
        owner = torch.arange(channels, device=weight.device) // (channels // groups)
        self._statistics = replace(statistics, covariance=statistics.covariance * (owner[:, None] == owner))

    def refit_of(self, group: ChannelGroup) -> Refit:
        """For the channel group alone, as if the layer read nothing else."""
        own, statistics = self._columns_of(group), self._statistics
        effect = statistics.effect[own].view(group.units, -1).sum(1)
        part = Statistics(statistics.mean[own], statistics.covariance[own][:, own], effect, statistics.tokens)
        return Refit(self._matrix[:, own], part)

    def make_up_for(self, kept: Mapping[str, Tensor]) -> None:
        """Have the kept channels do the work of all. The others are no longer read."""
        layer, staying = self._layer, self._columns(kept)
        gone = torch.ones_like(self._statistics.mean, dtype=torch.bool).index_fill_(0, staying, False)
        weight, shift = Refit(self._matrix, self._statistics).without(gone.nonzero()[:, 0], staying)
        matrix = torch.zeros_like(self._matrix).index_copy_(1, staying, weight)
        whole = matrix.unflatten(0, (len(layer.weight), -1)).transpose(1, 2)
        whole = whole.reshape(len(whole), -1, *layer.weight.shape[2:])
        bias = layer.bias + shift.view(len(whole), -1).sum(1)
        setattr(self._network.body, self._name, remade(layer, gathered(whole, layer.form.groups), bias))

    def _columns_of(self, group: ChannelGroup) -> Tensor:
        nothing = {name: torch.zeros(0, dtype=torch.long) for name, _ in self._layout if name != group.name}
        return self._columns(nothing)[: group.units * group.size]

    def _columns(self, kept: Mapping[str, Tensor]) -> Tensor:
        return positions(self._layout, self._network.channels, kept).to(self._matrix.device)


class Channels:
    """The channel groups of a network as it is now. `statistics` are of each reader's inputs, by its name."""

    def __init__(self, network: Network, statistics: Mapping[str, Statistics]) -> None:
        self._network = network
        self._readers = {name: _ReadingLayer(network, name, own) for name, own in statistics.items()}

    def ranking(self, group: ChannelGroup, step: int) -> tuple[Tensor, Tensor]:
        """As `refit.ranking`, over all its readers. Its parts take turns."""
        names = self._network.coupling.readers_of(group.name)
        order, saliencies = ranking([self._readers[name].refit_of(group) for name in names], step)
        turns = group.in_turns(order)
        return order[turns], saliencies[turns]

    def make_up_for(self, kept: Mapping[str, Tensor]) -> None:
        """Refit every reader of these groups to the channels that they keep."""
        for name in {name for group in kept for name in self._network.coupling.readers_of(group)}:
            self._readers[name].make_up_for(kept)
