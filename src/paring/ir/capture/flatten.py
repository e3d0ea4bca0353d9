"""An exported program as a bare graph, with one spelling for each thing that Paring looks for."""

import re
import warnings
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from paring.ir.trace import argument, operator

_aten = torch.ops.aten
_END = 2**63 - 1  # of a slice that has none


def flatten(program: ExportedProgram) -> fx.GraphModule:
    """The graph with frozen weights, and without assertions, in-place steps or steps that do nothing."""
    if any(operator(node) not in ("", "detach_") and node.target._schema.is_mutable for node in program.graph.nodes):
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about torch's own insides
            program = program.run_decompositions({})
    module = program.module(check_guards=False)
    root, graph = nn.Module(), fx.Graph()
    copies: dict[fx.Node, Any] = {}
    stored: dict[int, fx.Node] = {}
    for node in module.graph.nodes:
        if node.op == "get_attr":
            value = fx.graph_module._get_attr(module, node.target)
            if id(value) not in stored:
                name = re.sub(r"^(model\.)+", "", node.target)
                key = "stored_" + re.sub(r"\W", "_", name)
                if isinstance(value, Tensor):
                    root.register_buffer(key, value.detach())
                else:
                    root.add_module(key, value)
                stored[id(value)] = graph.get_attr(key)
                stored[id(value)].meta["name"] = name.removesuffix(".weight")
            copies[node] = stored[id(value)]
        elif node.op == "output":
            outputs = tuple(copies[output] for output in node.args[0])
            graph.output(outputs if outputs[1:] else outputs[0])
        elif _does_nothing(node):
            copies[node] = copies[node.all_input_nodes[0]]
        elif operands := _as_linear(node):
            source, weight, bias = (operand and copies[operand] for operand in operands)
            transposed = graph.call_function(_aten.t.default, (weight,))
            copies[node] = graph.call_function(_aten.linear.default, (source, transposed, bias))
        elif not operator(node).startswith(("_assert", "sym_constrain")):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
            if node.target == _aten.view.default:  # Paring's parts lay their outputs out in their own way
                copies[node].target = _aten.reshape.default
            if operator(node) == "scaled_dot_product_attention":
                _share_heads(node, copies)
    return fx.GraphModule(root, graph)


def _share_heads(attention: fx.Node, copies: dict[fx.Node, Any]) -> None:
    """Where each head of keys and values is repeated for several heads of queries, have attention share it."""
    for position, name in enumerate(("key", "value"), 1):
        steps = [argument(attention, name)]
        while operator(steps[-1]) in ("reshape", "_unsafe_view", "clone", "expand", "slice"):
            steps.append(steps[-1].all_input_nodes[0])
        repeats = any(operator(step) == "expand" for step in steps) and operator(steps[-1]) == "unsqueeze"
        if repeats and steps[-1].args[1] == 2 and (source := steps[-1].all_input_nodes[0]).meta["val"].ndim == 4:
            copies[attention].update_arg(position, copies[source])
            copies[attention].update_kwarg("enable_gqa", True)
            for unused in dict.fromkeys(map(copies.__getitem__, steps)):
                if not unused.users:
                    unused.graph.erase_node(unused)


def _does_nothing(node: fx.Node) -> bool:
    match operator(node):
        case "detach_":
            return True
        case "dropout":
            return not argument(node, "train")
        case "slice":
            start, end, step = (argument(node, name) for name in ("start", "end", "step"))
            return start in (0, None) and end in (_END, None) and step == 1
        case "to":
            return bool(node.meta["val"].dtype == node.all_input_nodes[0].meta["val"].dtype)
    return False


def _as_linear(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node | None] | None:
    """The input, weight (inputs, outputs) and bias of a layer that is spelled `x @ w`."""
    if operator(node) == "addmm" and not node.kwargs and node.args[0].meta["val"].ndim == 1:  # type: ignore[union-attr]
        bias, source, weight = node.all_input_nodes
    elif operator(node) in ("matmul", "mm") and len(node.all_input_nodes) == 2:
        bias, (source, weight) = None, node.all_input_nodes
    else:
        return None
    return (source, weight, bias) if weight.op == "get_attr" and weight.meta["val"].ndim == 2 else None
