"""Linear layers, convolutions and sums as ONNX Runtime's kernels."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from paring.backends.onnx import activations
from paring.backends.onnx.builder import RUNTIME_DOMAIN, Builder
from paring.backends.onnx.formats import kernel, kernel_bits
from paring.backends.onnx.packing import float_weight, integer_bytes, nibble_pairs, shift
from paring.ir.layers import Add, Layer, Window
from paring.ir.quantized import QuantizedAdd, QuantizedLayer, TiedEmbedding
from paring.ir.quantizers import in_groups, to_nibbles
from paring.serve.precision import Precision

AnyLayer = Layer | QuantizedLayer
Rows = slice | Tensor  # of a weight
_ALL = slice(None)
_FLOAT_ACTIVATIONS, _INT8_ACTIVATIONS = 1, 4  # MatMulNBits' levels of accuracy


def encode(build: Builder, layer: AnyLayer, values: ir.Value) -> ir.Value:
    """Float activations as the layer's kernel takes them."""
    if not isinstance(layer, QuantizedLayer):
        return values
    if layer.input:
        return activations.encode(build, layer.input, values)
    bits, group = layer.precision.activation_bits, layer.precision.group
    # The kernel for groups rounds to 8 bits by itself.
    return (
        activations.round_groups(build, values, layer.weight.shape[1], bits, group)
        if bits and group and bits < 8
        else values
    )


def multiply(build: Builder, layer: AnyLayer, encoded: ir.Value, outputs: Rows = _ALL) -> ir.Value:
    """A linear layer's `outputs`, in float."""
    bias = layer.bias[outputs]
    if not isinstance(layer, QuantizedLayer):
        return build.op("Add", build.op("MatMul", encoded, float_weight(build, layer.weight[outputs].T)), bias)
    if kernel(layer.precision) == "float":
        return build.op(
            "Add", build.op("MatMul", encoded, build.op("Transpose", _widened(build, layer, outputs))), bias
        )
    if layer.input is None:
        return _in_groups(build, layer, encoded, outputs)
    return _in_integers(build, layer, encoded, outputs, bias)


def _in_integers(
    build: Builder, layer: QuantizedLayer, integers: ir.Value, outputs: Rows, bias: Tensor | None
) -> ir.Value:
    assert layer.input
    scale, zero = activations.scale_and_zero(layer.input)
    steps = _steps(build, layer, layer.weight[outputs].T)
    weight_scale = layer.scale()[outputs, 0] / layer.precision.split
    return build.op(
        "MatMulIntegerToFloat", integers, steps, scale, weight_scale, zero, None, bias, domain=RUNTIME_DOMAIN
    )


def linear(build: Builder, layer: AnyLayer | None, values: ir.Value) -> ir.Value:
    if layer is None:
        return values
    if not (isinstance(layer, QuantizedLayer) and layer.input and layer.input.peak is not None):
        return multiply(build, layer, encode(build, layer, values))
    # As `token_gains`. Each token is scaled into the fixed range, and its outputs are scaled back.
    gains = build.op("Div", build.op("ReduceMax", values, [-1]), layer.input.peak)
    gains = build.op("Max", gains, np.float32(1))
    outputs = _in_integers(build, layer, encode(build, layer, build.op("Div", values, gains)), _ALL, None)
    return build.op("Add", build.op("Mul", outputs, gains), layer.bias)


def _steps(build: Builder, layer: QuantizedLayer, integers: Tensor) -> ir.Value:
    """Symmetric integers as the signed integers that the kernel multiplies by."""
    split = layer.precision.split
    zero = int(layer.zero[0, 0] * split)
    if (bits := layer.precision.stored_bits) == 8:
        return build.constant(integers.to(torch.int8) - zero)
    whole = shift(build, integer_bytes(build, integers, bits), split - 1, "LEFT")
    return build.op("Sub", build.op("Cast", whole, to=ir.DataType.INT8), np.int8(zero))


def _scales(build: Builder, layer: QuantizedLayer, outputs: Rows) -> ir.Value:
    """(outputs, groups): what one of the kernel's steps is worth."""
    scales = (layer.scale()[outputs] / layer.precision.split).cpu().numpy()
    if not layer.precision.group:
        return build.constant(scales)
    return build.op("Cast", scales.astype(ir.DataType.BFLOAT16.numpy()), to=ir.DataType.FLOAT)


def _zeros(layer: QuantizedLayer, outputs: Rows) -> Tensor:
    return (layer.zero[outputs] * layer.precision.split).to(torch.uint8)


def _grouped_integers(build: Builder, layer: QuantizedLayer, outputs: Rows) -> ir.Value:
    """(outputs, groups, bytes), in steps. Up to 4 bits, a byte holds two."""
    precision = layer.precision
    integers = in_groups(layer.weight[outputs].flatten(1), precision.group)
    if precision.weight_bits > 4:
        return integer_bytes(build, integers, precision.stored_bits)
    return shift(build, nibble_pairs(build, integers, precision.stored_bits), precision.split - 1, "LEFT")


def grouped_operands(build: Builder, layer: QuantizedLayer, outputs: Rows) -> list[ir.Value]:
    """The integers, scales and zeros, as the kernels for groups take them."""
    zeros = _zeros(layer, outputs)
    zeros = to_nibbles(zeros) if kernel_bits(layer.precision) == 4 else zeros
    return [_grouped_integers(build, layer, outputs), _scales(build, layer, outputs), build.constant(zeros)]


def accuracy_level(precision: Precision) -> int:
    return _INT8_ACTIVATIONS if precision.activation_bits == 8 else _FLOAT_ACTIVATIONS


def _in_groups(build: Builder, layer: QuantizedLayer, values: ir.Value, outputs: Rows) -> ir.Value:
    precision, bias = layer.precision, layer.bias[outputs]
    return build.op(
        "MatMulNBits",
        values,
        *grouped_operands(build, layer, outputs),
        None,
        bias,
        domain=RUNTIME_DOMAIN,
        K=layer.weight.shape[1],
        N=len(bias),
        bits=kernel_bits(precision),
        block_size=precision.group,
        accuracy_level=accuracy_level(precision),
    )


def _widened(build: Builder, layer: QuantizedLayer, outputs: Rows = _ALL, ids: ir.Value | None = None) -> ir.Value:
    """The weight's rows in float: (outputs, inputs), or (*ids, inputs)."""
    parts = [
        _grouped_integers(build, layer, outputs),
        build.constant(_zeros(layer, outputs)),
        _scales(build, layer, outputs),
    ]
    integers, zeros, scales = parts if ids is None else (build.op("Gather", part, ids) for part in parts)
    width = layer.weight[0].numel()
    if layer.precision.weight_bits <= 4:
        halves = build.op("BitwiseAnd", integers, np.uint8(15)), shift(build, integers, 4, "RIGHT")
        integers = build.op("Concat", *(build.op("Unsqueeze", half, [-1]) for half in halves), axis=-1)
        integers = build.op("Reshape", integers, _keeping(build, scales, 0))
    integers, zeros = (build.op("Cast", part, to=ir.DataType.FLOAT) for part in (integers, zeros))
    zeros, scales_by_group = (build.op("Unsqueeze", part, [-1]) for part in (zeros, scales))
    weight = build.op("Mul", build.op("Sub", integers, zeros), scales_by_group)
    return build.op("Slice", build.op("Reshape", weight, _keeping(build, scales, 1)), [0], [width], [-1])


def _keeping(build: Builder, like: ir.Value, but: int) -> ir.Value:
    """A shape with all but the last `but` axes of `like`, and one more for the rest."""
    return build.op("Concat", build.op("Shape", like, end=-but or None), [-1], axis=0)


def multiply_by_table(build: Builder, layer: Layer, values: ir.Value) -> ir.Value:
    """A float layer whose weight is written as the embedding table's is, so that the file keeps one."""
    return build.op("Add", build.op("MatMul", values, build.op("Transpose", layer.weight)), layer.bias)


def look_up(build: Builder, table: TiedEmbedding, ids: ir.Value) -> ir.Value:
    """It writes the layer's own constants again, and the file keeps one of each."""
    layer = table.layer
    if layer.input is None:
        return _widened(build, layer, ids=ids)
    steps = build.op("Gather", build.op("Transpose", _steps(build, layer, layer.weight.T)), ids)
    scales = build.op("Gather", _scales(build, layer, _ALL), ids)
    return build.op("Mul", build.op("Cast", steps, to=ir.DataType.FLOAT), scales)


def convolve(build: Builder, layer: AnyLayer, window: Window, values: ir.Value) -> ir.Value:
    geometry: dict[str, Any] = {
        "strides": window.stride,
        "pads": window.padding * 2,
        "dilations": window.dilation,
        "group": window.groups,
    }
    if not isinstance(layer, QuantizedLayer) or not (layer.input and layer.output):
        if isinstance(layer, QuantizedLayer):
            weight = build.op("Reshape", _widened(build, layer), list(layer.weight.shape))
        else:
            weight = float_weight(build, layer.weight)
        result = build.op("Conv", values, weight, layer.bias, **geometry)
        return build.op("Relu", result) if window.relu else result
    integers = encode(build, layer, values)
    if folded := _fold_pixels(build, layer, window, integers, values.shape):
        integers, steps, geometry = folded
    else:
        steps = _steps(build, layer, layer.weight)
    scale = layer.scale()[:, 0] / layer.precision.split
    result = build.op(
        "QLinearConv",
        integers,
        *activations.scale_and_zero(layer.input),
        steps,
        scale if layer.output.channel_scale is None else scale / layer.output.channel_scale.flatten(),
        np.zeros(len(scale), np.int8),
        *activations.scale_and_zero(layer.output),
        layer.bias_steps().to(torch.int32),
        **geometry,
    )
    return activations.decode(build, layer.output, result, window.relu)


def _fold_pixels(
    build: Builder, layer: QuantizedLayer, window: Window, integers: ir.Value, shape: ir.Shape | None
) -> tuple[ir.Value, ir.Value, dict[str, Any]] | None:
    """A first convolution with stride 2, as one with stride 1 on cells of 2 x 2 pixels.

    The sums are the same, and the runtime's fast kernel needs a multiple of four channels.
    """
    channels, sizes = layer.weight.shape[1], [size for size in (shape or [])[2:] if isinstance(size, int)]
    plain = (window.stride, window.dilation, window.groups) == ((2, 2), (1, 1), 1)
    if not plain or channels > 3 or len(sizes) != 2 or any(size % 2 for size in sizes):
        return None
    sides: list[int] = []
    before, after = [], []
    for size, reach, padding in zip(sizes, layer.weight.shape[2:], window.padding, strict=True):
        sides = [padding % 2, (reach + padding) % 2, *sides]
        before.append((padding + 1) // 2)
        after.append((size + 2 * padding - reach) // 2 + (reach + padding % 2 + 1) // 2 - size // 2 - before[-1])
    steps = functional.pad(layer.whole_steps().view(layer.weight.shape), sides)
    # (outputs, channel, cell row, row in it, cell column, column in it) to the order of the cells below
    steps = steps.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 1, 3, 5, 2, 4).flatten(1, 3)
    height, width = (size // 2 for size in sizes)
    # Each transposition moves one axis, which the runtime does quickly.
    lines = build.op("Transpose", build.op("Reshape", integers, [-1, height, 2, 2 * width]), perm=[0, 2, 1, 3])
    cells = build.op("Transpose", build.op("Reshape", lines, [-1, 2 * channels, height * width, 2]), perm=[0, 2, 1, 3])
    cells = build.op("Transpose", build.op("Reshape", cells, [-1, height, width, 4 * channels]), perm=[0, 3, 1, 2])
    return cells, build.constant(steps.to(torch.int8)), {"pads": before + after}


def add(build: Builder, total: Add, terms: list[ir.Value]) -> ir.Value:
    if not isinstance(total, QuantizedAdd):
        result = build.op("Add", *terms)
        return build.op("Relu", result) if total.relu else result
    first, second = (activations.integers_behind(build, term) for term in terms)
    if first and second and total.output.channel_scale is None:
        operands = *first.operands(), *second.operands(), *activations.scale_and_zero(total.output)
        integers = build.op("QLinearAdd", *operands, domain=RUNTIME_DOMAIN)
    else:
        integers = activations.encode(build, total.output, build.op("Add", *terms))
    return activations.decode(build, total.output, integers, total.relu)
