"""Regrouping sums of three terms, so that a residual block or an attention's mask shows in its usual form."""

from itertools import permutations

import torch
from torch import fx

from paring.ir.capture.attention import ATTENTION_CORES
from paring.ir.trace import argument, data_inputs, data_users, operator, reachable


def regroup_sums(graph: fx.Graph) -> None:
    for total in filter(_is_plain_sum, list(graph.nodes)):
        _regroup(graph, total)


def _regroup(graph: fx.Graph, total: fx.Node) -> None:
    """(first + second) + third to (first + third) + second"""
    for inner, third in permutations(total.all_input_nodes):
        for first, second in (
            permutations(inner.all_input_nodes) if _is_plain_sum(inner) and len(inner.users) == 1 else ()
        ):
            if _is_parallel_block(first, second, third) or _are_two_biases(first, third, total):
                with graph.inserting_before(total):
                    total.args = graph.call_function(torch.ops.aten.add.Tensor, (first, third)), second
                graph.erase_node(inner)
                return


def _is_plain_sum(node: fx.Node) -> bool:
    return operator(node) == "add" and len(node.all_input_nodes) == 2 and argument(node, "alpha") == 1


def _is_parallel_block(attention: fx.Node, neurons: fx.Node, stream: fx.Node) -> bool:
    """(attention + neurons) + stream, where both read that stream."""
    downstream = reachable([stream], data_users)
    attends = [
        any(operator(node) in ATTENTION_CORES for node in downstream & reachable([branch], data_inputs))
        for branch in (attention, neurons)
    ]
    return neurons in downstream and attends == [True, False]


def _are_two_biases(bias: fx.Node, mask: fx.Node, total: fx.Node) -> bool:
    """softmax((scores + bias) + mask), where only the scores come from layers."""
    is_read = any(operator(user) in ATTENTION_CORES for user in total.users)
    return is_read and all(operator(node) != "linear" for node in reachable([bias, mask], data_inputs))
