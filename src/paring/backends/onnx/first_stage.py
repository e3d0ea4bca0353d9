"""A cascade's first stage as an ONNX model."""

import numpy as np
import onnx_ir as ir
from torch import nn

from paring.backends.onnx.builder import Builder
from paring.backends.onnx.kernels import emit
from paring.ir.first_stage import UNPOOLED, FirstStage

_END = 2**62


def first_stage_model(stage: FirstStage, input_names: list[str]) -> ir.Model:
    """As `FirstStage.forward`, in standard operators."""
    inputs = {name: ir.val(name, ir.DataType.INT64, ["batch", "length"]) for name in input_names}
    build = Builder.reading(*inputs.values())
    op = build.op
    real = op("Unsqueeze", op("Cast", inputs["attention_mask"], to=ir.DataType.FLOAT), [2])
    count = op("Max", op("ReduceSum", real, [1], keepdims=0), np.float32(1))

    def linear(layer: nn.Module, values: ir.Value) -> ir.Value:
        assert isinstance(layer, nn.Linear)
        return op("Add", op("MatMul", values, layer.weight.T), layer.bias)

    def normed(number: int, values: ir.Value) -> ir.Value:
        norm = stage.norms[number]
        return op("Mul", op("LayerNormalization", values, norm.weight, norm.bias, epsilon=norm.eps), real)

    def mean(values: ir.Value) -> ir.Value:
        return op("Div", op("ReduceSum", values, [1], keepdims=0), count)

    stream = emit(build, stage.words, [inputs["input_ids"]])
    if stage.sides is not None:
        stream = op("Add", stream, op("Gather", stage.sides, op("Min", inputs["token_type_ids"], 1)))
    for number, convolution in enumerate(stage.convolutions):
        values, distance = normed(number, stream), 2**number
        padded = op("Pad", values, [0, distance, 0, 0, distance, 0])
        before, after = op("Slice", padded, [0], [-2 * distance], [1]), op("Slice", padded, [2 * distance], [_END], [1])
        mixed = linear(convolution, op("Concat", before, values, after, axis=2))
        if number == stage.sizes.layers - 1:
            mixed = op("Add", mixed, op("Unsqueeze", linear(stage.context, mean(values)), [1]))
        stream = op("Add", stream, op("Relu", mixed))
    stream = normed(-1, stream)
    if not stage.sizes.by_token:
        masked = op("Add", stream, op("Mul", op("Sub", np.float32(1), real), np.float32(UNPOOLED)))
        stream = op("Concat", mean(stream), op("ReduceMax", masked, [1], keepdims=0), axis=1)
    return build.model(linear(stage.head, op("Relu", linear(stage.hidden, stream))))
