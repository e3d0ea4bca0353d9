"""A captured model: the one object that is pruned, quantized, trained and exported."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from paring.ir.channels import ChannelGroup, Coupling, keep_channels
from paring.ir.embeddings import Embeddings
from paring.ir.layers import EmbeddingTable, Linear
from paring.ir.quantized import QUANTIZED_PARTS
from paring.ir.recording import recording
from paring.ir.stack import Stack
from paring.ir.sublayer import Sublayer
from paring.ir.trace import operator
from paring.serve.prompts import cache_inputs
from paring.serve.session import Feed
from paring.tasks.outputs import Outputs
from paring.tasks.task import model_inputs

Batch = dict[str, Tensor]
_Part = TypeVar("_Part", bound=nn.Module)


def to_batch(feed: Feed, device: torch.device | None = None) -> Batch:
    return {name: torch.tensor(array, device=device) for name, array in model_inputs(feed).items()}


class Network(nn.Module):
    """A graph of ATen operators, in which the parts that Paring understands are modules.

    Only those parts ever change. `untouched` says, a line each, what was left as it is.
    """

    def __init__(self, body: fx.GraphModule, example: dict[str, Tensor], untouched: list[str]) -> None:
        super().__init__()
        self.body = body
        self.input_names = list(example)
        self._empty_caches = {name: example[name][0, :, :0].shape for name in cache_inputs(example)}
        self.untouched = untouched
        self.outputs: Outputs | None = None
        self.coupling = Coupling()

    def forward(self, *inputs: Any, **named: Tensor) -> Tensor:
        """The logits, or several outputs joined. A language model's cache may be left out, and is then empty."""
        given = self.named(*inputs, **named)
        first = given[self.input_names[0]]
        empty = {
            name: first.new_empty((len(first), *shape), dtype=torch.float32)
            for name, shape in self._empty_caches.items()
            if name not in given or not given[name].shape[2]  # an empty one may be a teacher's, of another shape
        }
        outputs = self.body(*map((given | empty).__getitem__, self.input_names))
        return outputs[0] if isinstance(outputs, tuple) else outputs

    def named(self, *inputs: Any, **named: Tensor) -> dict[str, Tensor]:
        """The arguments of a call, by the names of its inputs."""
        if inputs and isinstance(inputs[0], Mapping):
            inputs = tuple(inputs[0][name.rpartition(".")[2]] for name in self.input_names)
        return dict(zip(self.input_names, tree_leaves(inputs), strict=False)) | named

    def find(self, kind: type[_Part]) -> dict[str, _Part]:
        """Every part of this kind, by its path."""
        return {path: part for path, part in self.named_modules() if isinstance(part, kind)}

    def sublayers(self) -> Iterator[tuple[Sublayer, bool]]:
        """Each sublayer, and whether its output is for first tokens only."""
        for stack in self.find(Stack).values():
            for index, sublayer in enumerate(stack.sublayers):
                yield sublayer, index >= stack.first_only_from

    def drop_readouts(self) -> None:
        for sublayer, _ in self.sublayers():
            sublayer.readout = None

    @property
    def channels(self) -> dict[str, int]:
        """How many each channel group has now."""
        return self.body.meta.get("channels", {})

    def channel_groups(self) -> list[ChannelGroup]:
        """Those that can be cut."""
        return [ChannelGroup(name, self.channels[name] // rule[0], *rule) for name, rule in self.coupling.free.items()]

    def resize_channel_groups(self, channels: Mapping[str, int]) -> None:
        """Leave these channel groups with as many channels, whichever they are."""
        kept = {
            group.name: group.first_channels(channels[group.name])
            for group in self.channel_groups()
            if channels.get(group.name, group.units * group.size) != group.units * group.size
        }
        if kept:
            keep_channels(self.body, self.coupling, kept)

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(part, QUANTIZED_PARTS) for part in self.modules())

    @property
    def has_attention(self) -> bool:
        is_loose = any(operator(node) == "scaled_dot_product_attention" for node in self.body.graph.nodes)
        return is_loose or any(self.sublayers())

    def word_table(self, vocabulary: int) -> Tensor | None:
        """(vocabulary, width): the float embedding table that has an entry for each token, if there is one."""
        tables = [table.weight for table in self.find(EmbeddingTable).values() if len(table.weight) >= vocabulary]
        return min(tables, key=len)[:vocabulary] if tables else None

    def ties(self) -> dict[str, str]:
        """The float tables that are also a layer's weight, and that layer."""
        return {
            path: other
            for path, table in self.find(EmbeddingTable).items()
            for other, layer in self.find(Linear).items()
            if torch.equal(table.weight, layer.weight)
        }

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
        shared = (self.coupling, *self.buffers(), *(sharing.parameters() if sharing else ()))
        return copy.deepcopy(self, {id(tensor): tensor for tensor in shared})

    def to_float(self) -> "Network":
        """A copy in which each integer part is the float one with the same values."""
        network = self.copy()
        for path, part in network.find(nn.Module).items():
            if isinstance(part, QUANTIZED_PARTS):
                network.set_submodule(path, part.to_float())
        return network

    def _apply(self, fn: Any, recurse: bool = True) -> "Network":
        """Follow `to()` and its kin in the graph too, where operators that make tensors name a device."""
        super()._apply(fn, recurse)
        device = fn(torch.empty(0, device=self.device)).device
        for node in self.body.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda value: device if isinstance(value, torch.device) else value
            )
        self.body.recompile()
        return self


class Whole(nn.Module):
    """A network with several outputs, which returns them as the original did."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Any, **named: Tensor) -> Any:
        assert self.network.outputs
        with recording({"body": self.network.body}) as calls:
            self.network(*inputs, **named)
        outputs = calls["body"].output
        return self.network.outputs.held(outputs[1:] if isinstance(outputs, tuple) else [outputs])


def for_the_user(network: Network) -> nn.Module:
    return (Whole(network) if network.outputs and network.outputs.holder != "tensor" else network).eval()
