"""Replacing the understood stretches of a captured graph by Paring's modules."""

import copy
from collections.abc import Collection
from operator import getitem

from torch import Tensor, fx, nn

from paring.ir.capture.coupling import find_coupling
from paring.ir.capture.single_layers import (
    drop_unused,
    lift_convolutions,
    lift_linear_layers,
    lift_rms_norms,
    lift_tables,
    replace,
)
from paring.ir.capture.sublayers import Found, find_sublayers
from paring.ir.capture.sums import regroup_sums
from paring.ir.capture.weights import find_norm, weight_origins
from paring.ir.embeddings import Embeddings
from paring.ir.layers import EmbeddingTable
from paring.ir.network import Network
from paring.ir.stack import Stack
from paring.ir.trace import Trace, argument, data_users, operator


def lift(flat: fx.GraphModule, example: dict[str, Tensor], only: Collection[str] | None = None) -> Network:
    """A network with layers, tables and runs of sublayers as modules. `only` names the sublayers and norms to take."""
    body = fx.GraphModule(flat, copy.deepcopy(flat.graph))
    drop_unused(body.graph)
    regroup_sums(body.graph)
    trace = Trace(body, example.values())
    found, refused = find_sublayers(body.graph, trace) if only is None or only else ([], [])
    found = [item for item in found if only is None or item.sublayer.name in only]
    reasons = {weight_origins(node)[0].meta["name"]: why for node, why in refused}
    for chain in reversed(_chains(found)):
        _lift_stack(body, chain)
    drop_unused(body.graph)
    lift_rms_norms(body, trace, only)
    for lift_parts in (lift_convolutions, lift_tables, lift_linear_layers):
        drop_unused(body.graph)
        lift_parts(body, trace)
    drop_unused(body.graph)
    for node in [node for node in body.graph.nodes if operator(node) == "layer_norm"]:
        _lift_embeddings(body, trace, node)
    drop_unused(body.graph)
    left = {
        node.meta["name"]
        for node in body.graph.nodes
        if node.op == "get_attr" and isinstance(value := trace[node], Tensor)
        if value.is_floating_point() and value.ndim > 1
    }
    # A new module takes over only what the graph still reads.
    network = Network(fx.GraphModule(body, body.graph), example, [])
    network.coupling, network.body.meta["channels"] = find_coupling(network.body, list(example.values()))
    cut = {
        node.meta["name"]
        for node in network.body.graph.find_nodes(op="call_module")
        if node.target in network.coupling.free_readers
    }
    network.untouched += [f"{name} is not pruned: {why}." for name, why in reasons.items() if name not in cut]
    network.untouched += [
        f"{name} stays in float: it is not in a plain layer, convolution or lookup." for name in sorted(left)
    ]
    return network


def _chains(found: list[Found]) -> list[list[Found]]:
    """Runs in which each sublayer feeds only the next, under one mask."""
    chains: list[list[Found]] = []
    for item in found:
        if chains and _continues(chains[-1], item):
            chains[-1].append(item)
        else:
            chains.append([item])
    return chains


def _continues(chain: list[Found], item: Found) -> bool:
    paddings = {link.padding for link in [*chain, item] if link.sublayer.kind == "self-attention"}
    return chain[-1].end is item.start and set(data_users(item.start)) <= item.nodes and len(paddings) <= 1


def _lift_stack(body: fx.GraphModule, chain: list[Found]) -> None:
    start, end, graph = chain[0].start, chain[-1].end, body.graph
    padding = next((link.padding for link in chain if link.padding), None)
    stack = Stack([link.sublayer for link in chain], padding, _reads_first_token_only(end))
    nodes = {node.name: node for node in graph.nodes}
    inputs = start, *map(nodes.__getitem__, stack.side_names)
    call = replace(body, end, f"stack_{chain[0].sublayer.name}", stack, inputs)
    if stack.returns_cache:
        readers = list(call.users)
        with graph.inserting_before(call.next):
            stream = graph.call_function(getitem, (call, 0))
            for index, node in enumerate((node for link in chain for node in link.new_cache), 1):
                graph.output_node().replace_input_with(node, graph.call_function(getitem, (call, index)))
        for reader in readers:
            reader.replace_input_with(call, stream)


def _reads_first_token_only(node: fx.Node) -> bool:
    """Whether all that follows this (rows, length, width) value ends up taking `[:, 0]` of it."""

    def takes_first(user: fx.Node) -> bool:
        name = operator(user)
        if name == "select":
            return (argument(user, "dim"), argument(user, "index")) == (1, 0)
        tokenwise = name in ("layer_norm", "linear") or (name == "slice" and argument(user, "dim") != 1)
        return tokenwise and _reads_first_token_only(user)

    return all(map(takes_first, node.users))


def _lift_embeddings(body: fx.GraphModule, trace: Trace, norm: fx.Node) -> None:
    """Lift a norm of summed lookups, if only a stack reads it."""

    def part(node: fx.Node) -> nn.Module | None:
        return body.get_submodule(str(node.target)) if node.op == "call_module" else None

    def terms(node: fx.Node) -> list[fx.Node]:
        adds = operator(node) == "add" and len(node.all_input_nodes) == 2 and argument(node, "alpha") == 1
        return (
            [term for operand in node.all_input_nodes for term in terms(operand)]
            if adds and len(node.users) == 1
            else [node]
        )

    lookups = terms(argument(norm, "input"))
    calls = [node.target for node in body.graph.find_nodes(op="call_module")]
    tables = [
        table
        for node in lookups
        if isinstance(table := part(node), EmbeddingTable)
        and table.weight.shape[1] == trace[norm].shape[-1]
        and len(node.users) == calls.count(node.target) == 1
    ]
    readers = [part(user) for user in norm.users]
    layer_norm, _ = find_norm(trace, norm) or (None, None)
    if (
        isinstance(layer_norm, nn.LayerNorm)
        and len(tables) == len(lookups)
        and len(readers) == 1
        and isinstance(readers[0], Stack)
    ):
        ids = tuple(node.all_input_nodes[0] for node in lookups)
        replace(body, norm, f"embeddings_{lookups[0].target}", Embeddings(tables, layer_norm), ids)
