"""Each of Paring's modules as ONNX Runtime operators."""

from functools import partial, reduce

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from paring.backends.onnx import experts
from paring.backends.onnx.attention import PackingValues, attend, normalized, skip
from paring.backends.onnx.builder import Builder
from paring.backends.onnx.layers import add, convolve, linear, look_up
from paring.ir.attention import Attention
from paring.ir.embeddings import Embeddings
from paring.ir.layers import Add, EmbeddingTable, Layer, RmsNorm, Window
from paring.ir.quantized import QuantizedEmbedding, QuantizedLayer, TiedEmbedding
from paring.ir.stack import Stack
from paring.ir.sublayer import FeedForward, Sublayer


@torch.no_grad()
def emit(build: Builder, part: nn.Module, inputs: list[ir.Value]) -> ir.Value:
    match part:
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
        case RmsNorm():
            return normalized(build, part, inputs[0])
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


@torch.no_grad()
def emit_stack(build: Builder, stack: Stack, inputs: list[ir.Value]) -> list[ir.Value]:
    """Its output, and its new cache."""
    padded, *side = inputs
    packing = PackingValues.of(build, padded, stack.padding, dict(zip(stack.side_names, side, strict=True)))
    outer_width = stack.entry.weight.shape[1] if stack.entry else stack.width
    stream = linear(build, stack.entry, packing.pack(build, padded, outer_width))
    for index, sublayer in enumerate(stack.sublayers):
        first_only = index == stack.first_only_from
        branch = normalized(build, sublayer.branch_norm, _branch(build, sublayer, stream, packing, first_only))
        stream = build.op("Gather", stream, packing.first) if first_only else stream
        stream = normalized(build, sublayer.norm_after, build.op("Add", stream, branch))
        if sublayer.readout:  # a teacher's file also gives its hints
            hint = build.op("Gemm", stream, sublayer.readout.weight, sublayer.readout.bias, transB=1)
            hint.dtype = ir.DataType.FLOAT
            build.graph.outputs.append(hint)
    stream = linear(build, stack.exit, stream)
    first_only = stack.first_only_from < len(stack.layers)
    return [build.op("Unsqueeze", stream, [1]) if first_only else packing.pad(build, stream), *packing.new_cache]


def _branch(build: Builder, sublayer: Sublayer, stream: ir.Value, packing: PackingValues, first_only: bool) -> ir.Value:
    if not sublayer.units:
        if isinstance(sublayer.mixer, Attention):
            skip(build, sublayer.mixer, packing)
        return build.constant(sublayer.project.bias)
    normed = normalized(build, sublayer.norm_before, stream)
    if sublayer.attends:
        return linear(build, sublayer.project, attend(build, sublayer, normed, packing, first_only))
    follows = sublayer.experts.routing.follows if sublayer.experts else None
    outputs, packing.best[sublayer.name] = experts.feed_forward_branch(
        build, sublayer, normed, packing.best[follows] if follows else None
    )
    return outputs
