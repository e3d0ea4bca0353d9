"""The start of most text models: lookups of words, positions and types, summed and normalised."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from paring.ir.layers import EmbeddingTable


class Embeddings(nn.Module):
    """Tables whose entries are added up and then normalised. None of it is trained.

    Once folded, the tables are narrower and hold the norm's gain. The variance of the wide sum can't be
    computed from them, so each entry's share of it is looked up too.
    """

    gain: Tensor | None
    shift: Tensor

    def __init__(self, tables: list[EmbeddingTable], norm: nn.LayerNorm) -> None:
        super().__init__()
        self.tables = nn.ModuleList(tables)
        self.variances = nn.ParameterList()
        self.register_buffer("gain", norm.weight.detach())
        self.register_buffer("shift", norm.bias.detach())
        self.eps = norm.eps

    @property
    def width(self) -> int:
        return len(self.shift)

    @property
    def folded(self) -> bool:
        return self.gain is None

    def weights(self) -> list[Tensor]:
        """The entries of each table, while all are still in float."""
        return [table.weight.detach() for table in self.tables if isinstance(table, EmbeddingTable)]

    def fold(self, weights: list[Tensor], variances: list[Tensor], shift: Tensor) -> None:
        """Take the folded form, with for each table its entries (entries, width) and shares (entries, 1)."""
        self.tables = nn.ModuleList(map(EmbeddingTable, weights))
        self.variances = nn.ParameterList(nn.Parameter(share, requires_grad=False) for share in variances)
        self.gain, self.shift = None, shift

    def total(self, ids: tuple[Tensor, ...]) -> Tensor:
        first, *others = (table(some) for table, some in zip(self.tables, ids, strict=True))
        return sum(others, first)

    def forward(self, *ids: Tensor) -> Tensor:
        if not self.folded:
            return functional.layer_norm(self.total(ids), [self.width], self.gain, self.shift, self.eps)
        first, *others = (share[some] for share, some in zip(self.variances, ids, strict=True))
        return self.total(ids) / torch.sqrt(sum(others, first)) + self.shift
