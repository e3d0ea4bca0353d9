"""Activations into codes and back, without the round trips that change nothing."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from paring.backends.onnx.builder import Builder
from paring.ir.quantizers import Range

_CODES = "paring.codes"


@dataclass(frozen=True)
class Codes:
    """A uint8 value, and what it stands for."""

    value: ir.Value
    scale: np.float32
    zero: np.uint8

    @classmethod
    def on(cls, grid: Range, value: ir.Value) -> "Codes":
        return cls(value, *grid_numbers(grid))

    def operands(self) -> tuple[ir.Value, np.float32, np.uint8]:
        return self.value, self.scale, self.zero


def grid_numbers(grid: Range) -> tuple[np.float32, np.uint8]:
    return np.float32(grid.scale().item()), np.uint8(grid.zero().item())


def codes_behind(build: Builder, values: ir.Value) -> Codes | None:
    """The codes that these values were decoded from, if any. A maximum of values is a maximum of codes."""
    node = values.producer()
    pools = _CODES not in values.meta and node and node.op_type == "MaxPool" and not values.index()
    if pools and node and node.inputs[0] and (source := codes_behind(build, node.inputs[0])):
        pooled = build.op("MaxPool", source.value, **node.attributes)
        values.meta[_CODES] = Codes(pooled, source.scale, source.zero)
    return values.meta.get(_CODES)


def encode(build: Builder, grid: Range, values: ir.Value) -> ir.Value:
    known = codes_behind(build, values)
    if known and grid.spread is None and (known.scale, known.zero) == grid_numbers(grid):
        codes = known.value
    else:
        values = build.op("DequantizeLinear", *known.operands()) if known else values  # not pooled twice
        values = values if grid.spread is None else build.op("Div", values, grid.spread)
        codes = build.op("QuantizeLinear", values, *grid_numbers(grid))
    return build.op("Clip", codes, None, np.uint8(grid.top)) if grid.bits < 8 else codes


def decode(build: Builder, grid: Range, codes: ir.Value, relu: bool) -> ir.Value:
    if relu and grid.zero() > 0:  # otherwise the lowest code has done the ReLU's work
        codes = build.op("Clip", codes, grid_numbers(grid)[1])
    values = build.op("DequantizeLinear", codes, *grid_numbers(grid))
    values.meta[_CODES] = Codes.on(grid, codes)
    return values if grid.spread is None else build.op("Mul", values, grid.spread)


def round_groups(build: Builder, values: ir.Value, width: int, bits: int, group: int) -> ir.Value:
    """As `paring.ir.quantizers.round_groups`."""
    padded = build.op("Pad", values, [0, -width % group], None, [-1])
    groups = build.op("Reshape", padded, [-1, group])
    reach = build.op("Max", build.op("ReduceMax", build.op("Abs", groups), [1]), np.float32(1e-20))
    scale = build.op("Div", reach, np.float32(2 ** (bits - 1) - 1))
    rounded = build.op("Mul", build.op("Round", build.op("Div", groups, scale)), scale)
    return build.op("Slice", build.op("Reshape", rounded, build.op("Shape", padded)), [0], [width], [-1])
