"""Channels that can only go together, and taking them out of a network's layers, constants and literal sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction

import torch
from torch import Tensor, fx

from paring.ir.layers import Convolution, Layer, Linear

# What lies along an axis: each channel group by name, with the positions that one of its channels takes there.
Layout = tuple[tuple[str, Fraction], ...]


@dataclass(frozen=True)
class ChannelGroup:
    """Channels that are written, summed and read together. Each of its equal `parts` must keep as many units."""

    name: str
    units: int
    size: int = 1  # the channels in a unit
    parts: int = 1

    def channels_of(self, units: Tensor) -> Tensor:
        """In rising order."""
        return (units.sort().values[:, None].cpu() * self.size + torch.arange(self.size)).flatten()

    def in_turns(self, order: Tensor) -> Tensor:
        """The positions in this order of units, so that each run of them takes one unit from each part."""
        by_part = (order // (self.units // self.parts)).argsort(stable=True)
        return by_part.view(self.parts, -1).T.flatten()

    def first_channels(self, count: int) -> Tensor:
        """This many, taken evenly from the start of each part."""
        return torch.arange(self.units * self.size).view(self.parts, -1)[:, : count // self.parts].flatten()


@dataclass(frozen=True)
class Coupling:
    """Every place in a graph that holds a channel group's channels, or their number. Keys are names in the graph."""

    free: dict[str, tuple[int, int]] = field(default_factory=dict)  # the size and parts of those that can be cut
    writers: dict[str, Layout] = field(default_factory=dict)  # layers, by their outputs
    readers: dict[str, Layout] = field(default_factory=dict)  # and by their inputs; depthwise ones only write
    constants: dict[str, tuple[int, Layout]] = field(default_factory=dict)  # with the axis
    shapes: dict[str, tuple[int, Layout]] = field(default_factory=dict)  # nodes that spell a size out, and which
    splits: dict[str, tuple[int, list[Layout]]] = field(default_factory=dict)  # with the axis

    @property
    def free_readers(self) -> list[str]:
        """The layers that read channels which can be cut."""
        return [reader for reader, layout in self.readers.items() if self.free.keys() & dict(layout)]

    def readers_of(self, name: str) -> list[str]:
        return [reader for reader, layout in self.readers.items() if name in dict(layout)]


def length(layout: Layout, widths: Mapping[str, int]) -> int:
    return int(sum(widths[name] * scale for name, scale in layout))


def positions(layout: Layout, widths: Mapping[str, int], kept: Mapping[str, Tensor]) -> Tensor:
    """Where the `kept` channels lie along the axis. Channel groups that aren't named keep all of theirs."""
    found, start = [], 0
    for name, scale in layout:
        channels = kept[name].cpu() if name in kept else torch.arange(widths[name])
        firsts = channels[:: scale.denominator] // scale.denominator * scale.numerator
        found.append(start + (firsts[:, None] + torch.arange(scale.numerator)).flatten())
        start += int(widths[name] * scale)
    return torch.cat(found)


def ungrouped(weight: Tensor, groups: int) -> Tensor:
    """A grouped convolution's weight as that of a plain one: (outputs, all inputs, ...), with zeros between groups."""
    if groups == 1:
        return weight
    blocks = weight.flatten(1).chunk(groups)
    return torch.block_diag(*blocks).view(len(weight), -1, *weight.shape[2:])


def gathered(weight: Tensor, groups: int) -> Tensor:
    """The inverse of `ungrouped`."""
    return torch.cat([rows.chunk(groups, 1)[group] for group, rows in enumerate(weight.chunk(groups))])


def remade(layer: Layer, weight: Tensor, bias: Tensor, groups: int | None = None) -> Layer:
    """A layer of the same kind with other weights."""
    made: Layer = Linear(weight, bias)
    if isinstance(layer, Convolution):
        made = Convolution(weight, bias, replace(layer.form, groups=groups or layer.form.groups))
    return made.requires_grad_(layer.weight.requires_grad)


@torch.no_grad()
def keep_channels(body: fx.GraphModule, coupling: Coupling, kept: Mapping[str, Tensor]) -> None:
    """Leave these channel groups with these channels, in rising order. Parts are replaced, and never changed."""
    before: dict[str, int] = body.meta["channels"]
    after = body.meta["channels"] = before | {name: len(channels) for name, channels in kept.items()}

    def touched(*layouts: Layout) -> bool:
        return any(name in kept for layout in layouts for name, _ in layout)

    for name in coupling.writers | coupling.readers:
        written, read = coupling.writers.get(name, ()), coupling.readers.get(name, ())
        if not touched(written, read):
            continue
        layer = getattr(body, name)
        weight, bias, groups = layer.weight, layer.bias, layer.form.groups
        if read:
            weight = ungrouped(weight, groups)[:, positions(read, before, kept)]
        if written:
            rows = positions(written, before, kept)
            weight, bias = weight[rows], bias[rows]
        weight, groups = (gathered(weight, groups), groups) if read else (weight, len(weight) if groups > 1 else 1)
        setattr(body, name, remade(layer, weight, bias, groups))
    for name, (axis, layout) in coupling.constants.items():
        stored = getattr(body, name)
        setattr(body, name, stored.index_select(axis, positions(layout, before, kept).to(stored.device)))
    for node in body.graph.nodes:
        if node.name in coupling.shapes:
            index, layout = coupling.shapes[node.name]
            sizes = list(node.args[-1])
            node.update_arg(len(node.args) - 1, [*sizes[:index], length(layout, after), *sizes[index + 1 :]])
        elif node.name in coupling.splits:
            axis, layouts = coupling.splits[node.name]
            node.target, node.kwargs = torch.ops.aten.split_with_sizes.default, {}
            node.args = node.args[0], [length(layout, after) for layout in layouts], axis
    body.recompile()
