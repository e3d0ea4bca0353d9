"""Following each layer's output channels through the graph. Whatever isn't understood pins them."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from operator import getitem

import torch
from torch import Tensor, fx, nn

from paring.ir.channels import Coupling, Layout, length
from paring.ir.layers import Add, Convolution, Layer, RmsNorm
from paring.ir.trace import Trace, argument, data_users, operator

# Besides those that torch marks as pointwise.
POINTWISE = {"contiguous", "clone", "alias", "to", "_to_copy", "expand_as", "type_as", "softplus", "mish", "square"}
POINTWISE |= {"relu6", "hardtanh", "hardswish", "hardsigmoid", "leaky_relu", "elu", "celu", "selu", "gelu", "silu"}
_BY_CHANNEL = {"batch_norm", "_native_batch_norm_legit_no_training", "prelu"}
_RESHAPES = {"reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"}
_ALONG_AN_AXIS = {"mean", "sum", "amax", "amin", "softmax", "_softmax", "log_softmax", "select", "slice"}
_SPLITS = {"split_with_sizes", "split", "chunk"}
_ONE = Fraction(1)


@dataclass(frozen=True)
class _Along:
    """A value's channels."""

    axis: int
    layout: Layout


def find_coupling(body: fx.GraphModule, example: list[Tensor]) -> tuple[Coupling, dict[str, int]]:
    """The coupling, and each channel group's number of channels."""
    follower = _Follower(body, Trace(body, example))
    for node in body.graph.nodes:
        follower.visit(node)
    return follower.finish()


class _Follower:
    def __init__(self, body: fx.GraphModule, trace: Trace) -> None:
        self._body, self._trace = body, trace
        self._found = Coupling()
        self._along: dict[fx.Node, _Along] = {}
        self._widths: dict[str, int] = {}
        self._joined: dict[str, str] = {}
        self._pinned: set[str] = set()
        self._rules: list[tuple[str, int, int]] = []  # a channel group, and a size and parts that it must keep to

    def visit(self, node: fx.Node) -> None:
        part = self._body.get_submodule(str(node.target)) if node.op == "call_module" else None
        given = [source for source in node.all_input_nodes if source in self._along]
        along: _Along | None
        if isinstance(part, Layer):
            along = self._layer(node, part)
        elif not given or operator(node) == "sym_size":
            return
        elif (along := self._through_part(node, part) if part else self._through(node)) is None:
            self._pin(*given)
        if along:
            self._along[node] = along

    def finish(self) -> tuple[Coupling, dict[str, int]]:
        def renamed(layout: Layout) -> Layout:
            return tuple((self._root(name), scale) for name, scale in layout)

        def can_lose_units(width: int, step: int) -> bool:
            return width > step and width % step == 0

        found, pinned = self._found, set(map(self._root, self._pinned))
        readers = {name: renamed(layout) for name, layout in found.readers.items()}
        read = {name for layout in readers.values() for name, _ in layout}
        free = {name: (1, 1) for name in self._widths if name in read - pinned}
        for name, size, parts in self._rules:
            if (root := self._root(name)) in free:
                free[root] = math.lcm(free[root][0], size), math.lcm(free[root][1], parts)
        coupling = Coupling(
            {name: rule for name, rule in free.items() if can_lose_units(self._widths[name], math.prod(rule))},
            {name: renamed(layout) for name, layout in found.writers.items()},
            readers,
            {name: (axis, renamed(layout)) for name, (axis, layout) in found.constants.items()},
            {name: (index, renamed(layout)) for name, (index, layout) in found.shapes.items()},
            {name: (axis, list(map(renamed, layouts))) for name, (axis, layouts) in found.splits.items()},
        )
        return coupling, {name: width for name, width in self._widths.items() if name not in self._joined}

    def _root(self, name: str) -> str:
        return self._root(self._joined[name]) if name in self._joined else name

    def _pin(self, *nodes: fx.Node) -> None:
        self._pinned.update(name for node in nodes if node in self._along for name, _ in self._along[node].layout)

    def _channel_group(self, name: str, width: int) -> tuple[str, Fraction]:
        name += "'" * sum(other.rstrip("'") == name for other in self._widths)
        self._widths[name] = width
        return name, _ONE

    def _fixed(self, width: int) -> Layout:
        run = self._channel_group(f"fixed {len(self._widths)}", width)
        self._pinned.add(run[0])
        return (run,)

    def _layout(self, node: fx.Node, axis: int) -> Layout:
        """What lies along this axis. If that isn't the value's channels, they are pinned."""
        if (along := self._along.get(node)) and along.axis == axis:
            return along.layout
        self._pin(node)
        return self._fixed(self._trace[node].shape[axis])

    def _layer(self, node: fx.Node, layer: Layer) -> _Along:
        source, name, groups = node.all_input_nodes[0], str(node.target), layer.form.groups
        axis = 1 if isinstance(layer, Convolution) else self._trace[node].ndim - 1
        read = self._layout(source, axis)
        if name in self._found.writers:  # it runs again, so it must lose the same channels here
            earlier = self._found.readers.get(name, self._found.writers[name])
            if not self._join(earlier, read):
                self._pinned.update(group for group, _ in (*earlier, *read))
            return _Along(axis, self._found.writers[name])
        if groups > 1 and layer.weight.shape[:2] == (groups, 1):
            self._found.writers[name] = read
            return _Along(axis, read)
        scales = {scale for _, scale in read}
        if scales != {min(scales)} or min(scales).denominator > 1 or (groups > 1 and (read[1:] or scales != {1})):
            self._pin(source)
        users, widths = data_users(node), [len(layer.weight)]
        if len(users) == 1 and operator(users[0]) in _SPLITS and self._axis(users[0], node) == axis and groups == 1:
            widths = [piece.shape[axis] for piece in self._trace[users[0]]]
        written = tuple(self._channel_group(node.meta["name"], width) for width in widths)
        self._found.readers[name], self._found.writers[name] = read, written
        self._rules += [(layout[0][0], 1, groups) for layout in (read, written)]
        return _Along(axis, written)

    def _axis(self, node: fx.Node, source: fx.Node, name: str = "dim") -> int:
        return int(argument(node, name) % self._trace[source].ndim)

    def _through_part(self, node: fx.Node, part: nn.Module) -> _Along | None:
        if isinstance(part, Add):
            return self._pointwise(node)
        first, *others = node.all_input_nodes
        along = self._along.get(first)
        self._pin(*others)
        if along is None or along.axis == self._trace[first].ndim - 1:
            return None
        return along if isinstance(part, RmsNorm) else None

    def _attention(self, node: fx.Node) -> _Along | None:
        query, key, *others = node.all_input_nodes
        axes = {self._along[operand].axis for operand in node.all_input_nodes if operand in self._along}
        if axes != {1} or self._trace[node].ndim != 4:
            return None
        if not argument(node, "enable_gqa"):
            return self._pointwise(node)
        # The heads of keys and values stay, and each keeps as many heads of queries.
        self._pin(key, *others)
        if (along := self._along.get(query)) is None or len(along.layout) > 1:
            return None
        self._rules.append((along.layout[0][0], 1, self._trace[key].shape[1]))
        return along

    def _through(self, node: fx.Node) -> _Along | None:
        name, source = operator(node), node.all_input_nodes[0]
        if name == "cat":
            return self._concatenated(node)
        if name == "scaled_dot_product_attention":
            return self._attention(node)
        if name in POINTWISE or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            return self._pointwise(node)
        if not (along := self._along.get(source)) or any(other in self._along for other in node.all_input_nodes[1:]):
            return None
        if node.target is getitem:
            pieces = self._found.splits.get(source.name)
            return replace(along, layout=pieces[1][node.args[1]]) if pieces else along  # type: ignore[index]
        if name in _SPLITS:
            return self._split(node, along)
        if name in _RESHAPES or name == "expand":
            return self._reshaped(node, along)
        if name in _BY_CHANNEL and along.axis == 1:
            stored = [other for other in node.all_input_nodes[1:] if self._trace[other].numel() > 1]
            return along if all(self._constant(constant, 0, along.layout) for constant in stored) else None
        return self._moved(node, along)

    def _moved(self, node: fx.Node, along: _Along) -> _Along | None:
        """Through an operator that works on other axes."""
        name, source = operator(node), node.all_input_nodes[0]
        axes = self._trace[source].ndim
        if name == "permute":
            return replace(along, axis=[axis % axes for axis in argument(node, "dims")].index(along.axis))
        if name == "transpose":
            one, other = (self._axis(node, source, side) for side in ("dim0", "dim1"))
            return replace(along, axis={one: other, other: one}.get(along.axis, along.axis))
        if name in _ALONG_AN_AXIS and node.args[1:2] not in ((), (None,), ([],)):
            used = (torch.tensor(argument(node, "dim")).flatten() % axes).tolist()
            lost = sum(axis < along.axis for axis in used) if self._trace[node].ndim < axes else 0
            return None if along.axis in used else replace(along, axis=along.axis - lost)
        if name in ("pad", "constant_pad_nd"):
            return along if along.axis < axes - len(argument(node, "pad")) // 2 else None
        spatial = next((count for count in (1, 2, 3) if f"{count}d" in name), axes)
        return along if ("pool" in name or name.startswith("upsample")) and along.axis < axes - spatial else None

    def _constant(self, node: fx.Node, axis: int, layout: Layout) -> bool:
        """Whether this is a stored tensor that can lose the channels too."""
        if alone := node.op == "get_attr" and len(node.users) == 1:
            self._found.constants[str(node.target)] = axis, layout
        return alone

    def _pointwise(self, node: fx.Node) -> _Along | None:
        trace = self._trace
        operands = [operand for operand in node.all_input_nodes if trace.shape(operand)]
        wide = [
            operand
            for operand in operands
            if operand in self._along and trace[operand].shape[self._along[operand].axis] > 1
        ]
        if not wide:
            return None
        layout, back = self._along[wide[0]].layout, self._along[wide[0]].axis - trace[wide[0]].ndim
        for operand in operands:
            axis = trace[operand].ndim + back
            if axis < 0 or trace[operand].shape[axis] == 1:
                self._pin(operand)
            elif not self._constant(operand, axis, layout) and not self._join(layout, self._layout(operand, axis)):
                return None
        return _Along(trace[node].ndim + back, layout)

    def _join(self, one: Layout, other: Layout) -> bool:
        """Make the channel groups of two layouts the same ones, if they line up."""
        sizes = [[(self._widths[name], scale) for name, scale in layout] for layout in (one, other)]
        if sizes[0] != sizes[1]:
            return False
        for pair in zip(one, other, strict=True):
            roots = {self._root(name) for name, _ in pair}
            first, *later = (name for name in self._widths if name in roots)
            self._joined |= dict.fromkeys(later, first)
        return True

    def _concatenated(self, node: fx.Node) -> _Along | None:
        pieces = argument(node, "tensors")
        axis = next(self._along[piece].axis for piece in pieces if piece in self._along)
        if any(self._trace[piece].ndim != self._trace[node].ndim for piece in pieces):
            return None
        layouts = [self._layout(piece, axis) for piece in pieces]
        if self._axis(node, node) == axis:
            return _Along(axis, sum(layouts, ()))
        return _Along(axis, layouts[0]) if all(self._join(layouts[0], layout) for layout in layouts) else None

    def _split(self, node: fx.Node, along: _Along) -> _Along | None:
        if self._axis(node, node.all_input_nodes[0]) != along.axis:
            return along
        ends = [0, *accumulate(length((run,), self._widths) for run in along.layout)]
        cuts = [0, *accumulate(piece.shape[along.axis] for piece in self._trace[node])]
        if not set(cuts) <= set(ends):
            return None
        layouts = [along.layout[ends.index(start) : ends.index(end)] for start, end in pairwise(cuts)]
        self._found.splits[node.name] = along.axis, layouts
        return along

    def _reshaped(self, node: fx.Node, along: _Along) -> _Along | None:
        old, new = self._trace[node.all_input_nodes[0]].shape, self._trace[node].shape
        if operator(node) == "expand":
            axes, stretch = [along.axis + len(new) - len(old)] * (old[along.axis] > 1), _ONE
        else:
            axes = [
                axis for axis, size in enumerate(new) if size > 1 and new[:axis].numel() == old[: along.axis].numel()
            ]
            stretch = Fraction(new[axes[0]], old[along.axis]) if axes else _ONE
        layout = tuple((name, scale * stretch) for name, scale in along.layout)
        if not axes or any((self._widths[name] * scale).denominator > 1 for name, scale in layout):
            return None
        if operator(node) in ("reshape", "_unsafe_view", "expand", "unflatten"):
            index = axes[0] - (self._axis(node, node.all_input_nodes[0]) if operator(node) == "unflatten" else 0)
            sizes: list[int | fx.Node] = node.args[-1]  # type: ignore[assignment]
            if 0 <= index < len(sizes) and sizes[index] != -1:
                if not isinstance(sizes[index], int):
                    return None
                self._found.shapes[node.name] = index, layout
        self._rules += [(name, scale.denominator, 1) for name, scale in layout]
        return _Along(axes[0], layout)
