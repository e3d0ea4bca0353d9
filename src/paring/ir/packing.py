"""The tokens of a batch as one list without padding, and what travels with them through a stack."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

# CPU matrix kernels are compiled for each shape, so token counts are rounded up to a few shapes.
_TOKEN_MULTIPLE = 64


@dataclass(frozen=True)
class Packing:
    """The map between a padded batch (rows, length) and the list of its real tokens."""

    mask: Tensor  # (rows, length), true on real tokens
    tokens: Tensor  # each packed token's position in the flattened batch; repeats fill it up past `count`
    slots: Tensor  # (rows, length), each position's packed token; padding borrows a neighbour
    count: int
    side: Mapping[str, Tensor]  # the stack's other inputs: masks, rotary angles, caches, an encoder's output
    best: dict[str, Tensor | None] = field(default_factory=dict)  # by a sublayer's name, each token's best expert
    new_cache: list[Tensor] | None = None  # collects keys and values, if the caller wants them

    @classmethod
    def of(cls, mask: Tensor, side: Mapping[str, Tensor] | None = None) -> "Packing":
        tokens = mask.flatten().nonzero()[:, 0]
        count = len(tokens)
        filled = torch.arange(count + -count % _TOKEN_MULTIPLE, device=mask.device) % count
        slots = (mask.flatten().cumsum(0) - 1).clamp(min=0).view(mask.shape)
        return cls(mask, tokens[filled], slots, count, side or {})

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.tokens)

    def pad(self, packed: Tensor) -> Tensor:
        return packed.index_select(0, self.slots.flatten()).unflatten(0, self.slots.shape)

    def first(self, packed: Tensor) -> Tensor:
        return packed.index_select(0, self.slots[:, 0])


class Flow(NamedTuple):
    """The residual stream between two sublayers."""

    values: Tensor
    packing: Packing
