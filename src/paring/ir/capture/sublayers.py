"""Finding residual sublayers by data flow. A find counts only if its rebuilt form gives the same values."""

from dataclasses import dataclass
from itertools import permutations

import torch
from torch import Tensor, fx, nn

from paring.ir.capture.mixers import ATTENTION_CORES, find_activation, find_heads
from paring.ir.experts import Neurons
from paring.ir.layers import Linear
from paring.ir.stack import Heads, Stack, Sublayer
from paring.ir.trace import (
    Trace,
    argument,
    before_layout,
    data_inputs,
    data_users,
    operator,
    reachable,
    same_values,
)


@dataclass(frozen=True)
class Mask:
    """The node that tells real tokens from padding."""

    node: fx.Node
    marks_padding: bool


@dataclass(frozen=True)
class Found:
    """A sublayer, and the nodes from just after `start` up to `end` that it stands for."""

    sublayer: Sublayer
    start: fx.Node
    end: fx.Node
    nodes: set[fx.Node]
    mask: Mask | None


@dataclass(frozen=True)
class _Branch:
    """start -> [norm] -> expands -> region -> project -> + start -> [norm] = end"""

    start: fx.Node
    norm_before: fx.Node | None
    expands: list[fx.Node]
    region: set[fx.Node]
    project: fx.Node
    norm_after: fx.Node | None
    end: fx.Node


def is_constant(node: fx.Node) -> bool:
    return all(origin.op != "placeholder" for origin in reachable([node], lambda n: n.all_input_nodes))


def is_linear(node: fx.Node) -> bool:
    """A layer with fixed weights."""
    return operator(node) == "linear" and all(map(is_constant, node.all_input_nodes[1:])) and bool(weight_origins(node))


def weight_origins(node: fx.Node) -> list[fx.Node]:
    """The stored tensors that a layer's or a lookup's weight comes from."""
    return sorted(n for n in reachable([argument(node, "weight")], data_inputs) if n.op == "get_attr")


def read_linear(trace: Trace, node: fx.Node) -> Linear:
    bias = argument(node, "bias")
    return Linear(trace[argument(node, "weight")], None if bias is None else trace[bias])


def find_sublayers(graph: fx.Graph, trace: Trace) -> tuple[list[Found], list[tuple[fx.Node, str]]]:
    """The sublayers in order; and for each residual branch that isn't one, its last layer and why."""
    found, refused = [], []
    for node in graph.nodes:
        if operator(node) != "add" or len(node.all_input_nodes) != 2:
            continue
        for start, added in permutations(node.all_input_nodes):
            project = before_layout(added)
            if not is_linear(project) or project not in reachable([start], data_users) - {start}:
                continue
            branch = _branch(node, start, project) if trace[start].ndim == 3 else None
            outcome = _rebuild(branch, trace) if branch else "it isn't two layers with at most a plain layer norm"
            if isinstance(outcome, Found):
                found.append(outcome)
            else:
                refused.append((project, outcome))
    return found, refused


def _branch(total: fx.Node, start: fx.Node, project: fx.Node) -> _Branch | None:
    downstream = reachable([start], data_users) - {start}
    region = reachable(
        project.all_input_nodes[:1],
        lambda node: [] if is_linear(node) else [n for n in data_inputs(node) if n in downstream],
    )
    expands = sorted(filter(is_linear, region))
    sources = {before_layout(node.all_input_nodes[0]) for node in expands}
    if len(sources) != 1 or not region <= downstream:
        return None
    (source,) = sources
    norm_before = None if source is start else source
    if norm_before and not (is_norm(source) and source.all_input_nodes[0] is start):
        return None
    users = data_users(total)
    norm_after = users[0] if not norm_before and len(users) == 1 and is_norm(users[0]) else None
    return _Branch(start, norm_before, expands, region, project, norm_after, norm_after or total)


def is_norm(node: fx.Node) -> bool:
    return (
        operator(node) == "layer_norm"
        and len(argument(node, "normalized_shape")) == 1
        and all(map(is_constant, node.all_input_nodes[1:]))
    )


def read_norm(trace: Trace, node: fx.Node | None) -> nn.LayerNorm | None:
    if node is None:
        return None
    norm = nn.LayerNorm(trace[node].shape[-1], eps=argument(node, "eps"))
    for name in ("weight", "bias"):
        if (stored := argument(node, name)) is not None:
            getattr(norm, name).data.copy_(trace[stored])
    return norm


def _rebuild(branch: _Branch, trace: Trace) -> Found | str:
    """The branch as a sublayer, or the reason why it can't be one."""
    nodes = reachable([branch.start], data_users) & reachable([branch.end], data_inputs) - {branch.start}
    if any(user not in nodes for node in nodes - {branch.end} for user in data_users(node)):
        return "its inner values are used elsewhere"
    for layer in [*branch.expands, branch.project]:
        readers = reachable(weight_origins(layer), lambda n: n.users if is_constant(n) else [])
        if any(not is_constant(reader) and reader not in nodes for reader in readers):
            return "its weights are shared with another layer"
    front = _read_front(branch, trace)
    if front is None:
        return "it is neither plain self-attention nor a plain feed-forward layer"
    sublayer = Sublayer(
        weight_origins(branch.project)[0].meta["name"],
        *front,
        read_linear(trace, branch.project),
        norm_before=read_norm(trace, branch.norm_before),
        norm_after=read_norm(trace, branch.norm_after),
    )
    for mask in _possible_masks(branch, trace):
        if _reproduces(sublayer, mask, branch, trace):
            return Found(sublayer, branch.start, branch.end, nodes, mask)
    return "it does more than mask padding (a position bias or a causal mask, say)"


def _read_front(branch: _Branch, trace: Trace) -> tuple[Linear, Heads | Neurons] | None:
    """The branch's first layers as one, and what follows them."""
    layers = [read_linear(trace, node) for node in branch.expands]
    cores = [node for node in branch.region if operator(node) in ATTENTION_CORES]
    if len(cores) == 1 and (attention := find_heads(trace, branch.expands, cores[0], branch.region)):
        heads, order = attention
        weight = torch.cat([layer.weight for layer in layers])[order]
        return Linear(weight, torch.cat([layer.bias for layer in layers])[order]), heads
    if not cores and len(layers) == 1:
        neurons = find_activation(trace, branch.expands[0], branch.project.all_input_nodes[0])
        return (layers[0], neurons) if neurons else None
    return None


def _possible_masks(branch: _Branch, trace: Trace) -> list[Mask | None]:
    """Whatever reaches the branch from the side with a yes or no for each token, earliest first."""
    inner = branch.region - set(branch.expands)
    side = reachable({n for node in inner for n in data_inputs(node)} - branch.region, data_inputs)
    if not any(node.op == "placeholder" for node in side):
        return [None]
    tokens = tuple(trace[branch.start].shape[:2])
    return [
        Mask(node, marks_padding)
        for node in sorted(side)
        if isinstance(value := trace[node], Tensor)
        and tuple(value.squeeze().shape) == tokens
        and bool(((value == 0) | (value == 1)).all())
        for marks_padding in (False, True)
    ]


def _reproduces(sublayer: Sublayer, mask: Mask | None, branch: _Branch, trace: Trace) -> bool:
    stream = trace[branch.start]
    real = torch.ones(stream.shape[:2], dtype=torch.bool)
    if mask:
        real = trace[mask.node].reshape(real.shape).bool() ^ mask.marks_padding
    if not real.any(1).all():
        return False
    # The branch's own output is compared too: in the sum, a small branch could hide a mistake.
    outputs: list[Tensor] = []
    with sublayer.project.register_forward_hook(lambda _, __, output: outputs.append(output)):
        rebuilt = Stack([sublayer], first_only=False, mask_marks_padding=False)(stream, real)
    total = branch.norm_after.all_input_nodes[0] if branch.norm_after else branch.end
    added = next(trace[node] for node in total.all_input_nodes if node is not branch.start)
    return (
        added.shape == stream.shape
        and same_values(rebuilt[real], trace[branch.end][real])
        and same_values(outputs[0][: int(real.sum())], added[real])
    )
