"""Finding the neurons between two linear layers; and lifting such pairs outside residual blocks, for experts."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, fx

from paring.ir.capture.single_layers import drop_unused, replace
from paring.ir.experts import ACTIVATIONS, Neurons
from paring.ir.feed_forward import feed_forward_layers, is_wide
from paring.ir.layers import Linear
from paring.ir.network import Network
from paring.ir.sublayer import Branch, FeedForward
from paring.ir.trace import Trace, data_inputs, reachable

_LEAST_SHARE_OF_THE_LARGEST = 0.25  # a classifier's head looks like a small feed-forward layer


def find_neurons(
    trace: Trace, expands: list[fx.Node], project: fx.Node, joined: Linear
) -> tuple[Linear, Neurons] | None:
    """The `joined` layer of the `expands` in the order of its neurons, and those. It probes far past their range."""
    mixed, rows = project.all_input_nodes[0], torch.arange(len(joined.weight))
    if len({trace[node].shape[:-1] for node in expands}) > 1:
        return None
    probe = 3 * torch.randn(*trace[expands[0]].shape[:-1], len(rows), generator=torch.Generator().manual_seed(0)) ** 3
    pieces = probe.to(joined.weight.device).split([trace[node].shape[-1] for node in expands], -1)
    seen = trace.rerun(mixed, dict(zip(expands, pieces, strict=True))).cpu()
    orders = [rows]
    if gated := len(rows) == 2 * seen.shape[-1]:
        orders += [halves.T.flatten() for halves in (rows.view(2, -1), rows.view(2, -1).flip(0))]
    for order, activation in product(orders, ACTIVATIONS):
        given = (neurons := Neurons(activation, gated))(probe[..., order])
        if given.shape == seen.shape and torch.allclose(given, seen, rtol=1e-4, atol=1e-4):
            return joined if order is rows else Linear(joined.weight[order], joined.bias[order]), neurons
    return None


@dataclass(frozen=True)
class _Pair:
    layer: FeedForward
    expand: fx.Node
    project: fx.Node


@torch.no_grad()
def lift_feed_forwards(
    network: Network, example: dict[str, Tensor], chained: bool, only: Collection[str] | None = None
) -> None:
    """Make a module of each pair that is worth splitting, or of those named, in place."""
    body = network.body
    trace = Trace(body, (value.to(network.device) for value in example.values()))
    pairs = list(_pairs(body, trace))
    if only is None:
        branches = [*feed_forward_layers(network).values(), *(pair.layer for pair in pairs)]
        least = _LEAST_SHARE_OF_THE_LARGEST * max(map(_weights, branches), default=0)
        only = [pair.layer.name for pair in pairs if _weights(pair.layer) >= least]
    calls: list[tuple[_Pair, fx.Node]] = []
    for pair in (pair for pair in pairs if pair.layer.name in only):
        inputs = tuple(pair.expand.all_input_nodes)
        if chained and calls and trace[calls[-1][0].project].shape[:-1] == trace[pair.project].shape[:-1]:
            pair.layer.follows, inputs = calls[-1][0].layer.name, (*inputs, _hand_on(body, *calls[-1]))
        calls.append((pair, replace(body, pair.project, f"feed_forward_{pair.layer.name}", pair.layer, inputs)))
    drop_unused(body.graph)
    for pair, _ in calls:
        for node in (pair.expand, pair.project):
            delattr(body, str(node.target))
    body.recompile()


def _hand_on(body: fx.GraphModule, pair: _Pair, call: fx.Node) -> fx.Node:
    pair.layer.hands_on = True
    with body.graph.inserting_after(call):
        outputs = body.graph.call_function(torch.ops.aten.slice.Tensor, (call, -1, 0, -1))
    call.replace_all_uses_with(outputs, lambda user: user is not outputs)
    return call


def _weights(branch: Branch) -> int:
    return branch.expand.weight.numel() + branch.project.weight.numel()


def _pairs(body: fx.GraphModule, trace: Trace) -> Iterator[_Pair]:
    """Each layer is in at most one, so a plain stack of them is taken in pairs."""
    calls = body.graph.find_nodes(op="call_module")
    counts = Counter(node.target for node in calls)
    layers = {node: getattr(body, node.target) for node in calls if counts[node.target] == 1}
    free = {node for node, layer in layers.items() if isinstance(layer, Linear)}
    for project in sorted(free):
        region = reachable(project.all_input_nodes, lambda node: [] if node.op == "call_module" else data_inputs(node))
        sources = [node for node in region if node.op in ("call_module", "placeholder")]
        if len(sources) != 1 or (expand := sources[0]) not in free:
            continue
        inside = region & reachable([expand], lambda node: node.users)
        closed = all(user in inside or user is project for node in inside for user in node.users)
        fits = trace[expand].ndim > 1 and trace[expand].shape[:-1] == trace[project].shape[:-1]
        front = find_neurons(trace, [expand], project, layers[expand]) if closed and fits else None
        if front and is_wide(layer := FeedForward(project.meta["name"], *front, layers[project])):
            free -= {expand, project}
            yield _Pair(layer, expand, project)
