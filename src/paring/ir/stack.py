"""A run of residual attention and feed-forward sublayers, computed on real tokens only."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from paring.ir.experts import Experts, Neurons
from paring.ir.layers import Linear, Readout

# CPU matrix kernels are compiled for each shape, so token counts are rounded up to a few shapes.
_TOKEN_MULTIPLE = 64
# Up to this length, plain layers beat torch's fused attention on a CPU, most of all in the backward pass.
_SHORT_LENGTH = 128


@dataclass(frozen=True)
class Packing:
    """The map between a padded batch (rows, length) and the list of its real tokens."""

    mask: Tensor  # (rows, length), true on real tokens
    tokens: Tensor  # each packed token's place in the flattened batch; repeats fill it up past `count`
    slots: Tensor  # (rows, length), each place's packed token; padding borrows a neighbour
    count: int
    best: dict[str, Tensor] = field(default_factory=dict)  # by a layer's name, each token's best expert in it

    @classmethod
    def of(cls, mask: Tensor) -> "Packing":
        tokens = mask.flatten().nonzero()[:, 0]
        count = len(tokens)
        filled = torch.arange(count + -count % _TOKEN_MULTIPLE, device=mask.device) % count
        slots = (mask.flatten().cumsum(0) - 1).clamp(min=0).view(mask.shape)
        return cls(mask, tokens[filled], slots, count)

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


@dataclass(frozen=True)
class Heads:
    """Self-attention. The projection before it holds all queries, then all keys, then all values."""

    size: int
    scale: float

    def __call__(self, projected: Tensor, packing: Packing, first_only: bool) -> Tensor:
        """(tokens, 3 x width) to (tokens, width), or to (rows, width) for first tokens only."""
        query, key, value = packing.pad(projected).unflatten(2, (3, -1, self.size)).permute(2, 0, 3, 1, 4)
        query, real = query[:, :, :1] if first_only else query, packing.mask[:, None, None, :]
        if projected.is_cpu and key.shape[2] <= _SHORT_LENGTH:
            with torch.autocast("cpu", enabled=False):
                scores = (query.float() @ key.float().mT * self.scale).masked_fill(~real, -1e30)
                context = (scores.softmax(-1) @ value.float()).to(projected.dtype)
        else:
            context = functional.scaled_dot_product_attention(query, key, value, real, scale=self.scale)
        context = context.transpose(1, 2).flatten(2)
        return context[:, 0] if first_only else packing.pack(context)


class Sublayer(nn.Module):
    """x + project(mixer(expand(x))), with a norm before the branch or after the sum.

    Its units are heads or neurons. With none left, the branch is only `project`'s bias.
    """

    def __init__(
        self,
        name: str,
        expand: Linear,
        mixer: Heads | Neurons,
        project: Linear,
        *,
        norm_before: nn.LayerNorm | None,
        norm_after: nn.LayerNorm | None,
    ) -> None:
        super().__init__()
        self.name = name
        self.expand = expand
        self.mixer = mixer
        self.project = project
        self.norm_before = norm_before
        self.norm_after = norm_after
        self.readout: Readout | None = None
        self.experts: Experts | None = None

    @property
    def attends(self) -> bool:
        return isinstance(self.mixer, Heads)

    @property
    def units(self) -> int:
        return self.project.weight.shape[1] // self.mixer.size

    @property
    def width(self) -> int:
        return self.project.weight.shape[0]

    def resize(self, units: int, width: int) -> None:
        """Take this shape, with blank weights."""
        inner = units * self.mixer.size
        zeros = self.project.weight.new_zeros
        self.expand = Linear(zeros(inner * (3 if self.attends else 1), width))
        self.project = Linear(zeros(width, inner))
        self.norm_before, self.norm_after = (
            norm and nn.LayerNorm(width, norm.eps) for norm in (self.norm_before, self.norm_after)
        )

    def forward(self, stream: Tensor, packing: Packing, narrow: bool) -> Tensor:
        """(tokens, width) to the same; to (rows, width), each row's first token, if `narrow`."""
        branch: Tensor = self.project.bias
        if self.units:
            normed = self.norm_before(stream) if self.norm_before else stream
            if self.experts:
                previous = packing.best.get(self.experts.routing.follows or "")
                branch, packing.best[self.name] = self.experts(normed, self.expand, self.project, previous)
            else:
                branch = self.project(self.mixer(self.expand(normed), packing, narrow))
        stream = (packing.first(stream) if narrow else stream) + branch.to(stream.dtype)
        return self.norm_after(stream) if self.norm_after else stream


class Stack(nn.Module):
    """Sublayers in a row. If only the first token is read afterwards, the last ones compute only that."""

    def __init__(self, sublayers: list[Sublayer], *, first_only: bool, mask_marks_padding: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(sublayers)
        self.first_only = first_only
        self.mask_marks_padding = mask_marks_padding
        # Into and out of a residual stream that is narrower than the model around it. Embeddings can take
        # the entry over.
        self.entry: Linear | None = None
        self.exit: Linear | None = None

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

    def forward(self, padded: Tensor, mask: Tensor | None = None) -> Tensor:
        """(rows, length, width) to the same, or to (rows, 1, width). Padded places hold no meaning."""
        flow = self.enter(padded, mask)
        for index in range(len(self.layers)):
            flow = self.step(flow, index)
        return self.leave(flow)

    def enter(self, padded: Tensor, mask: Tensor | None = None) -> Flow:
        if mask is None:
            real = padded.new_ones(padded.shape[:2], dtype=torch.bool)
        else:
            real = mask.reshape(padded.shape[:2]).bool() ^ self.mask_marks_padding
        packing = Packing.of(real)
        stream = self.entry(packing.pack(padded)) if self.entry else packing.pack(padded)
        if torch.is_grad_enabled() and torch.is_autocast_enabled(stream.device.type):
            stream = stream.to(torch.get_autocast_dtype(stream.device.type))  # half the memory traffic
        return Flow(stream, packing)

    def step(self, flow: Flow, index: int) -> Flow:
        return Flow(self.layers[index](*flow, index == self.first_only_from), flow.packing)

    def leave(self, flow: Flow) -> Tensor:
        stream = (self.exit(flow.values) if self.exit else flow.values).float()
        return stream[:, None] if self.first_only_from < len(self.layers) else flow.packing.pad(stream)
