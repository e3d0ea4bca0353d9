"""The parts of a decoder that lie between its layers, and how they are found.

For one token, calling an operator costs more than its work, so each part becomes as few as it can.
"""

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from paring.ir.capture.single_layers import replace
from paring.ir.capture.sublayers import is_constant
from paring.ir.trace import Trace, argument, operator, same_values


class Attention(nn.Module):
    """Masked attention in which `sharing` query heads read each head of keys and values, without copies of it."""

    def __init__(self, heads: int, sharing: int, size: int, scale: float) -> None:
        super().__init__()
        self.heads, self.sharing, self.size, self.scale = heads, sharing, size, scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """All are (rows, heads, length, size). The mask is (rows, 1, queries, keys), true where a key is seen."""
        # Told that a mask is just causal, torch skips half of the work.
        causal = mask.shape[2] == mask.shape[3] and torch.equal(mask, torch.ones_like(mask).tril())
        return functional.scaled_dot_product_attention(
            query, key, value, None if causal else mask, is_causal=causal, scale=self.scale, enable_gqa=True
        )


class RmsNorm(nn.Module):
    gain: Tensor

    def __init__(self, gain: Tensor, eps: float) -> None:
        super().__init__()
        self.register_buffer("gain", gain)
        self.eps = eps

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.rms_norm(inputs, self.gain.shape, self.gain.to(inputs.dtype), self.eps)


class Rotary(nn.Module):
    """Turns each pair (channel i, channel i + size / 2) of (rows, heads, length, size) by an angle."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, inputs: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`cos` and `sin` are (rows, 1, length, size), and only their first half counts."""
        (first, second), cos, sin = inputs.chunk(2, -1), cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def lift_decoding(body: fx.GraphModule, trace: Trace) -> None:
    """A find counts only if the part gives the same values. The last come first, while all values are known."""
    for node in reversed(list(body.graph.nodes)):
        for find in (_attention, _rms_norm, _rotary):
            part, inputs = find(trace, node) or (None, ())
            if part and same_values(part(*(trace[it] for it in inputs)), trace[node]):
                replace(body, node, f"{type(part).__name__.lower()}_{node.name}", part, inputs)


_Find = tuple[nn.Module, tuple[fx.Node, ...]] | None


def _attention(trace: Trace, node: fx.Node) -> _Find:
    """Attention under a mask of yes and no. It would otherwise copy the whole cache for each token."""
    if operator(node) != "scaled_dot_product_attention" or not (mask := argument(node, "attn_mask")):
        return None
    query, key, value = (argument(node, name) for name in ("query", "key", "value"))
    key, value = _before_repeating(trace, key), _before_repeating(trace, value)
    (rows, heads, length, size), keys = trace[query].shape, trace[key].shape
    if trace[mask].dtype != torch.bool or (trace[mask].shape, trace[value].shape) != ((rows, 1, length, keys[2]), keys):
        return None
    return Attention(heads, heads // keys[1], size, argument(node, "scale") or size**-0.5), (query, key, value, mask)


def _before_repeating(trace: Trace, node: fx.Node) -> fx.Node:
    """The node of which this one repeats each head, or else itself."""
    source = node
    while operator(source) in ("reshape", "expand", "unsqueeze", "slice", "clone", "_unsafe_view"):
        source = source.all_input_nodes[0]
    few, many = trace[source], trace[node]
    repeats = few.ndim == 4 and torch.equal(few.repeat_interleave(many.shape[1] // few.shape[1], 1), many)
    return source if repeats else node


def _rms_norm(trace: Trace, node: fx.Node) -> _Find:
    """gain x (x x rsqrt(mean(x^2) + eps))"""
    if operator(node) != "mul" or len(node.all_input_nodes) != 2:
        return None
    normed, gain = sorted(node.all_input_nodes, key=lambda it: operator(it) != "mul")
    if operator(normed) != "mul" or operator(root := normed.all_input_nodes[-1]) != "rsqrt" or not is_constant(gain):
        return None
    source, eps = normed.all_input_nodes[0], root.all_input_nodes[0].args[-1]
    fits = trace[gain].shape == trace[source].shape[-1:]
    return (RmsNorm(trace[gain], eps), (source,)) if fits and isinstance(eps, float) else None


def _rotary(trace: Trace, node: fx.Node) -> _Find:
    """x x cos + turned(x) x sin"""
    terms = node.all_input_nodes
    if operator(node) != "add" or [(operator(it), len(it.all_input_nodes)) for it in terms] != [("mul", 2)] * 2:
        return None
    (source, cos), (_, sin) = (term.all_input_nodes for term in terms)
    if (shape := trace.shape(source)) is None or len(shape) != 4 or shape[3] % 2:
        return None
    fits = trace.shape(cos) == trace.shape(sin) == (shape[0], 1, *shape[2:])
    return (Rotary(shape[3]), (source, cos, sin)) if fits else None
