"""A captured model: the one object that is pruned, quantized, trained and exported."""

import copy
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from paring.graph.embeddings import Embeddings
from paring.graph.integers import INTEGER_PARTS
from paring.graph.stack import Stack, Sublayer
from paring.runtime.prompts import cache_inputs

_Part = TypeVar("_Part", bound=nn.Module)


class Network(nn.Module):
    """A graph of ATen operators, in which the parts that Paring understands are modules.

    Only those parts ever change. `untouched` says, a line each, what was left as it is.
    """

    def __init__(self, body: fx.GraphModule, example: dict[str, Tensor], untouched: list[str]) -> None:
        super().__init__()
        self.body = body
        self.input_names = list(example)
        self.caches = {name: example[name][0, :, :0].shape for name in cache_inputs(example)}
        self.untouched = untouched

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        """The first output. A language model's cache may be left out, and is then empty."""
        given = dict(zip(self.input_names, inputs, strict=False)) | named
        first = given[self.input_names[0]]
        empty = {
            name: first.new_empty((len(first), *shape), dtype=torch.float32) for name, shape in self.caches.items()
        }
        outputs = self.body(*map((empty | given).__getitem__, self.input_names))
        return outputs[0] if self.caches else outputs

    def find(self, kind: type[_Part]) -> dict[str, _Part]:
        """Every part of this kind, by its path."""
        return {path: part for path, part in self.named_modules() if isinstance(part, kind)}

    def sublayers(self) -> Iterator[tuple[Sublayer, bool]]:
        """Each sublayer, and whether its output is for first tokens only."""
        for stack in self.find(Stack).values():
            for index, layer in enumerate(stack.sublayers):
                yield layer, index >= stack.narrows_at

    def embeddings(self) -> dict[Stack, Embeddings]:
        """The stacks that read embeddings directly, which nothing else reads."""
        parts = {node: self.body.get_submodule(node.target) for node in self.body.graph.find_nodes(op="call_module")}
        return {
            stack: source
            for node, stack in parts.items()
            if isinstance(stack, Stack) and isinstance(source := parts.get(node.args[0]), Embeddings)
        }

    @property
    def device(self) -> torch.device:
        return next(iter(self.state_dict().values()), torch.empty(0)).device

    def copy(self, sharing: "Network | None" = None) -> "Network":
        """A copy with weights of its own, but for those of `sharing`. Buffers never change, so they are shared."""
        shared = (*self.buffers(), *(sharing.parameters() if sharing else ()))
        return copy.deepcopy(self, {id(tensor): tensor for tensor in shared})

    def to_float(self) -> "Network":
        """A copy in which each integer part is the float one with the same values."""
        network = self.copy()
        for path, part in network.find(nn.Module).items():
            if isinstance(part, INTEGER_PARTS):
                network.set_submodule(path, part.to_float())
        return network

    def _apply(self, fn: Any, recurse: bool = True) -> "Network":
        """Follow `to()` and its kin in the graph too, where operators that make tensors name a device."""
        super()._apply(fn, recurse)
        device = self.device
        for node in self.body.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda value: device if isinstance(value, torch.device) else value
            )
        self.body.recompile()
        return self
