"""Attention as ONNX Runtime operators, and the packing of tokens that it undoes."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir
from torch import Tensor, nn

from paring.backends.onnx.builder import RUNTIME_DOMAIN, Builder
from paring.backends.onnx.layers import encode, linear, multiply
from paring.ir.attention import MASKED_SCORE, Attention
from paring.ir.layers import Norm
from paring.ir.stack import Padding
from paring.ir.sublayer import Sublayer


@dataclass(frozen=True)
class PackingValues:
    """As `paring.ir.packing.Packing`. The runtime computes what several layers derive from these only once."""

    shape: ir.Value  # rows and length
    real: ir.Value  # (rows, length)
    tokens: ir.Value | None  # None if all are real
    slots: ir.Value
    first: ir.Value
    side: dict[str, ir.Value]
    best: dict[str, ir.Value | None] = field(default_factory=dict)
    new_cache: list[ir.Value] = field(default_factory=list)

    @classmethod
    def of(
        cls, build: Builder, padded: ir.Value, padding: Padding | None, side: dict[str, ir.Value]
    ) -> "PackingValues":
        op, shape = build.op, build.op("Shape", padded, end=2)
        real = op("Cast", side[padding.name], to=ir.DataType.BOOL) if padding else op("Expand", True, shape)
        flat = op("Reshape", op("Not", real) if padding and padding.marks_padding else real, [-1])
        slots = op("Reshape", op("Sub", op("CumSum", op("Cast", flat, to=ir.DataType.INT64), 0), 1), shape)
        tokens = op("Reshape", op("NonZero", flat), [-1]) if padding else None
        return cls(shape, op("Reshape", flat, shape), tokens, slots, op("Gather", slots, 0, axis=1), side)

    def pack(self, build: Builder, padded: ir.Value, width: int) -> ir.Value:
        flat = build.op("Reshape", padded, [-1, width])
        return flat if self.tokens is None else build.op("Gather", flat, self.tokens)

    def pad(self, build: Builder, packed: ir.Value) -> ir.Value:
        if self.tokens is None:
            return build.op("Reshape", packed, build.op("Concat", self.shape, [-1], axis=0))
        return build.op("Gather", packed, self.slots)


def normalized(build: Builder, norm: Norm | None, values: ir.Value) -> ir.Value:
    if norm is None:
        return values
    if isinstance(norm, nn.LayerNorm):
        return build.op("LayerNormalization", values, norm.weight, norm.bias, epsilon=norm.eps)
    # Spelled in the one way that the runtime fuses.
    mean = build.op("ReduceMean", build.op("Pow", values, np.float32(2)), [-1])
    length = build.op("Sqrt", build.op("Add", mean, np.float32(norm.eps)))
    return build.op("Mul", build.op("Div", values, length), norm.weight)


def attend(build: Builder, sublayer: Sublayer, normed: ir.Value, packing: PackingValues, first_only: bool) -> ir.Value:
    """As `Attention.forward`, with the layer before it."""
    attention, op = sublayer.mixer, build.op
    assert isinstance(attention, Attention)
    multiply_heads = partial(op, "FusedMatMul", domain=RUNTIME_DOMAIN)
    mask, units = _score_mask(build, attention, packing), sublayer.units

    def with_heads(values: ir.Value, heads: int) -> ir.Value:
        """The queries that share a head of keys count as more queries of one head, so the cache isn't copied."""
        return op("Reshape", values, [0, heads, -1, 0]) if attention.sharing > 1 else values

    if attention.is_plain:
        query, key, value = _gathered_heads(build, sublayer, attention, normed, packing, first_only)
        # `transBatch` reads (length, rows, heads, size) as (rows, heads, length, size), without a copy.
        multiply_heads = partial(multiply_heads, transBatchB=1)
        scores = multiply_heads(query, key, transBatchA=1, transB=1, alpha=attention.scale)
    else:
        query, key, value = _heads(build, sublayer, attention, normed, packing)
        if distances := attention.side.query_distances:
            mask = op("Add", mask, _by_distance(build, query, attention.seen_by_queries, packing.side[distances]))
        if distances := attention.side.key_distances:
            for_keys = _by_distance(build, key, attention.seen_by_keys, packing.side[distances])
            mask = op("Add", mask, op("Transpose", for_keys, perm=[0, 1, 3, 2]))
        if first_only:
            query, mask = (op("Slice", values, [0], [1], [-2]) for values in (query, mask))
        scores = multiply_heads(with_heads(query, units), key, transB=1, alpha=attention.scale)
    weights = op("Softmax", op("Add", with_heads(scores, units * attention.sharing), mask), axis=-1)
    context = with_heads(multiply_heads(with_heads(weights, units), value), units * attention.sharing)
    if first_only:
        return op("Reshape", context, [-1, units * attention.size])
    return packing.pack(build, op("Transpose", context, perm=[0, 2, 1, 3]), units * attention.size)


def skip(build: Builder, attention: Attention, packing: PackingValues) -> None:
    """As `Attention.skip`."""
    op, side = build.op, attention.side
    shape = op("Shape", packing.side[side.memory], end=2) if side.memory else packing.shape
    length = op("Gather", shape, [1])
    if side.past_key:
        length = op("Add", length, op("Shape", packing.side[side.past_key], start=2, end=3))
    shape = op("Concat", op("Gather", shape, [0]), [0], length, [attention.head_size], axis=0)
    packing.new_cache.extend(op("ConstantOfShape", shape) for _ in ("key", "value") if attention.returns_cache)


def _score_mask(build: Builder, attention: Attention, packing: PackingValues) -> ir.Value:
    """A term to add to the scores."""
    op = build.op
    if attention.side.mask:
        mask = packing.side[attention.side.mask]
        is_bias = mask.dtype != ir.DataType.BOOL
        mask = mask if attention.bias_heads is None else op("Gather", mask, attention.bias_heads.flatten(), axis=-3)
        if is_bias:
            return mask
    else:
        mask = op("Unsqueeze", packing.real, [1, 2])
        if attention.is_causal:
            mask = op("And", mask, op("Trilu", op("Expand", True, op("Gather", packing.shape, [1, 1])), upper=0))
    return op("Where", mask, np.float32(0), np.float32(MASKED_SCORE))


def _by_distance(build: Builder, heads: ir.Value, vectors: Tensor | None, distances: ir.Value) -> ir.Value:
    """As in `paring.ir.attention`. The vectors are stored in half precision, and widened when the file is loaded."""
    assert vectors is not None
    op, flat = build.op, build.op("Reshape", distances, [-1])
    nearest, stored = op("ReduceMin", flat), op("Cast", vectors.half()[None], to=ir.DataType.FLOAT)
    needed = op("Slice", stored, nearest, op("Add", op("ReduceMax", flat), [1]), [2])
    products = op("FusedMatMul", heads, needed, transB=1, domain=RUNTIME_DOMAIN)
    shape = op("Concat", op("Shape", heads, end=3), [1], axis=0)
    return op("GatherElements", products, op("Expand", op("Sub", distances, nearest), shape), axis=3)


def _gathered_heads(
    build: Builder, sublayer: Sublayer, attention: Attention, normed: ir.Value, packing: PackingValues, first_only: bool
) -> list[ir.Value]:
    """Queries, keys and values, each (length, rows, heads, size). One gather pads, splits and transposes each."""
    encoded, inner = encode(build, sublayer.expand, normed), sublayer.units * attention.size

    def gathered(parts: range) -> list[ir.Value]:
        projected = multiply(build, sublayer.expand, encoded, slice(parts.start * inner, parts.stop * inner))
        split = build.op("Reshape", projected, [-1, sublayer.units, attention.size])
        positions = build.op("Mul", build.op("Transpose", packing.slots), len(parts))
        return [build.op("Gather", split, build.op("Add", positions, part)) for part in range(len(parts))]

    if not first_only:
        return gathered(range(3))
    query = multiply(build, sublayer.expand, build.op("Gather", encoded, packing.first), slice(inner))
    return [build.op("Reshape", query, [1, -1, sublayer.units, attention.size]), *gathered(range(1, 3))]


def _heads(
    build: Builder, sublayer: Sublayer, attention: Attention, normed: ir.Value, packing: PackingValues
) -> list[ir.Value]:
    """Queries, keys and values, each (rows, heads, length, size)."""
    op, side, units = build.op, attention.side, sublayer.units

    def heads(padded: ir.Value, *counts: int) -> list[ir.Value]:
        together = op("Transpose", op("Reshape", padded, [0, 0, -1, attention.head_size]), perm=[0, 2, 1, 3])
        return list(build.node("Split", together, counts, axis=1, outputs=len(counts)).outputs)

    projected, queries = packing.pad(build, linear(build, sublayer.expand, normed)), units * attention.sharing
    if side.memory:
        (query,) = heads(projected, queries)
        key, value = heads(linear(build, attention.memory, packing.side[side.memory]), units, units)
    else:
        query, key, value = heads(projected, queries, units, units)
    query, key = normalized(build, attention.query_norm, query), normalized(build, attention.key_norm, key)
    if side.cos and side.sin:
        angles = packing.side[side.cos], packing.side[side.sin]
        query, key = (_rotate(build, attention, part, angles, packing.shape) for part in (query, key))
    if side.past_key and side.past_value:
        key = op("Concat", packing.side[side.past_key], key, axis=2)
        value = op("Concat", packing.side[side.past_value], value, axis=2)
    if attention.returns_cache:
        packing.new_cache.extend([key, value])
    return [query, key, value]


def _rotate(
    build: Builder, attention: Attention, heads: ir.Value, angles: tuple[ir.Value, ir.Value], shape: ir.Value
) -> ir.Value:
    """The operator looks angles up by position, so each token gets a position of its own."""
    op, size = build.op, attention.rotary_size
    tables = [op("Reshape", op("Slice", angle, [0], [size // 2], [3]), [-1, size // 2]) for angle in angles]
    own = op("Gather", op("Shape", angles[0]), [0, 2])
    positions = op("Expand", op("Reshape", op("Range", 0, op("ReduceProd", own, keepdims=0), 1), own), shape)
    if size == attention.head_size:
        return op("RotaryEmbedding", heads, positions, *tables, domain=RUNTIME_DOMAIN)
    turned, rest = build.node("Split", heads, [size, attention.head_size - size], axis=3, outputs=2).outputs
    return op("Concat", op("RotaryEmbedding", turned, positions, *tables, domain=RUNTIME_DOMAIN), rest, axis=3)
