"""Weights at their true size in the file. The operators that unpack them run once, when the file is loaded."""

from functools import partial, reduce

import numpy as np
import onnx_ir as ir
from torch import Tensor
from torch.nn import functional

from paring.backends.onnx.builder import Builder
from paring.ir.quantizers import in_groups, to_nibbles
from paring.ir.sparse_weights import is_sparse, without_zeros


def float_weight(build: Builder, weight: Tensor) -> ir.Value:
    """With many zeros, it is stored as the other values and a bit for each weight."""
    if not is_sparse(weight):
        return build.constant(weight)
    bits, values = without_zeros(weight)
    present = build.op("BitwiseAnd", bits[:, None], np.uint8(128) >> np.arange(8, dtype=np.uint8))
    present = build.op("Reshape", build.op("Min", build.op("Cast", present, to=ir.DataType.INT32), np.int32(1)), [-1])
    positions = build.op("Mul", build.op("CumSum", present, 0), present)
    return _shaped_like(build, build.op("Gather", functional.pad(values, (1, 0)), positions), weight)


def nibble_pairs(build: Builder, integers: Tensor, bits: int) -> ir.Value:
    """Integers of up to 4 bits, two to a byte along the last axis."""
    return _lanes(build, to_nibbles(integers), bits, lane=4)


def integer_bytes(build: Builder, integers: Tensor, bits: int) -> ir.Value:
    """Integers, a byte each."""
    if bits > 4:
        return _lanes(build, integers, bits, lane=8)
    pairs = nibble_pairs(build, _in_rows(integers, 2).T, bits)
    halves = build.op("BitwiseAnd", pairs, np.uint8(15)), shift(build, pairs, 4, "RIGHT")
    return _shaped_like(build, build.op("Concat", *halves, axis=0), integers)


def shift(build: Builder, values: ir.Value, positions: int | list[list[int]], direction: str) -> ir.Value:
    return build.op("BitShift", values, np.array(positions, np.uint8), direction=direction) if positions else values


def _lanes(build: Builder, content: Tensor, bits: int, lane: int) -> ir.Value:
    """Bytes in which each run of `lane` bits uses only its low `bits`.

    Of every `lane` bytes, `bits` are stored. The unused bits of the i-th hold bit i of all the others.
    """
    if bits == lane:
        return build.constant(content)
    lowest = 0x11 if lane == 4 else 0x01
    rows = _in_rows(content, lane)
    stored = rows[:bits].clone()
    for bit in range(bits):
        for position in range(bits, lane):
            stored[bit] |= (rows[position] >> bit & lowest) << position
    packed, positions = build.constant(stored), [[position] for position in range(bits, lane)]

    def bit_of_the_others(bit: int) -> ir.Value:
        found = shift(build, build.op("Gather", packed, [bit]), positions, "RIGHT")
        return shift(build, build.op("BitwiseAnd", found, np.uint8(lowest)), bit, "LEFT")

    kept = build.op("BitwiseAnd", packed, np.uint8(lowest * (2**bits - 1)))
    others = reduce(partial(build.op, "BitwiseOr"), map(bit_of_the_others, range(bits)))
    return _shaped_like(build, build.op("Concat", kept, others, axis=0), content)


def _in_rows(content: Tensor, count: int) -> Tensor:
    return in_groups(content.flatten(), count).view(count, -1)


def _shaped_like(build: Builder, values: ir.Value, content: Tensor) -> ir.Value:
    flat = build.op("Slice", build.op("Reshape", values, [-1]), [0], [content.numel()])
    return build.op("Reshape", flat, list(content.shape))
