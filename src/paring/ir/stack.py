"""A run of residual sublayers, computed on real tokens only."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from paring.ir.attention import Attention
from paring.ir.layers import Linear
from paring.ir.packing import Flow, Packing
from paring.ir.sublayer import Sublayer


@dataclass(frozen=True)
class Padding:
    """The input of a stack that tells real tokens from padding."""

    name: str
    marks_padding: bool = False


class Stack(nn.Module):
    """Sublayers in a row. If only the first token is read afterwards, the last ones compute only that."""

    def __init__(self, sublayers: Sequence[Sublayer], padding: Padding | None, first_only: bool = False) -> None:
        super().__init__()
        self.layers = nn.ModuleList(sublayers)
        self.padding, self.first_only = padding, first_only
        # Into and out of a residual stream that is narrower than the model around it. Embeddings can take
        # the entry over.
        self.entry: Linear | None = None
        self.exit: Linear | None = None
        attentions = [sublayer.mixer for sublayer in sublayers if isinstance(sublayer.mixer, Attention)]
        names = [name for attention in attentions for name in attention.side.names]
        self.side_names = list(dict.fromkeys([padding.name, *names] if padding else names))
        self.returns_cache = any(attention.returns_cache for attention in attentions)

    @property
    def width(self) -> int:
        return self.sublayers[0].width

    @property
    def outer_width(self) -> int:
        return len(self.exit.weight) if self.exit else self.width

    @property
    def sublayers(self) -> list[Sublayer]:
        return [sublayer for sublayer in self.layers if isinstance(sublayer, Sublayer)]

    @property
    def first_only_from(self) -> int:
        """The sublayer from which on only first tokens are computed; past the end if there is none."""
        mixing = [index for index, sublayer in enumerate(self.sublayers) if sublayer.attends and sublayer.units]
        return mixing[-1] if self.first_only and mixing else len(self.layers)

    def forward(self, padded: Tensor, *side: Tensor) -> Tensor | tuple[Tensor, ...]:
        """(rows, length, width) to the same, or to (rows, 1, width); and the new cache, if it returns one.

        `side` are the inputs in `side_names`. Padded positions of the result hold no meaning.
        """
        values, packing = self.enter(padded, *side)
        flow = Flow(values, replace(packing, new_cache=[]) if self.returns_cache else packing)
        for index in range(len(self.layers)):
            flow = self.step(flow, index)
        return self.leave(flow)

    def enter(self, padded: Tensor, *side: Tensor) -> Flow:
        named = dict(zip(self.side_names, side, strict=True))
        real = padded.new_ones(padded.shape[:2], dtype=torch.bool)
        if self.padding:
            real = named[self.padding.name].reshape(real.shape).bool() ^ self.padding.marks_padding
        packing = Packing.of(real, named)
        stream = self.entry(packing.pack(padded)) if self.entry else packing.pack(padded)
        if torch.is_grad_enabled() and torch.is_autocast_enabled(stream.device.type):
            stream = stream.to(torch.get_autocast_dtype(stream.device.type))  # half the memory traffic
        return Flow(stream, packing)

    def step(self, flow: Flow, index: int) -> Flow:
        return Flow(self.layers[index](*flow, index == self.first_only_from), flow.packing)

    def leave(self, flow: Flow) -> Tensor | tuple[Tensor, ...]:
        stream = (self.exit(flow.values) if self.exit else flow.values).float()
        padded = stream[:, None] if self.first_only_from < len(self.layers) else flow.packing.pad(stream)
        return (padded, *(flow.packing.new_cache or ())) if self.returns_cache else padded
