"""Each of Paring's modules as ONNX Runtime operators."""

from dataclasses import dataclass, field
from functools import partial, reduce

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from paring.backends.onnx import decoding, experts
from paring.backends.onnx.builder import RUNTIME_DOMAIN, Builder
from paring.backends.onnx.decoding import MASKED_SCORE
from paring.backends.onnx.layers import add, convolve, encode, linear, look_up, multiply
from paring.ir.decoding import Attention, RmsNorm, Rotary
from paring.ir.embeddings import Embeddings
from paring.ir.feed_forward import FeedForward
from paring.ir.layers import Add, EmbeddingTable, Layer, Window
from paring.ir.quantized import QuantizedEmbedding, QuantizedLayer, TiedEmbedding
from paring.ir.stack import Heads, Stack, Sublayer


@torch.no_grad()
def emit(build: Builder, part: nn.Module, inputs: list[ir.Value]) -> ir.Value:
    match part:
        case Stack():
            return _stack(build, part, *inputs)
        case FeedForward():
            return experts.feed_forward(build, part, *inputs)
        case Embeddings():
            return _embeddings(build, part, inputs)
        case Layer(form=Window() as window) | QuantizedLayer(form=Window() as window):
            return convolve(build, part, window, inputs[0])
        case Layer() | QuantizedLayer():
            return linear(build, part, inputs[0])
        case Add():
            return add(build, part, inputs)
        case Attention():
            return decoding.attention(build, part, *inputs)
        case RmsNorm():
            return decoding.rms_norm(build, part, *inputs)
        case Rotary():
            return decoding.rotary(build, part, *inputs)
        case TiedEmbedding():
            return look_up(build, part, inputs[0])
        case EmbeddingTable():
            return build.op("Gather", part.weight, inputs[0])
        case QuantizedEmbedding():
            return _quantized_embedding(build, part, inputs[0])
    raise TypeError(f"{type(part).__name__} has no ONNX form.")


def _embeddings(build: Builder, embeddings: Embeddings, ids: list[ir.Value]) -> ir.Value:
    plus = partial(build.op, "Add")
    total = reduce(plus, [emit(build, table, [some]) for table, some in zip(embeddings.tables, ids, strict=True)])
    if not embeddings.folded:
        return build.op("LayerNormalization", total, embeddings.gain, embeddings.shift, epsilon=embeddings.eps)
    shares = [build.op("Gather", share, some) for share, some in zip(embeddings.variances, ids, strict=True)]
    return plus(build.op("Div", total, build.op("Sqrt", reduce(plus, shares))), embeddings.shift)


def _quantized_embedding(build: Builder, table: QuantizedEmbedding, ids: ir.Value) -> ir.Value:
    if table.bits == 4:
        # The runtime widens this once, on loading. That is much faster than unpacking at each lookup.
        fine = table.fine_entries()
        coarse = table.integers.index_fill(0, fine, 0).cpu().numpy().astype(ir.DataType.INT4.numpy())
        stored = build.op("Cast", coarse, to=ir.DataType.INT8)
        if len(fine):
            stored = build.op("ScatterND", stored, fine[:, None], table.integers[fine])
    else:
        stored = build.constant(table.integers)
    found = build.op("DequantizeLinear", build.op("Gather", stored, ids), np.float32(1))
    return build.op("Add", build.op("Mul", found, build.op("Gather", table.scale, ids)), table.mean)


@dataclass(frozen=True)
class _Packing:
    """As `paring.ir.stack.Packing`, with the mask as a term (rows, 1, 1, length) to add to scores."""

    tokens: ir.Value
    slots: ir.Value
    first: ir.Value
    score_mask: ir.Value
    best: dict[str, ir.Value | None] = field(default_factory=dict)


def _packing(build: Builder, stack: Stack, padded: ir.Value, mask: ir.Value | None) -> _Packing:
    shape = build.op("Shape", padded, end=2)
    real = build.op("Expand", True, shape) if mask is None else build.op("Cast", mask, to=ir.DataType.BOOL)
    real = build.op("Reshape", build.op("Not", real) if stack.mask_marks_padding else real, [-1])
    counts = build.op("CumSum", build.op("Cast", real, to=ir.DataType.INT64), 0)
    slots = build.op("Reshape", build.op("Sub", counts, 1), shape)
    score_mask = build.op("Reshape", build.op("Where", real, np.float32(0), MASKED_SCORE), shape)
    return _Packing(
        tokens=build.op("Reshape", build.op("NonZero", real), [-1]),
        slots=slots,
        first=build.op("Gather", slots, 0, axis=1),
        score_mask=build.op("Unsqueeze", score_mask, [1, 2]),
    )


def _stack(build: Builder, stack: Stack, padded: ir.Value, mask: ir.Value | None = None) -> ir.Value:
    packing = _packing(build, stack, padded, mask)
    outer_width = stack.entry.weight.shape[1] if stack.entry else stack.width
    stream = linear(build, stack.entry, _pack(build, padded, outer_width, packing))
    for index, sublayer in enumerate(stack.sublayers):
        stream = _sublayer(build, sublayer, stream, packing, narrow=index == stack.first_only_from)
        if sublayer.readout:  # a teacher's file also gives its hints
            hint = build.op("Gemm", stream, sublayer.readout.weight, sublayer.readout.bias, transB=1)
            hint.dtype = ir.DataType.FLOAT
            build.graph.outputs.append(hint)
    stream = linear(build, stack.exit, stream)
    if stack.first_only_from < len(stack.layers):
        return build.op("Unsqueeze", stream, [1])
    return build.op("Gather", stream, packing.slots)


def _pack(build: Builder, padded: ir.Value, width: int, packing: _Packing) -> ir.Value:
    return build.op("Gather", build.op("Reshape", padded, [-1, width]), packing.tokens)


def _sublayer(build: Builder, sublayer: Sublayer, stream: ir.Value, packing: _Packing, narrow: bool) -> ir.Value:
    if sublayer.units:
        normed = _norm(build, sublayer.norm_before, stream)
        if isinstance(sublayer.mixer, Heads):
            mixed = _attention(build, sublayer, sublayer.mixer, encode(build, sublayer.expand, normed), packing, narrow)
            branch = linear(build, sublayer.project, mixed)
        else:
            previous = packing.best.get(sublayer.experts.routing.follows or "") if sublayer.experts else None
            branch, packing.best[sublayer.name] = experts.feed_forward_branch(build, sublayer, normed, previous)
    else:
        branch = build.constant(sublayer.project.bias)
    if narrow:
        stream = build.op("Gather", stream, packing.first)
    return _norm(build, sublayer.norm_after, build.op("Add", stream, branch))


def _norm(build: Builder, norm: nn.LayerNorm | None, values: ir.Value) -> ir.Value:
    if norm is None:
        return values
    return build.op("LayerNormalization", values, norm.weight, norm.bias, epsilon=norm.eps)


def _attention(
    build: Builder, sublayer: Sublayer, heads: Heads, encoded: ir.Value, packing: _Packing, narrow: bool
) -> ir.Value:
    inner = sublayer.units * heads.size

    def by_head(parts: range) -> list[ir.Value]:
        """Some of queries, keys and values, each (length, rows, heads, size), from one layer."""
        projected = multiply(build, sublayer.expand, encoded, slice(parts.start * inner, parts.stop * inner))
        split = build.op("Reshape", projected, [-1, sublayer.units, heads.size])
        # The runtime computes these places once for all layers.
        places = build.op("Mul", build.op("Transpose", packing.slots), len(parts))
        return [build.op("Gather", split, build.op("Add", places, part)) for part in range(len(parts))]

    if narrow:
        query = multiply(build, sublayer.expand, build.op("Gather", encoded, packing.first), slice(inner))
        query = build.op("Reshape", query, [1, -1, sublayer.units, heads.size])
        key, value = by_head(range(1, 3))
    else:
        query, key, value = by_head(range(3))
    # `transBatch` reads (length, rows, heads, size) as (rows, heads, length, size), without a copy.
    fused = partial(build.op, "FusedMatMul", domain=RUNTIME_DOMAIN, transBatchB=1)
    scores = fused(query, key, transBatchA=1, transB=1, alpha=heads.scale)
    context = fused(build.op("Softmax", build.op("Add", scores, packing.score_mask), axis=-1), value)
    if narrow:
        return build.op("Reshape", context, [-1, inner])
    return _pack(build, build.op("Transpose", context, perm=[0, 2, 1, 3]), inner, packing)
