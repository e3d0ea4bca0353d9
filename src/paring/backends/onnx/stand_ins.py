"""What takes the place of Paring's modules while torch exports the graph around them: only their shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple

import onnx_ir as ir
import torch
from torch import Tensor, nn

from paring.ir.attention import Attention
from paring.ir.embeddings import Embeddings
from paring.ir.layers import Convolution, EmbeddingTable, Linear
from paring.ir.stack import Stack
from paring.ir.sublayer import FeedForward

STAND_IN_DOMAIN = "paring"


class StandIn(nn.Module):
    def __init__(self, name: str, part: nn.Module) -> None:
        super().__init__()
        self.name = name
        self.__dict__["part"] = part  # not a child, so that its weights stay out of the skeleton

    def forward(self, *inputs: Tensor) -> Sequence[Tensor] | Tensor:
        part, shape = self.__dict__["part"], list(inputs[0].shape)
        if isinstance(part, EmbeddingTable):
            shape.append(part.weight.shape[1])
        elif isinstance(part, Linear):
            shape[-1] = len(part.weight)
        elif isinstance(part, FeedForward):
            shape[-1] = len(part.project.weight) + part.hands_on
        elif isinstance(part, Convolution):
            axes = zip(shape[2:], part.weight.shape[2:], *astuple(part.form)[:3], strict=True)
            sizes = [(size + 2 * pad - gap * (reach - 1) - 1) // stride + 1 for size, reach, stride, pad, gap in axes]
            shape[1:] = len(part.weight), *sizes
        elif isinstance(part, Embeddings):
            shape = [*torch.broadcast_shapes(*(ids.shape for ids in inputs)), part.width]
        elif isinstance(part, Stack):
            shape[1:] = 1 if part.first_only_from < len(part.layers) else shape[1], part.outer_width
        shapes = [shape, *(_cache_shapes(part, inputs) if isinstance(part, Stack) else ())]
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{STAND_IN_DOMAIN}::Part",
            inputs,
            {"name": self.name},
            dtypes=[torch.float32] * len(shapes),
            shapes=shapes,
            version=1,
        )
        return outputs if len(outputs) > 1 else outputs[0]


def _caching(stack: Stack) -> Iterator[tuple[Attention, int]]:
    """The attentions that return their keys and values, each with its heads of those."""
    for sublayer in stack.sublayers:
        if isinstance(sublayer.mixer, Attention) and sublayer.mixer.returns_cache:
            yield sublayer.mixer, sublayer.units


def _cache_shapes(stack: Stack, inputs: Sequence[Tensor]) -> Iterator[list[int]]:
    side = dict(zip(stack.side_names, inputs[1:], strict=True))
    for attention, heads in _caching(stack):
        rows, length = (side[attention.side.memory] if attention.side.memory else inputs[0]).shape[:2]
        length += side[attention.side.past_key].shape[2] if attention.side.past_key else 0
        yield from [[rows, heads, length, attention.head_size]] * 2


def set_cache_heads(stack: Stack, inputs: list[ir.Value], new_cache: list[ir.Value]) -> None:
    """The skeleton has the original's."""
    side = dict(zip(stack.side_names, inputs[1:], strict=True))
    for index, (attention, heads) in enumerate(_caching(stack)):
        pasts = [side[name] for name in (attention.side.past_key, attention.side.past_value) if name]
        for value in (*pasts, *new_cache[2 * index : 2 * index + 2]):
            assert value.shape is not None
            value.shape = ir.Shape([value.shape[0], heads, *value.shape[2:]])
