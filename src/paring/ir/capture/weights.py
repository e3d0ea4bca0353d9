"""Reading linear layers and norms out of a captured graph."""

from typing import NamedTuple

import torch
from torch import fx, nn

from paring.ir.layers import Linear, Norm, RmsNorm
from paring.ir.trace import Trace, argument, data_inputs, operator, reachable, same_values


class FoundNorm(NamedTuple):
    norm: Norm
    source: fx.Node


def is_constant(node: fx.Node) -> bool:
    return all(origin.op != "placeholder" for origin in reachable([node], lambda other: other.all_input_nodes))


def has_fixed_values(node: fx.Node) -> bool:
    """Only its size may follow the input."""
    return all(origin.op != "placeholder" for origin in reachable([node], data_inputs))


def is_linear(node: fx.Node) -> bool:
    """A matrix product with fixed weights."""
    return operator(node) == "linear" and all(map(is_constant, node.all_input_nodes[1:])) and bool(weight_origins(node))


def weight_origins(node: fx.Node) -> list[fx.Node]:
    """The stored tensors that a layer's or a lookup's weight comes from."""
    return sorted(origin for origin in reachable([argument(node, "weight")], data_inputs) if origin.op == "get_attr")


def read_linear(trace: Trace, *nodes: fx.Node) -> Linear:
    """These layers as one, with their outputs in a row."""
    layers = [
        Linear(trace[argument(node, "weight")], (bias := argument(node, "bias")) and trace[bias]) for node in nodes
    ]
    if len(layers) == 1:
        return layers[0]
    return Linear(torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers]))


def find_norm(trace: Trace, node: fx.Node) -> FoundNorm | None:
    """The norm over the last axis that ends in this node, if there is one."""
    name = operator(node)
    if name not in ("layer_norm", "rms_norm"):
        return _spelled_out_rms_norm(trace, node)
    shape = argument(node, "normalized_shape")
    if len(shape) != 1 or not all(map(is_constant, node.all_input_nodes[1:])):
        return None
    eps = argument(node, "eps") or torch.finfo(torch.float32).eps
    norm = (nn.LayerNorm if name == "layer_norm" else RmsNorm)(shape[0], eps)
    for parameter_name, parameter in norm.named_parameters():
        if (stored := argument(node, parameter_name)) is not None:
            parameter.data.copy_(trace[stored])
    return FoundNorm(norm, node.all_input_nodes[0])


def _spelled_out_rms_norm(trace: Trace, node: fx.Node) -> FoundNorm | None:
    """gain x (x x rsqrt(mean(x^2) + eps))"""
    if operator(node) != "mul" or len(node.all_input_nodes) != 2:
        return None
    normed, gain = sorted(node.all_input_nodes, key=lambda factor: operator(factor) != "mul")
    if operator(normed) != "mul" or operator(root := normed.all_input_nodes[-1]) != "rsqrt" or not is_constant(gain):
        return None
    source, eps = normed.all_input_nodes[0], root.all_input_nodes[0].args[-1]
    if not isinstance(eps, float) or (shape := trace.shape(source)) is None or trace.shape(gain) != shape[-1:]:
        return None
    norm = RmsNorm(shape[-1], eps)
    norm.weight.data.copy_(trace[gain])
    return FoundNorm(norm, source) if same_values(norm(trace[source]), trace[node]) else None
