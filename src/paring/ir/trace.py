"""The values that flow through a graph on one example, and questions asked by replacing some of them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

_LAYOUT = {"view", "reshape", "_unsafe_view", "transpose", "permute", "contiguous", "clone", "unflatten", "type_as"}


def operator(node: fx.Node) -> str:
    """The ATen operator's name without its overload, such as "add"; empty for any other node."""
    return node.target._opname if isinstance(node.target, torch._ops.OpOverload) else ""


def argument(node: fx.Node, name: str) -> Any:
    """An ATen operator's argument by its name in the schema, however it was passed."""
    assert isinstance(node.target, torch._ops.OpOverload)
    for index, declared in enumerate(node.target._schema.arguments):
        if declared.name == name:
            return node.args[index] if index < len(node.args) else node.kwargs.get(name, declared.default_value)
    raise KeyError(name)


def before_layout(node: fx.Node) -> fx.Node:
    """The node whose values this one merely rearranges."""
    while operator(node) in _LAYOUT:
        node = node.all_input_nodes[0]
    return node


def data_inputs(node: fx.Node) -> list[fx.Node]:
    """The inputs whose values matter, not just their shapes."""
    return [] if operator(node) == "sym_size" else node.all_input_nodes


def data_users(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if operator(user) != "sym_size"]


def reachable(starts: Iterable[fx.Node], step: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    """The starting nodes, and all that repeated steps lead to."""
    seen = set(starts)
    pending = list(seen)
    while pending:
        fresh = set(step(pending.pop())) - seen
        seen |= fresh
        pending.extend(fresh)
    return seen


class Trace:
    """Every node's value on one example."""

    def __init__(self, module: fx.GraphModule, example: Iterable[Tensor]) -> None:
        self._interpreter = fx.Interpreter(module, garbage_collect_values=False)
        self._interpreter.run(*example)
        self._values = dict(self._interpreter.env)

    def __getitem__(self, node: fx.Node) -> Any:
        return self._values[node]

    def shape(self, node: fx.Node) -> torch.Size | None:
        """None for what isn't a tensor, or was added to the graph since."""
        return getattr(self._values.get(node), "shape", None)

    def rerun(
        self, wanted: fx.Node, replaced: dict[fx.Node, Tensor], skipped: Mapping[fx.Node, fx.Node] | None = None
    ) -> Tensor:
        """The value of `wanted` if the `replaced` nodes had given these values, and the `skipped` ones another's."""
        needed = reachable([wanted], lambda node: [] if node in replaced else data_inputs(node))
        stale = reachable(replaced.keys() & needed, lambda node: needed.intersection(data_users(node)))
        values = self._interpreter.env = self._values | replaced
        for node in sorted(stale - replaced.keys()):
            values[node] = values[skipped[node]] if skipped and node in skipped else self._interpreter.run_node(node)
        return values[wanted]


def same_values(actual: Tensor, expected: Tensor) -> bool:
    """Equal up to float32 rounding, judged against the size of the values as a whole."""
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).abs().max() <= 1e-3 * expected.abs().max() + 1e-6)
