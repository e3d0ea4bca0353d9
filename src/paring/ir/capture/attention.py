"""Working out the attention between a branch's first and last linear layers, by probing it with numbers.

Models spell attention in many ways. Probing needs no list of the spellings.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx

from paring.ir.attention import Attention, SideInputs
from paring.ir.capture.weights import find_norm, has_fixed_values, is_linear, read_linear
from paring.ir.layers import Linear
from paring.ir.trace import Trace, argument, before_layout, data_inputs, operator, reachable

_FUSED = "scaled_dot_product_attention"
_PRODUCTS = {"matmul", "bmm", "baddbmm"}
ATTENTION_CORES = {_FUSED, "softmax", "_softmax"}


@dataclass(frozen=True)
class FoundAttention:
    expand: Linear
    attention: Attention  # as if it masked only padding
    mask: fx.Node | None  # that the model adds to its scores
    memory_layers: list[fx.Node]
    new_cache: list[fx.Node]  # the keys and the values, if the model returns them

    def use_mask(self, trace: Trace) -> None:
        assert self.mask
        attention, mask = self.attention, trace[self.mask]
        attention.side = replace(attention.side, mask=self.mask.name)
        if mask.ndim > 2 and mask.shape[-3] > 1:
            attention.bias_heads = torch.arange(mask.shape[-3]).view(-1, attention.sharing)


def find_attention(trace: Trace, expands: list[fx.Node], core: fx.Node, region: set[fx.Node]) -> FoundAttention | None:
    """`region` holds the nodes from the `expands` to the branch's last layer, and `core` is its softmax."""
    lookups = sorted(node for node in region if operator(node) == "gather")
    operands = _operands(core, region - {node.all_input_nodes[0] for node in lookups})
    if operands is None:
        return None
    paths = [reachable([operand], lambda node: [] if is_linear(node) else data_inputs(node)) for operand in operands]
    memory_layers = sorted({node for node in paths[1] | paths[2] if is_linear(node)} - set(expands))
    memories = {before_layout(node.all_input_nodes[0]) for node in memory_layers}
    angles = _angles(trace, paths[0] & region)
    pasts = [node for path in paths[1:] for node in path if node.op == "placeholder" and trace[node].ndim == 4]
    new_cache = [node for path in paths[1:] for node in path if any(user.op == "output" for user in node.users)]
    if len(memories) > 1 or {len(angles), len(pasts), len(new_cache)} - {0, 2}:
        return None
    norms = [{node: found for node in path & region if (found := find_norm(trace, node))} for path in paths[:2]]
    mask = _added_mask(core, region)

    # With no rotation, norm, cache or bias, each operand is a multiple of the layers' outputs.
    neutral = {node: torch.zeros_like(trace[node]) for node in filter(None, [*angles, *pasts, *lookups, mask])}
    neutral |= {cos: torch.ones_like(trace[cos]) for cos in angles[:1]}
    skipped = {node: found.source for own in norms for node, found in own.items()}
    layers = [*expands, *memory_layers]
    if not (probed := _probe(trace, layers, core, operands, neutral, skipped)):
        return None
    attention, order = probed
    joined = read_linear(trace, *expands)
    own, others = order.tensor_split([len(joined.weight)])
    if own.max() >= len(joined.weight):
        return None
    if memories:
        memory = read_linear(trace, *memory_layers)
        attention.memory = Linear(memory.weight[others - len(own)], memory.bias[others - len(own)])
    cos, sin = (node.name for node in angles) if angles else (None, None)
    past_key, past_value = (node.name for node in pasts) if pasts else (None, None)
    attention.side = SideInputs(None, cos, sin, past_key, past_value, min(memories).name if memories else None)
    attention.rotary_size = trace[angles[0]].shape[-1] if angles else 0
    attention.query_norm, attention.key_norm = (next((found.norm for found in own.values()), None) for own in norms)
    attention.is_causal = operator(core) == _FUSED and argument(core, "is_causal")
    attention.returns_cache = bool(new_cache)
    for lookup in lookups:
        silent = neutral | {layer: torch.zeros_like(trace[layer]) for layer in layers}
        if not _read_distances(
            trace, attention, lookup, core, paths[0], silent, len(own) // sum(attention.input_sizes)
        ):
            return None
    return FoundAttention(Linear(joined.weight[own], joined.bias[own]), attention, mask, memory_layers, new_cache)


def _read_distances(
    trace: Trace,
    attention: Attention,
    lookup: fx.Node,
    core: fx.Node,
    queries: set[fx.Node],
    silent: dict[fx.Node, Tensor],
    heads: int,
) -> bool:
    """Whether `lookup` picks, by distance, from the products of the queries or keys with fixed vectors."""
    product, distances = lookup.all_input_nodes
    if operator(product) not in _PRODUCTS or operator(distances) != "expand" or attention.sharing > 1:
        return False
    content, vectors = product.all_input_nodes[-2:]
    if not has_fixed_values(vectors):
        return False
    gain = trace.rerun(core.all_input_nodes[0], silent | {lookup: torch.ones_like(trace[lookup])}).max()
    table, name = gain * trace[vectors].flatten(0, -3)[:heads].mT.contiguous(), distances.all_input_nodes[0].name
    if content in queries:
        attention.seen_by_queries, attention.side = table, replace(attention.side, query_distances=name)
    else:
        attention.seen_by_keys, attention.side = table, replace(attention.side, key_distances=name)
    return True


def _probe(
    trace: Trace,
    layers: list[fx.Node],
    core: fx.Node,
    operands: list[fx.Node],
    neutral: dict[fx.Node, Tensor],
    skipped: dict[fx.Node, fx.Node],
) -> tuple[Attention, Tensor] | None:
    """The heads, and the outputs of the stacked `layers` in the order of queries, keys, then values.

    Each output is replaced by its own number, which then shows where that output arrives.
    """
    ones = {node: torch.ones_like(trace[node]) for node in layers}
    widths = [value.shape[-1] for value in ones.values()]
    numbers = torch.arange(1.0, sum(widths) + 1).split(widths)
    numbered = {node: ones[node] * number for node, number in zip(layers, numbers, strict=True)}

    def last_tokens(outputs: dict[fx.Node, Tensor]) -> list[Tensor]:
        query, key, value = (trace.rerun(operand, neutral | outputs, skipped) for operand in operands)
        return [part[..., -1, :] for part in (query, key if operator(core) == _FUSED else key.mT, value)]

    gains = last_tokens(ones)
    size = gains[0].shape[-1]
    if any(gain.shape[-1] != size for gain in gains):
        return None
    arrived = [(value / gain).round().long() for value, gain in zip(last_tokens(numbered), gains, strict=True)]
    heads = [_until_repeated(numbers.reshape(-1, size).unique_consecutive(dim=0)) for numbers in arrived]
    order = torch.cat(heads).flatten() - 1
    if not torch.equal(order.sort().values, torch.arange(sum(widths))) or len(heads[0]) % len(heads[1]):
        return None
    if operator(core) == _FUSED:
        scale = (argument(core, "scale") or size**-0.5) * float(gains[0].max() * gains[1].max())
    else:
        scale = float(trace.rerun(core.all_input_nodes[0], neutral | ones, skipped).max()) / size
    return Attention(size, scale, sharing=len(heads[0]) // len(heads[1])), order


def _until_repeated(heads: Tensor) -> Tensor:
    """Whether heads have an axis of their own or are folded into the batch, the first row's come first."""
    return heads[: len(heads.unique(dim=0))]


def _operands(core: fx.Node, region: set[fx.Node]) -> list[fx.Node] | None:
    """The nodes that hold the queries, keys and values."""
    if operator(core) == _FUSED:
        return [argument(core, name) for name in ("query", "key", "value")]
    products = sorted(node for node in region if operator(node) in _PRODUCTS)
    if len(products) != 2 or products[0] not in reachable([core], data_inputs):
        return None
    return [*products[0].all_input_nodes[-2:], products[1].all_input_nodes[-1]]


def _angles(trace: Trace, queries: set[fx.Node]) -> list[fx.Node]:
    """What the queries are multiplied by at each position: the cosines and the sines of rotary positions."""
    factors = [factor for node in sorted(queries) if operator(node) == "mul" for factor in node.all_input_nodes]
    return [factor for factor in factors if factor not in queries and len(trace.shape(factor) or ()) == 4]


def _added_mask(core: fx.Node, region: set[fx.Node]) -> fx.Node | None:
    if operator(core) == _FUSED:
        mask: fx.Node | None = argument(core, "attn_mask")
        return None if mask in region else mask
    scores = before_layout(core.all_input_nodes[0])
    return min(set(scores.all_input_nodes) - region, default=None) if operator(scores) == "add" else None
