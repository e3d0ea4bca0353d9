"""Finding single parts in a captured graph: layers, convolutions, sums and tables."""

import re
from collections import defaultdict
from collections.abc import Collection
from operator import getitem

import torch
from torch import Tensor, fx, nn

from paring.ir.capture.weights import find_norm, is_constant, is_linear, read_linear, weight_origins
from paring.ir.layers import Add, Convolution, EmbeddingTable, Linear, RmsNorm, Window
from paring.ir.trace import Trace, argument, data_users, operator

_PREFIXES: dict[type[nn.Module], str] = {Linear: "linear", Convolution: "convolution", EmbeddingTable: "table"}
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_BATCH_NORMS = ("batch_norm", "_native_batch_norm_legit_no_training")


def replace(body: fx.GraphModule, node: fx.Node, name: str, part: nn.Module, inputs: tuple[fx.Node, ...]) -> fx.Node:
    """Have `part` give what `node` gave."""
    name = re.sub(r"\W", "_", name)
    body.add_submodule(name, part)
    with body.graph.inserting_after(node):
        call = body.graph.call_module(name, inputs)
    node.replace_all_uses_with(call)
    return call


def drop_unused(graph: fx.Graph) -> None:
    # torch would keep unused attention, which it takes to be random.
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))


def _replace_weighted(body: fx.GraphModule, node: fx.Node, last: fx.Node, part: nn.Module, source: str) -> fx.Node:
    """Parts are named after their weights, so a layer that runs twice stays one part."""
    weight, origin = argument(node, "weight"), weight_origins(node)[0].meta["name"]
    name = f"{_PREFIXES[type(part)]}_{origin}"
    # The same weight can come with another norm, padding or stride each time.
    alone = weight.op == "get_attr" and (len(weight.users) == 1 or not isinstance(part, Convolution))
    call = replace(body, last, name if alone else f"{name}_{node.name}", part, (argument(node, source),))
    call.meta["name"] = origin
    return call


def lift_rms_norms(body: fx.GraphModule, trace: Trace, only: Collection[str] | None) -> None:
    """As several operators, they would take longer than their work. The last come first, while all values are known."""
    for node in reversed(list(body.graph.nodes)):
        name = f"rmsnorm_{node.name}"
        if (only is None or name in only) and (found := find_norm(trace, node)) and isinstance(found.norm, RmsNorm):
            replace(body, node, name, found.norm, (found.source,))


def lift_tables(body: fx.GraphModule, trace: Trace) -> None:
    for node in list(body.graph.nodes):
        if operator(node) == "embedding" and is_constant(argument(node, "weight")) and weight_origins(node):
            _replace_weighted(body, node, node, EmbeddingTable(trace[argument(node, "weight")]), "indices")


def lift_linear_layers(body: fx.GraphModule, trace: Trace) -> None:
    """Layers that read the same input, such as query, key and value, become one."""
    siblings: dict[tuple[fx.Node, bool], list[fx.Node]] = defaultdict(list)
    for node in filter(is_linear, body.graph.nodes):
        shared = any(len(origin.users) > 1 for origin in weight_origins(node))
        siblings[node if shared else argument(node, "input"), shared].append(node)
    for nodes in siblings.values():
        readers = [list(node.users) for node in nodes]
        call = _replace_weighted(body, nodes[0], nodes[0], read_linear(trace, *nodes), "input")
        if len(nodes) == 1:
            continue
        call.meta["name"] += "".join(
            f", {weight_origins(sibling)[0].meta['name'].rpartition('.')[2]}" for sibling in nodes[1:]
        )
        with body.graph.inserting_before(call.next):
            split = body.graph.call_function(
                torch.ops.aten.split_with_sizes.default, (call, [trace[node].shape[-1] for node in nodes], -1)
            )
            for index, (node, users) in enumerate(zip([call, *nodes[1:]], readers, strict=True)):
                piece = body.graph.call_function(getitem, (split, index))
                for user in users:
                    user.replace_input_with(node, piece)


def lift_convolutions(body: fx.GraphModule, trace: Trace) -> None:
    """Each with the batch norm and the ReLU after it; and the sums that they lead into."""
    maps: dict[fx.Node, torch.Size | None] = {}
    for node in list(body.graph.nodes):
        if operator(node) in _CONVOLUTIONS and (found := _read_convolution(trace, node)):
            maps[_replace_weighted(body, node, found[1], found[0], "input")] = trace[node].shape
        elif operator(node) == "add" and len(node.all_input_nodes) == 2 and argument(node, "alpha") == 1:
            shapes = [maps[term] if term in maps else trace.shape(term) for term in node.all_input_nodes]
            if maps.keys() & node.all_input_nodes and shapes[0] == shapes[1]:
                relu = _only_reader(node, "relu")
                call = replace(body, relu or node, f"sum_{node.name}", Add(bool(relu)), tuple(node.all_input_nodes))
                maps[call] = shapes[0]


def _only_reader(node: fx.Node, *operators: str) -> fx.Node | None:
    users = data_users(node)
    return users[0] if len(node.users) == len(users) == 1 and operator(users[0]) in operators else None


def _read_convolution(trace: Trace, node: fx.Node) -> tuple[Convolution, fx.Node] | None:
    """The part, and the last node that it stands for."""
    if not all(map(is_constant, node.all_input_nodes[1:])) or not weight_origins(node):
        return None
    weight = trace[argument(node, "weight")]
    bias = trace[stored] if (stored := argument(node, "bias")) else weight.new_zeros(len(weight))

    def setting(name: str) -> tuple[int, ...]:
        return tuple(torch.tensor(argument(node, name)).expand(weight.ndim - 2).tolist())

    if isinstance(mode := argument(node, "padding"), str):
        spans = [
            gap * (size - 1) * (mode == "same") for gap, size in zip(setting("dilation"), weight.shape[2:], strict=True)
        ]
        if any(span % 2 for span in spans):
            return None
        padding = tuple(span // 2 for span in spans)
    else:
        padding = setting("padding")
    if trace[node].ndim != weight.ndim:
        return None
    last = node
    norm = _only_reader(node, *_BATCH_NORMS)
    if norm and all(map(is_constant, norm.all_input_nodes[1:])) and argument(norm, "running_mean"):
        gain, shift = _read_batch_norm(trace, norm)
        weight, bias = (weight.movedim(0, -1) * gain).movedim(-1, 0), bias * gain + shift
        last = norm if operator(norm) == "batch_norm" else next(iter(norm.users))
    relu = _only_reader(last, "relu")
    form = Window(setting("stride"), padding, setting("dilation"), argument(node, "groups"), bool(relu))
    return Convolution(weight, bias, form), relu or last


def _read_batch_norm(trace: Trace, node: fx.Node) -> tuple[Tensor, Tensor]:
    weight, bias = (
        trace[stored] if (stored := argument(node, name)) else usual for name, usual in (("weight", 1), ("bias", 0))
    )
    gain = weight / (trace[argument(node, "running_var")] + argument(node, "eps")).sqrt()
    return gain, bias - gain * trace[argument(node, "running_mean")]
