"""The parts of a decoder between its layers, as ONNX Runtime operators."""

import numpy as np
import onnx_ir as ir

from paring.backends.onnx.builder import RUNTIME_DOMAIN, Builder
from paring.ir.decoding import Attention, RmsNorm, Rotary

MASKED_SCORE = np.float32(-1e30)


def attention(
    build: Builder, part: Attention, query: ir.Value, key: ir.Value, value: ir.Value, mask: ir.Value
) -> ir.Value:
    """The queries that share a head of keys count as more queries of one head."""
    # The runtime computes this once for all layers.
    score_mask = build.op("Tile", build.op("Where", mask, np.float32(0), MASKED_SCORE), [1, 1, part.sharing, 1])
    query = build.op("Reshape", query, [0, part.heads // part.sharing, -1, part.size])
    scores = build.op("FusedMatMul", query, key, domain=RUNTIME_DOMAIN, transB=1, alpha=part.scale)
    context = build.op("MatMul", build.op("Softmax", build.op("Add", scores, score_mask), axis=-1), value)
    return build.op("Reshape", context, [0, part.heads, -1, part.size])


def rms_norm(build: Builder, norm: RmsNorm, values: ir.Value) -> ir.Value:
    """Spelled in the one way that the runtime fuses."""
    mean = build.op("ReduceMean", build.op("Pow", values, np.float32(2)), [-1])
    length = build.op("Sqrt", build.op("Add", mean, np.float32(norm.eps)))
    return build.op("Mul", build.op("Div", values, length), norm.gain)


def rotary(build: Builder, part: Rotary, values: ir.Value, cos: ir.Value, sin: ir.Value) -> ir.Value:
    """The operator looks angles up by position, so each token gets a position of its own."""
    # The runtime computes these once for all layers.
    half = part.size // 2
    tables = [build.op("Reshape", build.op("Slice", it, [0], [half], [3]), [-1, half]) for it in (cos, sin)]
    shape = build.op("Gather", build.op("Shape", cos), [0, 2])
    positions = build.op("Reshape", build.op("Range", 0, build.op("ReduceProd", shape, keepdims=0), 1), shape)
    return build.op("RotaryEmbedding", values, positions, *tables, domain=RUNTIME_DOMAIN)
