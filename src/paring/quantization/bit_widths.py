"""Each part's bit width: as asked, or chosen by measured sensitivity to fit a size."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from paring.ir.blocks import Block
from paring.ir.feed_forward import feed_forward_layers
from paring.ir.layers import Convolution, EmbeddingTable, Layer
from paring.ir.network import Batch, Network
from paring.passes.allocation import Levels, allocate
from paring.quantization.calibrate import to_nearest
from paring.quantization.embeddings import FINE_SHARE, large_tables, quantized_embedding
from paring.quantization.weights import least_error
from paring.serve.precision import Precision
from paring.tasks.task import Task
from paring.train.loop import Progress
from paring.train.sensitivity import measure_sensitivity

# The first and the last layer are touchy, so they keep 8 bits while that costs little.
_LARGEST_EDGE_SHARE = 0.1
_LAYER_BITS, _TABLE_BITS = (2, 3, 4, 5, 6, 8), (4, 8)  # 7 bits take as much room as 8
_PROBE_BITS = 4
_PROBED_OUTPUTS = 32


@dataclass(frozen=True)
class BitWidths:
    layers: dict[str, Precision]
    tables: dict[str, int]  # but for those that read a layer's weight

    def with_bits(self, bits: Mapping[str, int]) -> "BitWidths":
        return BitWidths(
            {path: replace(precision, weight_bits=bits[path]) for path, precision in self.layers.items()},
            {path: bits[path] for path in self.tables},
        )


def as_asked(network: Network, blocks: list[Block], task: Task, asked: Precision) -> BitWidths:
    layers, tied = network.find(Layer), network.ties()
    paths = [path for block in blocks for path in block.layers]
    total = sum(layers[path].weight.numel() for path in paths)
    ends = paths[-1:] if network.find(EmbeddingTable) else paths[:1] + paths[-1:]
    edges = {path for path in ends if task.generates or layers[path].weight.numel() <= _LARGEST_EDGE_SHARE * total}
    edges |= {path for path in paths[:1] if isinstance(layers[path], Convolution) and paths[1:]}
    wide = Precision(8, asked.activation_bits and 8, asked.group)
    precisions = {path: wide if path in edges or path in tied.values() else asked for path in paths}
    for path, branch in feed_forward_layers(network).items():
        if branch.experts and asked.group:
            # No group may reach across two experts, and the runtime's operator has one size for both layers.
            group = min(asked.group, branch.experts.routing.size)
            precisions |= {
                side: replace(precisions[side], group=group) for side in (f"{path}.expand", f"{path}.project")
            }
    return BitWidths(
        {
            path: replace(precision, group=None) if isinstance(layers[path], Convolution) else precision
            for path, precision in precisions.items()
        },
        {path: 4 if asked.weight_bits <= 4 else 8 for path in large_tables(network) if path not in tied},
    )


def weight_bytes(network: Network, widths: BitWidths) -> int:
    """What the integers take in the file, which is all that their widths change much."""
    sizes = {path: precision.weight_bits for path, precision in widths.layers.items()} | widths.tables
    return sum(_bytes(network.get_submodule(path), widths.layers.get(path), bits) for path, bits in sizes.items())


def _bytes(part: nn.Module, precision: Precision | None, bits: int) -> int:
    assert isinstance(part, Layer | EmbeddingTable)
    if precision is None:
        return round(part.weight.numel() * (bits / 8 + FINE_SHARE * (bits < 8)))
    return part.weight.numel() * replace(precision, weight_bits=bits).stored_bits // 8


class Sensitivity:
    """What each part would cost the outputs at each width.

    Each is rounded alone, at one width, and the outputs' divergence is measured. At the other widths that
    is scaled by the part's own rounding error.
    """

    @torch.no_grad()
    def __init__(
        self,
        float_model: Network,
        blocks: list[Block],
        task: Task,
        widths: BitWidths,
        batches: list[Batch],
        progress: Progress,
    ) -> None:
        self._float_model, self._widths = float_model, widths
        paths = [*widths.tables, *widths.layers]
        divergences = measure_sensitivity(float_model, blocks, task, batches, paths, self._rounded, progress)
        self._losses = {
            path: {bits: max(divergence, 1e-12) * share for bits, share in self._shares(path).items()}
            for path, divergence in divergences.items()
        }

    def fewest_bits(self) -> BitWidths:
        return self._widths.with_bits({path: min(losses) for path, losses in self._losses.items()})

    def widths_within(self, budget: float) -> BitWidths:
        """Those that lose least, with `weight_bytes` of at most the budget."""
        levels = {}
        for path, losses in self._losses.items():
            part, precision = self._float_model.get_submodule(path), self._widths.layers.get(path)
            levels[path] = Levels([_bytes(part, precision, bits) for bits in losses], list(losses.values()))
        chosen = allocate(levels, budget)
        return self._widths.with_bits({path: list(self._losses[path])[index] for path, index in chosen.items()})

    def _rounded(self, path: str) -> nn.Module:
        part = self._float_model.get_submodule(path)
        if isinstance(part, EmbeddingTable):
            return quantized_embedding(part, _PROBE_BITS, None)
        assert isinstance(part, Layer)
        return to_nearest(part, Precision(_PROBE_BITS, None, self._widths.layers[path].group))

    def _shares(self, path: str) -> dict[int, float]:
        """The rounding error at each width, as a share of that at the probe's."""
        part = self._float_model.get_submodule(path)
        if not isinstance(part, Layer):
            return {bits: 4.0 ** (_PROBE_BITS - bits) for bits in _TABLE_BITS}
        weight = part.weight.flatten(1)[:: max(1, len(part.weight) // _PROBED_OUTPUTS)]
        errors = {
            bits: _rounding_error(weight, replace(self._widths.layers[path], weight_bits=bits)) for bits in _LAYER_BITS
        }
        return {bits: error / errors[_PROBE_BITS] for bits, error in errors.items()}


def _rounding_error(weight: Tensor, precision: Precision) -> float:
    quantizer = least_error(weight, precision, weight.new_tensor(1e-20), torch.ones_like(weight[0]))
    return float((quantizer.values(quantizer.nearest(weight)) - weight).square().sum()) + 1e-30
