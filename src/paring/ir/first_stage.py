"""The first stage of a cascade for texts: word vectors, a few convolutions over them, and pooling."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from paring.ir.quantized import QuantizedEmbedding
from paring.serve.cascade import FirstStageSizes

UNPOOLED = -1e4  # what padding counts as in a maximum


class FirstStage(nn.Module):
    """Layer n mixes each token with those 2^n positions before and after it. The last also reads the text's mean."""

    def __init__(self, sizes: FirstStageSizes) -> None:
        super().__init__()
        self.sizes, width = sizes, sizes.width
        blank = torch.zeros(sizes.vocabulary, width, dtype=torch.int8), torch.zeros(sizes.vocabulary, 1)
        self.words: nn.Module = QuantizedEmbedding(*blank, torch.zeros(width), bits=8)
        self.sides = nn.Parameter(torch.zeros(2, width)) if sizes.pairs else None
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(sizes.layers + 1))
        self.convolutions = nn.ModuleList(nn.Linear(3 * width, width) for _ in range(sizes.layers))
        self.context = nn.Linear(width, width)
        self.hidden = nn.Linear(width if sizes.by_token else 2 * width, 2 * width)
        self.head = nn.Linear(2 * width, sizes.outputs)

    def forward(self, *, input_ids: Tensor, attention_mask: Tensor, **others: Tensor) -> Tensor:
        """(rows, outputs), or (rows, length, outputs). Padding has no effect on the real tokens."""
        real = attention_mask[..., None].float()
        stream = self.words(input_ids)
        if self.sides is not None:
            stream = stream + self.sides[others["token_type_ids"].clamp(max=1)]
        for number, convolution in enumerate(self.convolutions):
            normed = self.norms[number](stream) * real
            mixed = convolution(_with_neighbours(normed, 2**number))
            if number == self.sizes.layers - 1:
                mixed = mixed + self.context(_mean(normed, real))[:, None]
            stream = stream + mixed.relu()
        stream = self.norms[-1](stream) * real
        if not self.sizes.by_token:
            stream = torch.cat([_mean(stream, real), (stream + (1 - real) * UNPOOLED).amax(1)], 1)
        return self.head(self.hidden(stream).relu())


def _with_neighbours(values: Tensor, distance: int) -> Tensor:
    """(rows, length, width) to (rows, length, 3 x width): the token before, the token, and the one after."""
    padded = functional.pad(values, (0, 0, distance, distance))
    return torch.cat([padded[:, : -2 * distance], values, padded[:, 2 * distance :]], 2)


def _mean(values: Tensor, real: Tensor) -> Tensor:
    """Over the real tokens, of values that are zero on the others."""
    return values.sum(1) / real.sum(1).clamp(min=1)
