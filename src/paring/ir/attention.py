"""Attention, between a sublayer's two linear layers: softmax(Q K^T x scale + mask) V."""

from dataclasses import astuple, dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from paring.ir.layers import Linear, Norm, linear_of_units, rows_by_unit
from paring.ir.packing import Packing

MASKED_SCORE = -1e30
# Up to this length, plain products beat torch's fused attention on a CPU, most of all in the backward pass.
_SHORT_LENGTH = 128


@dataclass(frozen=True)
class SideInputs:
    """The names of those that an attention reads, among its stack's inputs."""

    mask: str | None = None  # true where a key is seen, or a bias to add. Without one, only padding is masked.
    cos: str | None = None
    sin: str | None = None
    past_key: str | None = None
    past_value: str | None = None
    memory: str | None = None  # an encoder's output
    query_distances: str | None = None  # (1, length, length): for each query and key, a row of `seen_by_queries`
    key_distances: str | None = None  # likewise, for each key and query

    @property
    def names(self) -> list[str]:
        return [name for name in astuple(self) if name]


class Attention(nn.Module):
    """Its unit is a head of keys and values, with the `sharing` heads of queries that read it.

    The layer before it gives all queries, then all keys, then all values. In cross-attention it gives only the
    queries, and `memory` makes the others.
    """

    bias_heads: Tensor | None  # (units, sharing): the heads that are left, of a bias that has one for each
    # Disentangled attention (He et al.): (units, distances, head size), a vector for each distance between tokens.
    seen_by_queries: Tensor | None
    seen_by_keys: Tensor | None
    _BY_UNIT = ("bias_heads", "seen_by_queries", "seen_by_keys")

    def __init__(self, head_size: int, scale: float, sharing: int = 1) -> None:
        super().__init__()
        self.head_size, self.scale, self.sharing = head_size, scale, sharing
        self.side = SideInputs()
        self.is_causal = self.returns_cache = False
        self.rotary_size = 0  # the first so many channels of each head are rotated
        self.query_norm: Norm | None = None
        self.key_norm: Norm | None = None
        self.memory: Linear | None = None
        for name in self._BY_UNIT:
            self.register_buffer(name, None)

    @property
    def size(self) -> int:
        """The outputs of a unit."""
        return self.sharing * self.head_size

    @property
    def input_sizes(self) -> tuple[int, ...]:
        """Those of a unit's queries, keys and values."""
        return (self.size,) if self.memory else (self.size, self.head_size, self.head_size)

    @property
    def is_plain(self) -> bool:
        """As BERT's."""
        return not (self.side.names or self.is_causal or self.query_norm or self.key_norm or self.sharing > 1)

    @property
    def distance_tables(self) -> list[Tensor]:
        return [table for table in (self.seen_by_queries, self.seen_by_keys) if table is not None]

    def unit_tensors(self) -> dict[str, Tensor]:
        """What it holds for each unit, along the first axis."""
        tensors = {"memory": rows_by_unit(self.memory, (self.head_size,) * 2)} if self.memory else {}
        return tensors | {name: tensor for name in self._BY_UNIT if (tensor := getattr(self, name)) is not None}

    def set_unit_tensors(self, tensors: dict[str, Tensor]) -> None:
        self.memory = linear_of_units(tensors["memory"], (self.head_size,) * 2) if self.memory else None
        for name in self._BY_UNIT:
            setattr(self, name, tensors.get(name))

    def forward(self, projected: Tensor, packing: Packing, first_only: bool) -> Tensor:
        """(tokens, inputs) to (tokens, outputs), or to (rows, outputs) for first tokens only."""
        query, key, value = self._by_head(projected, packing)
        mask = self._mask(packing)
        if self.side.query_distances or self.side.key_distances:
            mask = self._distance_scores(query, key, packing).masked_fill(~mask, MASKED_SCORE).to(query.dtype)
        if first_only:
            query, mask = query[:, :, :1], mask[..., :1, :]
        if self.is_plain and projected.is_cpu and key.shape[2] <= _SHORT_LENGTH:
            with torch.autocast("cpu", enabled=False):
                scores = (query.float() @ key.float().mT * self.scale).masked_fill(~mask, MASKED_SCORE)
                context = (scores.softmax(-1) @ value.float()).to(projected.dtype)
        else:
            # Told that a mask is just causal, torch skips half of the work. On a GPU, looking would stall it.
            causal = mask.is_cpu and mask.shape[-2:] == (key.shape[2],) * 2 and _is_causal(mask)
            context = functional.scaled_dot_product_attention(
                query, key, value, None if causal else mask, is_causal=causal, scale=self.scale, enable_gqa=True
            )
        context = context.transpose(1, 2).flatten(2)
        return context[:, 0] if first_only else packing.pack(context)

    def skip(self, packing: Packing) -> None:
        """With no units left, its cache has no heads, but still grows: the graph reads positions from its length."""
        if self.returns_cache and packing.new_cache is not None:
            rows, length = packing.side[self.side.memory].shape[:2] if self.side.memory else packing.mask.shape
            length += packing.side[self.side.past_key].shape[2] if self.side.past_key else 0
            packing.new_cache.extend(torch.empty(2, rows, 0, length, self.head_size))

    def _by_head(self, projected: Tensor, packing: Packing) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each (rows, heads, length, head size)."""

        def heads(padded: Tensor) -> Tensor:
            return padded.unflatten(2, (-1, self.head_size)).transpose(1, 2)

        side, units = self.side, projected.shape[1] // sum(self.input_sizes)
        if self.memory and side.memory:
            query, (key, value) = (
                heads(packing.pad(projected)),
                heads(self.memory(packing.side[side.memory])).chunk(2, 1),
            )
        else:
            query, key, value = heads(packing.pad(projected)).split([units * self.sharing, units, units], 1)
        query = self.query_norm(query) if self.query_norm else query
        key = self.key_norm(key) if self.key_norm else key
        if side.cos and side.sin:
            query, key = (rotate(part, packing.side[side.cos], packing.side[side.sin]) for part in (query, key))
        if side.past_key and side.past_value and packing.side[side.past_key].shape[2]:
            # A made-up cache may still have the original's number of heads.
            key = torch.cat([packing.side[side.past_key][:, :units], key], 2)
            value = torch.cat([packing.side[side.past_value][:, :units], value], 2)
        if self.returns_cache and packing.new_cache is not None:
            packing.new_cache.extend([key, value])
        return query, key, value

    def _distance_scores(self, query: Tensor, key: Tensor, packing: Packing) -> Tensor:
        """(rows, heads, queries, keys): content-to-position plus position-to-content."""
        scores = query.new_zeros(())
        if self.side.query_distances and self.seen_by_queries is not None:
            scores = scores + _by_distance(query, self.seen_by_queries, packing.side[self.side.query_distances])
        if self.side.key_distances and self.seen_by_keys is not None:
            scores = scores + _by_distance(key, self.seen_by_keys, packing.side[self.side.key_distances]).mT
        return scores

    def _mask(self, packing: Packing) -> Tensor:
        """It broadcasts to (rows, heads, queries, keys)."""
        if self.side.mask:
            mask = packing.side[self.side.mask]
            return mask if self.bias_heads is None else mask[..., self.bias_heads.flatten(), :, :]
        real = packing.mask[:, None, None, :]
        return real.expand(-1, -1, real.shape[3], -1).tril() if self.is_causal else real


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions: channels i and i + half turn as a pair. `cos` and `sin` are (rows, 1, length, 2 x half)."""
    half = cos.shape[-1] // 2
    first, second, rest = heads.tensor_split([half, 2 * half], -1)
    cos, sin = cos[..., :half].to(heads.dtype), sin[..., :half].to(heads.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _by_distance(heads: Tensor, vectors: Tensor, distances: Tensor) -> Tensor:
    """Each token's product with the vector for its distance to each other. A short text needs few of the vectors."""
    nearest = distances.min()
    products = heads @ vectors[:, int(nearest) : int(distances.max()) + 1].mT
    return products.gather(-1, (distances - nearest).expand(*heads.shape[:2], -1, -1))


def _is_causal(mask: Tensor) -> bool:
    return mask.dtype == torch.bool and torch.equal(mask, torch.ones_like(mask).tril())
