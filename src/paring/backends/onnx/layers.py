"""Matrix products, convolutions and sums as ONNX Runtime's kernels."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from paring.backends.onnx import activations as ranges
from paring.backends.onnx.builder import RUNTIME_DOMAIN, Builder
from paring.backends.onnx.packing import code_bytes, float_weight, nibble_pairs, shift
from paring.ir.layers import Product, Sum, Window
from paring.ir.quantized import IntegerProduct, IntegerSum, TiedTable
from paring.ir.quantizers import in_groups, to_nibbles
from paring.serve.precision import Precision

AnyProduct = Product | IntegerProduct
_ALL = slice(None)
_FLOAT_ACTIVATIONS, _INT8_ACTIVATIONS = 1, 4  # MatMulNBits' levels of accuracy


def encode(build: Builder, product: AnyProduct, values: ir.Value) -> ir.Value:
    """Float activations as the product's kernel takes them."""
    if not isinstance(product, IntegerProduct):
        return values
    if product.input:
        return ranges.encode(build, product.input, values)
    bits, group = product.precision.activation_bits, product.precision.group
    # The kernel for groups rounds to 8 bits by itself.
    return (
        ranges.round_groups(build, values, product.weight.shape[1], bits, group)
        if bits and group and bits < 8
        else values
    )


def multiply(build: Builder, product: AnyProduct, encoded: ir.Value, outputs: slice = _ALL) -> ir.Value:
    """A matrix product's `outputs`, in float."""
    bias = product.bias[outputs]
    if not isinstance(product, IntegerProduct):
        return build.op("Add", build.op("MatMul", encoded, float_weight(build, product.weight[outputs].T)), bias)
    if product.precision.kernel == "float":
        return build.op(
            "Add", build.op("MatMul", encoded, build.op("Transpose", _widened(build, product, outputs))), bias
        )
    if product.input is None:
        return _in_groups(build, product, encoded, outputs)
    return _in_integers(build, product, encoded, outputs, bias)


def _in_integers(
    build: Builder, product: IntegerProduct, codes: ir.Value, outputs: slice, bias: Tensor | None
) -> ir.Value:
    assert product.input
    scale, zero = ranges.grid_numbers(product.input)
    steps = _steps(build, product, product.weight[outputs].T)
    weight_scale = product.scale()[outputs, 0] / product.precision.split
    return build.op("MatMulIntegerToFloat", codes, steps, scale, weight_scale, zero, None, bias, domain=RUNTIME_DOMAIN)


def linear(build: Builder, product: AnyProduct | None, values: ir.Value) -> ir.Value:
    if product is None:
        return values
    if not (isinstance(product, IntegerProduct) and product.input and product.input.peak is not None):
        return multiply(build, product, encode(build, product, values))
    # As `token_gains`. Each token is scaled into the fixed range, and its outputs are scaled back.
    gains = build.op("Div", build.op("ReduceMax", values, [-1]), product.input.peak)
    gains = build.op("Max", gains, np.float32(1))
    outputs = _in_integers(build, product, encode(build, product, build.op("Div", values, gains)), _ALL, None)
    return build.op("Add", build.op("Mul", outputs, gains), product.bias)


def _steps(build: Builder, product: IntegerProduct, codes: Tensor) -> ir.Value:
    """Symmetric codes as the signed integers that the kernel multiplies by."""
    split = product.precision.split
    zero = int(product.zero[0, 0] * split)
    if (bits := product.precision.stored_bits) == 8:
        return build.constant(codes.to(torch.int8) - zero)
    whole = shift(build, code_bytes(build, codes, bits), split - 1, "LEFT")
    return build.op("Sub", build.op("Cast", whole, to=ir.DataType.INT8), np.int8(zero))


def _scales(build: Builder, product: IntegerProduct, outputs: slice) -> ir.Value:
    """(outputs, groups): what one of the kernel's steps is worth."""
    scales = (product.scale()[outputs] / product.precision.split).cpu().numpy()
    if not product.precision.group:
        return build.constant(scales)
    return build.op("Cast", scales.astype(ir.DataType.BFLOAT16.numpy()), to=ir.DataType.FLOAT)


def _zeros(product: IntegerProduct, outputs: slice) -> Tensor:
    return (product.zero[outputs] * product.precision.split).to(torch.uint8)


def _grouped_codes(build: Builder, product: IntegerProduct, outputs: slice) -> ir.Value:
    """(outputs, groups, bytes), in steps. Up to 4 bits, a byte holds two."""
    precision = product.precision
    codes = in_groups(product.weight[outputs].flatten(1), precision.group)
    if precision.weight_bits > 4:
        return code_bytes(build, codes, precision.stored_bits)
    return shift(build, nibble_pairs(build, codes, precision.stored_bits), precision.split - 1, "LEFT")


def grouped_operands(build: Builder, product: IntegerProduct, outputs: slice) -> list[ir.Value]:
    """The codes, scales and zeros, as the kernels for groups take them."""
    zeros = _zeros(product, outputs)
    zeros = to_nibbles(zeros) if product.precision.kernel_bits == 4 else zeros
    return [_grouped_codes(build, product, outputs), _scales(build, product, outputs), build.constant(zeros)]


def accuracy_level(precision: Precision) -> int:
    return _INT8_ACTIVATIONS if precision.activation_bits == 8 else _FLOAT_ACTIVATIONS


def _in_groups(build: Builder, product: IntegerProduct, values: ir.Value, outputs: slice) -> ir.Value:
    precision, bias = product.precision, product.bias[outputs]
    return build.op(
        "MatMulNBits",
        values,
        *grouped_operands(build, product, outputs),
        None,
        bias,
        domain=RUNTIME_DOMAIN,
        K=product.weight.shape[1],
        N=len(bias),
        bits=precision.kernel_bits,
        block_size=precision.group,
        accuracy_level=accuracy_level(precision),
    )


def _widened(build: Builder, product: IntegerProduct, outputs: slice = _ALL, ids: ir.Value | None = None) -> ir.Value:
    """The weight's rows in float: (outputs, inputs), or (*ids, inputs)."""
    parts = [
        _grouped_codes(build, product, outputs),
        build.constant(_zeros(product, outputs)),
        _scales(build, product, outputs),
    ]
    codes, zeros, scales = parts if ids is None else (build.op("Gather", part, ids) for part in parts)
    width = product.weight[0].numel()
    if product.precision.weight_bits <= 4:
        halves = build.op("BitwiseAnd", codes, np.uint8(15)), shift(build, codes, 4, "RIGHT")
        codes = build.op("Concat", *(build.op("Unsqueeze", half, [-1]) for half in halves), axis=-1)
        codes = build.op("Reshape", codes, _keeping(build, scales, 0))
    codes, zeros = (build.op("Cast", part, to=ir.DataType.FLOAT) for part in (codes, zeros))
    zeros, scales_by_group = (build.op("Unsqueeze", part, [-1]) for part in (zeros, scales))
    weight = build.op("Mul", build.op("Sub", codes, zeros), scales_by_group)
    return build.op("Slice", build.op("Reshape", weight, _keeping(build, scales, 1)), [0], [width], [-1])


def _keeping(build: Builder, like: ir.Value, but: int) -> ir.Value:
    """A shape with all but the last `but` axes of `like`, and one more for the rest."""
    return build.op("Concat", build.op("Shape", like, end=-but or None), [-1], axis=0)


def multiply_by_table(build: Builder, product: Product, values: ir.Value) -> ir.Value:
    """A float product whose weight is written as the embedding table's is, so that the file keeps one."""
    return build.op("Add", build.op("MatMul", values, build.op("Transpose", product.weight)), product.bias)


def look_up(build: Builder, table: TiedTable, ids: ir.Value) -> ir.Value:
    """It writes the product's own constants again, and the file keeps one of each."""
    product = table.product
    if product.input is None:
        return _widened(build, product, ids=ids)
    steps = build.op("Gather", build.op("Transpose", _steps(build, product, product.weight.T)), ids)
    scales = build.op("Gather", _scales(build, product, _ALL), ids)
    return build.op("Mul", build.op("Cast", steps, to=ir.DataType.FLOAT), scales)


def convolve(build: Builder, product: AnyProduct, window: Window, values: ir.Value) -> ir.Value:
    geometry: dict[str, Any] = {
        "strides": window.stride,
        "pads": window.padding * 2,
        "dilations": window.dilation,
        "group": window.groups,
    }
    if not isinstance(product, IntegerProduct) or not (product.input and product.output):
        if isinstance(product, IntegerProduct):
            weight = build.op("Reshape", _widened(build, product), list(product.weight.shape))
        else:
            weight = float_weight(build, product.weight)
        result = build.op("Conv", values, weight, product.bias, **geometry)
        return build.op("Relu", result) if window.relu else result
    codes = encode(build, product, values)
    if folded := _fold_pixels(build, product, window, codes, values.shape):
        codes, steps, geometry = folded
    else:
        steps = _steps(build, product, product.weight)
    scale = product.scale()[:, 0] / product.precision.split
    result = build.op(
        "QLinearConv",
        codes,
        *ranges.grid_numbers(product.input),
        steps,
        scale if product.output.spread is None else scale / product.output.spread.flatten(),
        np.zeros(len(scale), np.int8),
        *ranges.grid_numbers(product.output),
        product.bias_steps().to(torch.int32),
        **geometry,
    )
    return ranges.decode(build, product.output, result, window.relu)


def _fold_pixels(
    build: Builder, product: IntegerProduct, window: Window, codes: ir.Value, shape: ir.Shape | None
) -> tuple[ir.Value, ir.Value, dict[str, Any]] | None:
    """A first convolution with stride 2, as one with stride 1 on cells of 2 x 2 pixels.

    The sums are the same, and the runtime's fast kernel needs a multiple of four channels.
    """
    channels, sizes = product.weight.shape[1], [size for size in (shape or [])[2:] if isinstance(size, int)]
    plain = (window.stride, window.dilation, window.groups) == ((2, 2), (1, 1), 1)
    if not plain or channels > 3 or len(sizes) != 2 or any(size % 2 for size in sizes):
        return None
    sides: list[int] = []
    before, after = [], []
    for size, reach, padding in zip(sizes, product.weight.shape[2:], window.padding, strict=True):
        sides = [padding % 2, (reach + padding) % 2, *sides]
        before.append((padding + 1) // 2)
        after.append((size + 2 * padding - reach) // 2 + (reach + padding % 2 + 1) // 2 - size // 2 - before[-1])
    steps = functional.pad(product.whole_steps().view(product.weight.shape), sides)
    # (outputs, channel, cell row, row in it, cell column, column in it) to the order of the cells below
    steps = steps.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 1, 3, 5, 2, 4).flatten(1, 3)
    height, width = (size // 2 for size in sizes)
    # Each transposition moves one axis, which the runtime does quickly.
    lines = build.op("Transpose", build.op("Reshape", codes, [-1, height, 2, 2 * width]), perm=[0, 2, 1, 3])
    cells = build.op("Transpose", build.op("Reshape", lines, [-1, 2 * channels, height * width, 2]), perm=[0, 2, 1, 3])
    cells = build.op("Transpose", build.op("Reshape", cells, [-1, height, width, 4 * channels]), perm=[0, 3, 1, 2])
    return cells, build.constant(steps.to(torch.int8)), {"pads": before + after}


def add(build: Builder, total: Sum, terms: list[ir.Value]) -> ir.Value:
    if not isinstance(total, IntegerSum):
        result = build.op("Add", *terms)
        return build.op("Relu", result) if total.relu else result
    first, second = (ranges.codes_behind(build, term) for term in terms)
    if first and second and total.output.spread is None:
        operands = *first.operands(), *second.operands(), *ranges.grid_numbers(total.output)
        codes = build.op("QLinearAdd", *operands, domain=RUNTIME_DOMAIN)
    else:
        codes = ranges.encode(build, total.output, build.op("Add", *terms))
    return ranges.decode(build, total.output, codes, total.relu)
