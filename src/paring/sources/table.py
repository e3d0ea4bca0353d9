"""The network of a table model, and its files."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from paring.serve.folder import reading

CONFIG_FILE = "config.json"
NETWORK_FILE = "network.safetensors"  # as it was trained; a compressed network has its own file instead


@dataclass(frozen=True)
class Shape:
    features: int
    encoder: list[int]  # the width of each layer
    head: list[int]  # the same, with the outputs last; none if the network gives its embedding

    def save_pretrained(self, folder: Path) -> None:
        """Named as in transformers, whose configuration it stands in for."""
        (folder / CONFIG_FILE).write_bytes(TypeAdapter(Shape).dump_json(self, indent=1))


class TableNetwork(nn.Module):
    """A learned scale for each feature, ReLU layers, a head, and a fixed map to the target's units."""

    gain: Tensor
    shift: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.scale = nn.Parameter(torch.ones(shape.features))
        self.encoder = _layers([shape.features, *shape.encoder])
        self.head = nn.Sequential(*list(_layers([shape.encoder[-1], *shape.head]))[:-1])
        self.register_buffer("gain", torch.ones(1))
        self.register_buffer("shift", torch.zeros(1))

    def forward(self, features: Tensor) -> Tensor:
        """(rows, features) to (rows, outputs)."""
        return self.unscaled(features) * self.gain + self.shift

    def unscaled(self, features: Tensor) -> Tensor:
        return self.head(self.encoder(features * self.scale))

    def with_head(self, head: list[int]) -> "TableNetwork":
        """A copy of the encoder under a new head."""
        network = TableNetwork(Shape(self.shape.features, self.shape.encoder, head))
        network.encoder.load_state_dict(self.encoder.state_dict())
        network.scale.data.copy_(self.scale.detach())
        return network

    def save(self, folder: Path) -> None:
        self.shape.save_pretrained(folder)
        safetensors.torch.save_file(self.state_dict(), folder / NETWORK_FILE)


def _layers(widths: list[int]) -> nn.Sequential:
    return nn.Sequential(*(part for sizes in pairwise(widths) for part in (nn.Linear(*sizes), nn.ReLU())))


def read_shape(folder: Path) -> Shape:
    with reading(folder):
        return TypeAdapter(Shape).validate_json((folder / CONFIG_FILE).read_bytes())


def read_network(folder: Path, *, trained: bool) -> TableNetwork:
    """With its `trained` weights, or as a skeleton."""
    with torch.random.fork_rng(devices=[]):
        network = TableNetwork(read_shape(folder))
    if trained:
        with reading(folder):
            network.load_state_dict(safetensors.torch.load_file(folder / NETWORK_FILE))
    return network.eval()
