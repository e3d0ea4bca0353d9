"""Activations into integers and back, without the round trips that change nothing."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from paring.backends.onnx.builder import Builder
from paring.ir.quantizers import ActivationQuantizer

_INTEGERS = "paring.codes"


@dataclass(frozen=True)
class Integers:
    """A uint8 value, and what it stands for."""

    value: ir.Value
    scale: np.float32
    zero: np.uint8

    @classmethod
    def on(cls, quantizer: ActivationQuantizer, value: ir.Value) -> "Integers":
        return cls(value, *scale_and_zero(quantizer))

    def operands(self) -> tuple[ir.Value, np.float32, np.uint8]:
        return self.value, self.scale, self.zero


def scale_and_zero(quantizer: ActivationQuantizer) -> tuple[np.float32, np.uint8]:
    return np.float32(quantizer.scale().item()), np.uint8(quantizer.zero().item())


def integers_behind(build: Builder, values: ir.Value) -> Integers | None:
    """The integers that these values were decoded from, if any. A maximum of values is a maximum of integers."""
    node = values.producer()
    pools = _INTEGERS not in values.meta and node and node.op_type == "MaxPool" and not values.index()
    if pools and node and node.inputs[0] and (source := integers_behind(build, node.inputs[0])):
        pooled = build.op("MaxPool", source.value, **node.attributes)
        values.meta[_INTEGERS] = Integers(pooled, source.scale, source.zero)
    return values.meta.get(_INTEGERS)


def encode(build: Builder, quantizer: ActivationQuantizer, values: ir.Value) -> ir.Value:
    known = integers_behind(build, values)
    if known and quantizer.channel_scale is None and (known.scale, known.zero) == scale_and_zero(quantizer):
        integers = known.value
    else:
        values = build.op("DequantizeLinear", *known.operands()) if known else values  # not pooled twice
        values = values if quantizer.channel_scale is None else build.op("Div", values, quantizer.channel_scale)
        integers = build.op("QuantizeLinear", values, *scale_and_zero(quantizer))
    return build.op("Clip", integers, None, np.uint8(quantizer.top)) if quantizer.bits < 8 else integers


def decode(build: Builder, quantizer: ActivationQuantizer, integers: ir.Value, relu: bool) -> ir.Value:
    if relu and quantizer.zero() > 0:  # otherwise the lowest integer has done the ReLU's work
        integers = build.op("Clip", integers, scale_and_zero(quantizer)[1])
    values = build.op("DequantizeLinear", integers, *scale_and_zero(quantizer))
    values.meta[_INTEGERS] = Integers.on(quantizer, integers)
    return values if quantizer.channel_scale is None else build.op("Mul", values, quantizer.channel_scale)


def round_groups(build: Builder, values: ir.Value, width: int, bits: int, group: int) -> ir.Value:
    """As `paring.ir.quantizers.round_groups`."""
    padded = build.op("Pad", values, [0, -width % group], None, [-1])
    groups = build.op("Reshape", padded, [-1, group])
    reach = build.op("Max", build.op("ReduceMax", build.op("Abs", groups), [1]), np.float32(1e-20))
    scale = build.op("Div", reach, np.float32(2 ** (bits - 1) - 1))
    rounded = build.op("Mul", build.op("Round", build.op("Div", groups, scale)), scale)
    return build.op("Slice", build.op("Reshape", rounded, build.op("Shape", padded)), [0], [width], [-1])
