"""Finding residual sublayers by data flow. A find counts only if its rebuilt form gives the same values."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

import torch
from torch import Tensor, fx

from paring.ir.attention import Attention
from paring.ir.capture.attention import ATTENTION_CORES, FoundAttention, find_attention
from paring.ir.capture.feed_forward import find_neurons
from paring.ir.capture.weights import (
    FoundNorm,
    find_norm,
    has_fixed_values,
    is_constant,
    is_linear,
    read_linear,
    weight_origins,
)
from paring.ir.experts import Neurons
from paring.ir.layers import Linear
from paring.ir.recording import recording
from paring.ir.stack import Padding, Stack
from paring.ir.sublayer import Sublayer
from paring.ir.trace import Trace, before_layout, data_inputs, data_users, operator, reachable, same_values


@dataclass(frozen=True)
class Found:
    """A sublayer, and the nodes from just after `start` up to `end` that it stands for."""

    sublayer: Sublayer
    start: fx.Node
    end: fx.Node
    nodes: set[fx.Node]
    new_cache: list[fx.Node]
    padding: Padding | None = None


@dataclass(frozen=True)
class _Residual:
    """start -> [norm] -> expands -> region -> project -> [norm or gain] = added -> + start -> [norm] = end"""

    start: fx.Node
    expands: list[fx.Node]
    region: set[fx.Node]
    project: fx.Node
    added: fx.Node
    end: fx.Node
    norms: tuple[FoundNorm | None, ...]  # as `Sublayer.NORMS`


def find_sublayers(graph: fx.Graph, trace: Trace) -> tuple[list[Found], list[tuple[fx.Node, str]]]:
    """The sublayers in order; and for each residual branch that isn't one, its last layer and why."""
    found, refused = [], []
    for node in graph.nodes:
        if operator(node) != "add" or len(node.all_input_nodes) != 2:
            continue
        for start, added in permutations(node.all_input_nodes):
            project = _last_layer(trace, added)
            if not is_linear(project) or project not in reachable([start], data_users) - {start}:
                continue
            residual = _residual(trace, node, start, added, project) if trace[start].ndim == 3 else None
            outcome = _rebuild(residual, trace) if residual else "it isn't two layers behind at most a plain norm"
            if isinstance(outcome, Found):
                found.append(outcome)
            else:
                refused.append((project, outcome))
    return found, refused


def _last_layer(trace: Trace, added: fx.Node) -> fx.Node:
    """Before a norm, or a fixed gain such as a layer scale."""
    node = before_layout(added)
    if found := find_norm(trace, node):
        return before_layout(found.source)
    varying = [factor for factor in node.all_input_nodes if not is_constant(factor)] if operator(node) == "mul" else []
    return before_layout(varying[0]) if len(varying) == 1 else node


def _residual(trace: Trace, total: fx.Node, start: fx.Node, added: fx.Node, project: fx.Node) -> _Residual | None:
    downstream = reachable([start], data_users) - {start}
    region = reachable(
        project.all_input_nodes[:1],
        lambda node: [] if is_linear(node) else downstream.intersection(data_inputs(node)),
    )
    expands = sorted(filter(is_linear, region))
    sources = {before_layout(node.all_input_nodes[0]) for node in expands}
    if len(sources) != 1 or not region <= downstream:
        return None
    (source,) = sources
    reads_the_stream = source is before_layout(start)
    before = None if reads_the_stream else find_norm(trace, source)
    if not reads_the_stream and not (before and before.source is start):
        return None
    users = data_users(total)
    after = find_norm(trace, users[0]) if not before and len(users) == 1 else None
    norms = before, find_norm(trace, before_layout(added)), after
    return _Residual(start, expands, region, project, added, users[0] if after else total, norms)


def _rebuild(residual: _Residual, trace: Trace) -> Found | str:
    """The branch as a sublayer, or the reason why it can't be one."""
    cores = [node for node in residual.region if operator(node) in ATTENTION_CORES]
    attention = find_attention(trace, residual.expands, cores[0], residual.region) if len(cores) == 1 else None
    new_cache = attention.new_cache if attention else []
    nodes = reachable([residual.start], data_users) & reachable([residual.end], data_inputs) - {residual.start}
    # In a parallel block the neurons read the same norm, which then stays in the graph for them.
    users = (
        user for node in nodes & reachable(residual.expands, data_users) - {residual.end} for user in data_users(node)
    )
    if any(user not in nodes and not (new_cache and user.op == "output") for user in users):
        return "its inner values are used elsewhere"
    layers = [*residual.expands, residual.project, *(attention.memory_layers if attention else [])]
    for layer in layers:
        readers = reachable(weight_origins(layer), lambda node: node.users if has_fixed_values(node) else [])
        if any(not has_fixed_values(reader) and reader not in nodes and reader not in layers for reader in readers):
            return "its weights are shared with another layer"
    front: tuple[Linear, Attention | Neurons] | None = (attention.expand, attention.attention) if attention else None
    if not cores:
        front = find_neurons(trace, residual.expands, residual.project, read_linear(trace, *residual.expands))
    if front is None:
        return "it is neither attention nor a feed-forward layer of a known form"
    name = weight_origins(residual.project)[0].meta["name"]
    sublayer = Sublayer(name, *front, _project(residual, trace))
    for attribute, norm in zip(Sublayer.NORMS, residual.norms, strict=True):
        setattr(sublayer, attribute, norm and norm.norm)
    for padding in _ways_to_mask(residual, attention, trace) if attention else [None]:
        found = Found(sublayer, residual.start, residual.end, nodes, new_cache, padding)
        if _reproduces(found, residual, trace):
            return found
    return "it does more to its scores than add a mask or a bias, and turn pairs of channels by position"


def _project(residual: _Residual, trace: Trace) -> Linear:
    """With the gain after it folded in."""
    layer, last = read_linear(trace, residual.project), before_layout(residual.added)
    if last is residual.project or residual.norms[1]:
        return layer
    gain = trace.rerun(last, {residual.project: torch.ones_like(trace[residual.project])}).flatten()[: len(layer.bias)]
    return Linear(gain[:, None] * layer.weight, gain * layer.bias)


def _ways_to_mask(residual: _Residual, found: FoundAttention, trace: Trace) -> Iterator[Padding | None]:
    """The paddings to try. Between them, the attention changes from masking only those to using the model's mask."""
    side, tokens = found.attention.side, tuple(trace[residual.start].shape[:2])
    inner = residual.region - set(residual.expands)
    others = reachable({source for node in inner for source in data_inputs(node)} - residual.region, data_inputs)
    # Whatever reaches the branch from the side with a yes or no for each token, earliest first.
    flags = {
        node.name: value
        for node in sorted(others)
        if isinstance(value := trace[node], Tensor) and tuple(size for size in value.shape if size > 1) == tokens
        if not (side.past_key or side.memory) and bool(((value == 0) | (value == 1)).all())
    }
    paddings = [Padding(name, marks_padding) for name in flags for marks_padding in (False, True)]
    # A short example can't show a window, so a model with rotary positions keeps its own mask. So does one with a
    # learned bias, which may be zero in the fresh model that an output is reopened with.
    if not (found.mask and (side.names or _is_learned(found.mask, trace))):
        yield from paddings if any(node.op == "placeholder" for node in others) else [None]
    if found.mask:
        found.use_mask(trace)
        yield from (padding for padding in paddings if len(flags[padding.name].unique()) == 2)
        yield None


def _is_learned(bias: fx.Node, trace: Trace) -> bool:
    stored = (trace[node] for node in reachable([bias], data_inputs) if node.op == "get_attr")
    return any(isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1 for value in stored)


def _reproduces(found: Found, residual: _Residual, trace: Trace) -> bool:
    sublayer, stream = found.sublayer, trace[found.start]
    stack = Stack([sublayer], found.padding)
    side = {node.name: trace[node] for node in found.start.graph.nodes if node.name in stack.side_names}
    # The branch's own output is compared too: in the sum, a small branch could hide a mistake.
    with recording({"all": sublayer, "branch": sublayer.branch_norm or sublayer.project}) as calls:
        try:
            rebuilt = stack(stream, *map(side.__getitem__, stack.side_names))
        except (RuntimeError, IndexError, ZeroDivisionError):  # its parts don't fit together
            return False
    rebuilt, *new_cache = rebuilt if stack.returns_cache else [rebuilt]
    real, added = calls["all"].arguments[1].mask, trace[residual.added]
    return (
        bool(real.any(1).all())
        and added.shape == stream.shape
        and same_values(rebuilt[real], trace[found.end][real])
        and same_values(calls["branch"].output[: int(real.sum())], added[real])
        and all(same_values(own, trace[node]) for own, node in zip(new_cache, found.new_cache, strict=True))
    )
