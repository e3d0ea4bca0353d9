"""A self-attention network that stands in for a convolutional teacher."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from paring.serve.manifest import Design

_HEAD_SIZE = 16
_MOST_TOKENS = 100
_DEPTH = 3


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.queries_keys_values, self.attention = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.neurons, self.feed_forward = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        """(rows, tokens, width) to the same."""
        projected = self.queries_keys_values(self.norms[0](tokens))
        query, key, value = projected.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        context = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.attention(context.transpose(1, 2).flatten(2))
        return tokens + self.feed_forward(self.neurons(self.norms[1](tokens)).relu())


class AttentionStudent(nn.Module):
    """A few convolutions turn the image into a grid of tokens, which then attend to each other."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        width, sizes = design.stem[-1], [design.channels, *design.stem]
        self.stem = nn.Sequential()
        for index, (inputs, outputs) in enumerate(pairwise(sizes)):
            halves = index >= len(design.stem) - design.halvings
            self.stem.extend([nn.Conv2d(inputs, outputs, 3, 1 + halves, 1), nn.BatchNorm2d(outputs), nn.ReLU()])
        self.positions = nn.Embedding(math.prod(design.grid), width)
        nn.init.normal_(self.positions.weight, std=0.2)
        self.blocks = nn.Sequential(*(_Block(width, design.heads) for _ in range(design.depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, design.outputs)

    def forward(self, pixel_values: Tensor) -> Tensor:
        places = torch.arange(self.positions.num_embeddings, device=pixel_values.device)
        tokens = self.stem(pixel_values).flatten(2).transpose(1, 2) + self.positions(places)
        return self.head(self.norm(self.blocks(tokens)).mean(1))


def design_within(weights: float, image: list[int], outputs: int) -> Design:
    """The widest design with at most this many weights, or else the narrowest. `image` is (channels, height, width)."""
    channels, *grid = image
    halvings = 0
    while math.prod(grid) > _MOST_TOKENS:
        grid, halvings = [(side + 1) // 2 for side in grid], halvings + 1

    def designs() -> Iterator[Design]:
        for width in range(2 * _HEAD_SIZE, 1025, _HEAD_SIZE):
            # A small image is first looked at in full; a large one can't afford that.
            widths = [max(16, width // 2**step // 16 * 16) for step in range(halvings + (halvings < 3))]
            yield Design(channels, widths[::-1], (grid[0], grid[1]), halvings, _DEPTH, width // _HEAD_SIZE, outputs)

    def count(design: Design) -> int:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in AttentionStudent(design).parameters())

    best = next(designs())
    for design in designs():
        if count(design) > weights:
            break
        best = design
    return best
