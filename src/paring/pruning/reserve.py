"""The units that were dropped, kept so that they can regrow."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from paring.ir.channels import gathered, keep_channels, positions, remade, ungrouped
from paring.ir.layers import Layer, Linear
from paring.ir.network import Network
from paring.ir.sublayer import Sublayer, Units
from paring.passes.prices import Part

# Regrowth looks at this many of a sublayer's latest dropped columns; earlier ones were weaker still.
_RESERVE_COLUMNS = 384


def taken(units: Units, chosen: Tensor | slice) -> Units:
    return {name: tensor[chosen] for name, tensor in units.items()}


def _joined(first: Units, second: Units) -> Units:
    return {name: torch.cat([first[name], second[name]]) for name in first}


@dataclass(frozen=True)
class Reserve:
    """It belongs to one state of a network, and each change gives a new one.

    A channel's weights lie in several layers, and read channels that are cut too. So those layers are kept at their
    first size, with zeros wherever a channel that is there reads one that isn't.
    """

    units: Mapping[str, Units]  # by the name of their sublayer
    uncut: Mapping[str, Layer | Tensor]  # the layers and constants of the channel groups, by name
    widths: Mapping[str, int]  # of the groups in them
    active: Mapping[str, Tensor]  # the channels that the network has of each

    @classmethod
    def of(cls, network: Network) -> "Reserve":
        coupling = network.coupling
        layouts = [*coupling.writers.items(), *coupling.readers.items()]
        names = [name for name, layout in layouts if coupling.free.keys() & dict(layout)]
        return cls(
            {sublayer.name: taken(sublayer.get_units(), slice(0)) for sublayer, _ in network.sublayers()},
            {name: getattr(network.body, name) for name in (*names, *coupling.constants)},
            network.channels,
            {name: torch.arange(network.channels[name]) for name in coupling.free},
        )

    def room(self, part: Part) -> int:
        """How many of its units could regrow."""
        if isinstance(part, Sublayer):
            return len(self.units[part.name]["expand"])
        return self.widths[part.name] // part.size - part.units

    def with_units(self, sublayer: Sublayer, dropped: Units) -> "Reserve":
        latest = slice(-max(1, _RESERVE_COLUMNS // sublayer.mixer.size), None)
        return replace(
            self, units={**self.units, sublayer.name: taken(_joined(self.units[sublayer.name], dropped), latest)}
        )

    def regrow_units(self, sublayer: Sublayer, chosen: Tensor) -> "Reserve":
        """Give the sublayer these units of its reserve, with output weights of zero."""
        own, weight = self.units[sublayer.name], sublayer.project.weight
        project = Linear(functional.pad(weight, (0, len(chosen) * sublayer.mixer.size)), sublayer.project.bias)
        sublayer.set_units(_joined(sublayer.get_units(), taken(own, chosen)), project)
        left = torch.ones(len(own["expand"]), dtype=torch.bool).index_fill_(0, chosen.cpu(), False)
        return replace(self, units={**self.units, sublayer.name: taken(own, left)})

    @torch.no_grad()
    def set_channels(self, network: Network, active: Mapping[str, Tensor]) -> "Reserve":
        """Leave the network with these channels of the uncut groups. Those that come back aren't read yet."""
        if not active:
            return self
        uncut = {name: self._updated(network, name) for name in self.uncut}
        reserve = replace(self, uncut=uncut, active={**self.active, **active})
        for name, part in uncut.items():
            setattr(network.body, name, part)
        network.body.meta["channels"] = self.widths
        keep_channels(network.body, network.coupling, reserve.active)
        return reserve

    def _updated(self, network: Network, name: str) -> Layer | Tensor:
        """At its first size, with the weights that the network has now."""
        uncut, present = self.uncut[name], getattr(network.body, name)
        if isinstance(uncut, Tensor):
            return uncut
        rows, read = (
            positions(network.coupling.writers[name], self.widths, self.active),
            network.coupling.readers.get(name),
        )
        groups = uncut.form.groups if read else 1
        weight, bias, own = (
            ungrouped(uncut.weight, groups).clone(),
            uncut.bias.clone(),
            ungrouped(present.weight, groups),
        )
        if read:
            columns = positions(read, self.widths, self.active).to(own.device)
            own = torch.zeros_like(weight[: len(own)]).index_copy_(1, columns, own)
        weight[rows], bias[rows] = own, present.bias
        return remade(uncut, gathered(weight, groups), bias)
