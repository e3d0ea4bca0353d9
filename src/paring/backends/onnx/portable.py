"""ONNX Runtime's own operators in standard ones, which give the same values."""

from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

if TYPE_CHECKING:
    from paring.backends.onnx.builder import Builder


def in_standard_operators(build: "Builder", kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
    forms: dict[str, Any] = {
        "FusedMatMul": _product,
        "MatMulIntegerToFloat": _integer_product,
        "QLinearAdd": _sum,
        "QLinearConv": _convolution,
        "RotaryEmbedding": _rotary,
    }
    return forms[kind](build, *inputs, **attributes)


def _product(build: "Builder", first: ir.Value, second: ir.Value, alpha: float = 1.0, **turns: int) -> ir.Value:
    """Of two values with four axes."""

    def turned(value: ir.Value, side: str) -> ir.Value:
        axes = [1, 2, 0, 3] if turns.get(f"transBatch{side}") else [0, 1, 2, 3]
        axes = [*axes[:2], axes[3], axes[2]] if turns.get(f"trans{side}") else axes
        return value if axes == sorted(axes) else build.op("Transpose", value, perm=axes)

    product = build.op("MatMul", turned(first, "A"), turned(second, "B"))
    return product if alpha == 1 else build.op("Mul", product, np.float32(alpha))


def _integer_product(
    build: "Builder", integers: Any, steps: Any, scale: Any, weight_scale: Any, zero: Any, _: None, bias: Any
) -> ir.Value:
    sums = build.op("Cast", build.op("MatMulInteger", integers, steps, zero), to=ir.DataType.FLOAT)
    scaled = build.op("Mul", sums, weight_scale * float(scale))
    return scaled if bias is None else build.op("Add", scaled, bias)


def _sum(build: "Builder", *operands: Any) -> ir.Value:
    terms = (build.op("DequantizeLinear", *operands[at : at + 3]) for at in (0, 3))
    return build.op("QuantizeLinear", build.op("Add", *terms), *operands[6:])


def _convolution(build: "Builder", *operands: Any, **geometry: Any) -> ir.Value:
    """The operator is standard, but OpenVINO misreads a scale for each output. Runtimes fuse this form."""
    integers, scale, zero, steps, weight_scale, weight_zero, *output, bias = operands
    values = build.op("DequantizeLinear", integers, scale, zero)
    weight = build.op("DequantizeLinear", steps, weight_scale, weight_zero, axis=0)
    bias = build.op("DequantizeLinear", bias, weight_scale * float(scale), axis=0)
    return build.op("QuantizeLinear", build.op("Conv", values, weight, bias, **geometry), *output)


def _rotary(build: "Builder", values: ir.Value, positions: ir.Value, *tables: ir.Value) -> ir.Value:
    cos, sin = (build.op("Unsqueeze", build.op("Gather", table, positions), [1]) for table in tables)
    first, second = build.node("Split", values, outputs=2, axis=-1, num_outputs=2).outputs
    halves = (
        build.op("Sub", build.op("Mul", first, cos), build.op("Mul", second, sin)),
        build.op("Add", build.op("Mul", second, cos), build.op("Mul", first, sin)),
    )
    return build.op("Concat", *halves, axis=-1)
