"""Working out what lies between a branch's first and last matrix product, by probing it with numbers.

Models spell attention and activations in many ways. Probing needs no list of the spellings.
"""

import torch
from torch import Tensor, fx

from paring.ir.experts import ACTIVATIONS, Neurons
from paring.ir.stack import Heads
from paring.ir.trace import Trace, argument, data_inputs, operator, reachable

_FUSED = "scaled_dot_product_attention"
_PRODUCTS = {"matmul", "bmm", "baddbmm"}
ATTENTION_CORES = {_FUSED, "softmax", "_softmax"}


def find_activation(trace: Trace, expand: fx.Node, mixed: fx.Node) -> Neurons | None:
    """The activation that turns `expand`'s output into `mixed`, tried far beyond its usual range."""
    shape = trace[expand].shape
    if trace[mixed].shape != shape:
        return None
    probe = 100 * torch.linspace(-1, 1, shape.numel()).view(shape) ** 3
    seen = trace.rerun(mixed, {expand: probe})
    errors = {name: float((function(probe) - seen).abs().max()) for name, function in ACTIVATIONS.items()}
    best = min(errors, key=errors.__getitem__)
    return Neurons(best) if errors[best] < 1e-4 else None


def find_heads(
    trace: Trace, expands: list[fx.Node], core: fx.Node, region: set[fx.Node]
) -> tuple[Heads, Tensor] | None:
    """The attention around `core`, and the rows of the stacked `expands` as queries, keys, then values.

    Each output feature is replaced by its own number, which then shows where that feature arrives.
    """
    operands = _operands(core, region)
    if operands is None:
        return None
    ones = {node: torch.ones_like(trace[node]) for node in expands}
    widths = [value.shape[-1] for value in ones.values()]
    numbers = torch.arange(1.0, sum(widths) + 1).split(widths)
    numbered = {node: ones[node] * number for node, number in zip(expands, numbers, strict=True)}
    gains = [trace.rerun(operand, ones) for operand in operands]
    arrived = [trace.rerun(operand, numbered) / gain for operand, gain in zip(operands, gains, strict=True)]
    size = arrived[0].shape[-1]
    if operator(core) == _FUSED:
        scale = (argument(core, "scale") or size**-0.5) * float(gains[0].max() * gains[1].max())
    else:
        scale = float(trace.rerun(core.all_input_nodes[0], ones).max()) / size
        arrived[1] = arrived[1].transpose(-1, -2)
    heads = sum(widths) // (3 * size)
    # Whether heads have an axis of their own or are folded into the batch, the first row's come first.
    first_tokens = [value[..., 0, :].flatten()[: heads * size] for value in arrived]
    order = torch.cat(first_tokens).round().long() - 1
    if not torch.equal(order.sort().values, torch.arange(sum(widths))):
        return None
    return Heads(size, scale), order


def _operands(core: fx.Node, region: set[fx.Node]) -> list[fx.Node] | None:
    """The nodes that hold the queries, keys and values."""
    if operator(core) == _FUSED:
        return [argument(core, name) for name in ("query", "key", "value")]
    products = sorted(node for node in region if operator(node) in _PRODUCTS)
    if len(products) != 2 or products[0] not in reachable([core], data_inputs):
        return None
    return [*products[0].all_input_nodes[-2:], products[1].all_input_nodes[-1]]
