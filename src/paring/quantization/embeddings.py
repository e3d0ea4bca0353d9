"""Embedding tables in integers."""

import torch
from torch import Tensor

from paring.ir.layers import EmbeddingTable
from paring.ir.network import Network
from paring.ir.quantized import QuantizedEmbedding
from paring.serve.encoding import FEWEST_ROWS_TO_SHOW_A_TOKEN

_SMALLEST_TABLE_ENTRIES = 1000  # smaller tables gain nothing
FINE_SHARE = 1 / 20  # of a table's entries


def large_tables(network: Network) -> dict[str, EmbeddingTable]:
    return {
        path: table
        for path, table in network.find(EmbeddingTable).items()
        if len(table.weight) >= _SMALLEST_TABLE_ENTRIES
    }


@torch.no_grad()
def quantized_embedding(table: EmbeddingTable, bits: int, token_counts: Tensor | None) -> QuantizedEmbedding:
    """No entry is ever dropped. A few tokens make up most of any text, so the commonest keep 8 bits.

    `token_counts` gives, for each token, the number of distinct rows that hold it.
    """
    mean = table.weight.mean(0)
    blocks = [_signed_integers(block - mean, bits) for block in table.weight.split(512)]
    integers, scale = map(torch.cat, zip(*blocks, strict=True))
    if token_counts is not None and len(token_counts) <= len(integers):
        counts, tokens = token_counts.to(mean.device).topk(int(len(token_counts) * FINE_SHARE))
        common = tokens[counts >= FEWEST_ROWS_TO_SHOW_A_TOKEN]
        integers[common], scale[common] = _signed_integers(table.weight[common] - mean, 8)
    return QuantizedEmbedding(integers, scale, mean, bits)


def _signed_integers(entries: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Integers (entries, width) and scales (entries, 1), found by alternating least squares."""
    lowest, highest = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    widest = entries.abs().amax(1, keepdim=True) / highest
    # With few levels, clipping the tails costs less than the coarser steps that would cover them.
    scale = torch.minimum(widest, entries.square().mean(1, keepdim=True).sqrt() * 0.36).clamp(min=1e-12)
    for _ in range(3):
        integers = (entries / scale).round().clamp(lowest, highest)
        fitted = (integers * entries).sum(1, keepdim=True) / integers.square().sum(1, keepdim=True).clamp(min=1)
        scale = fitted.clamp(min=1e-12)
    return integers.to(torch.int8), scale
