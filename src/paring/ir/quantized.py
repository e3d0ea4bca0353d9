"""The integer parts of a network. In torch they are simulated: the values are the kernels', the speed is not."""

import torch
from torch import Tensor, nn

from paring.ir.layers import Add, Convolution, EmbeddingTable, Layer, Linear, Matrix, Window, times_inputs
from paring.ir.quantizers import ActivationQuantizer, in_groups, round_groups, straight_through
from paring.serve.precision import Precision

BIAS_LIMIT = 2**30  # a convolution adds its bias to 32-bit sums


def stored_scale(log_scale: Tensor, precision: Precision) -> Tensor:
    """Scales as the file holds them. Those of groups are many, so they take 16 bits."""
    scale = log_scale.exp()
    return straight_through(scale, scale.bfloat16().float()) if precision.group else scale


def weight_of(integers: Tensor, zero: Tensor, scale: Tensor, group: int | None) -> Tensor:
    """(integer - zero) x scale, for integers (..., inputs) with a zero and a scale for each (..., group)."""
    return ((in_groups(integers, group) - zero[..., None]) * scale[..., None]).flatten(-2)[..., : integers.shape[-1]]


class QuantizedLayer(nn.Module):
    """A layer whose weight is (integer - zero) x scale, with a scale and a zero for each (output, group).

    `weight` holds the integers, a byte each. While it is unfrozen for training, it holds them unrounded.
    The integers stand for the weight times the channel scale of `input`.
    """

    weight: Tensor
    zero: Tensor

    def __init__(
        self,
        form: Matrix | Window,
        precision: Precision,
        *,
        integers: Tensor,
        log_scale: Tensor,
        zero: Tensor,
        bias: Tensor,
        input: ActivationQuantizer | None = None,
        output: ActivationQuantizer | None = None,
    ) -> None:
        super().__init__()
        self.form = form
        self.precision = precision
        self.register_buffer("weight", integers.to(torch.uint8))
        self.register_buffer("zero", zero)
        self.log_scale = nn.Parameter(log_scale)
        self.bias = nn.Parameter(bias)
        self.input = input
        self.output = output  # the kernel of a convolution gives integers

    def unfreeze(self) -> None:
        integers = self.weight.float()
        del self.weight
        self.weight = nn.Parameter(integers)

    def freeze(self) -> None:
        integers = self.integers().detach().to(torch.uint8)
        del self.weight
        self.register_buffer("weight", integers)

    def integers(self) -> Tensor:
        if not self.weight.is_floating_point():
            return self.weight
        return straight_through(self.weight, self.weight.detach().round().clamp_(0, self.precision.top))

    def scale(self) -> Tensor:
        return stored_scale(self.log_scale, self.precision)

    def whole_steps(self) -> Tensor:
        """The kernel's integers (outputs, groups, group), each worth `scale() / precision.split`."""
        steps = in_groups(self.integers().detach().flatten(1), self.precision.group) - self.zero[..., None]
        return (steps * self.precision.split).to(torch.int32)

    def sum_scale(self) -> Tensor:
        """What 1 is worth in each output's integer sum, where the input has a fixed range."""
        assert self.input
        return self.input.scale() * self.scale()[:, 0] / self.precision.split

    def bias_steps(self) -> Tensor:
        return (self.bias / self.sum_scale()).detach().round().clamp(-BIAS_LIMIT, BIAS_LIMIT)

    def float_weight(self) -> Tensor:
        weight = weight_of(self.integers().flatten(1), self.zero, self.scale(), self.precision.group)
        weight = weight.reshape(self.weight.shape)
        if self.input is None or self.input.channel_scale is None:
            return weight
        return times_inputs(weight, 1 / self.input.channel_scale, self.form.groups)

    def rounded(self, inputs: Tensor) -> Tensor:
        """The inputs as the kernel sees them."""
        if self.input:
            return self.input(inputs)
        bits, group = self.precision.activation_bits, self.precision.group
        return round_groups(inputs, bits, group) if bits and group else inputs

    def forward(self, inputs: Tensor) -> Tensor:
        if self.output is None:
            return self.form(self.rounded(inputs), self.float_weight(), self.bias)
        bias = straight_through(self.bias, self.bias_steps() * self.sum_scale())
        return self.output(self.form(self.rounded(inputs), self.float_weight(), bias))

    def to_float(self) -> Layer:
        weight, bias = self.float_weight(), self.bias.detach().clone()
        return Convolution(weight, bias, self.form) if isinstance(self.form, Window) else Linear(weight, bias)


class QuantizedAdd(Add):
    def __init__(self, relu: bool, output: ActivationQuantizer) -> None:
        super().__init__(relu)
        self.output = output

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return self.output(super().forward(first, second))

    def to_float(self) -> Add:
        return Add(self.relu)


class QuantizedEmbedding(nn.Module):
    """An embedding table as signed integers (entries, width), a scale for each entry and the mean entry.

    Most entries have integers of `bits` bits. The others, the fine ones, have 8.
    """

    integers: Tensor
    scale: Tensor
    mean: Tensor

    def __init__(self, integers: Tensor, scale: Tensor, mean: Tensor, bits: int) -> None:
        super().__init__()
        self.register_buffer("integers", integers.to(torch.int8))
        self.register_buffer("scale", scale)
        self.register_buffer("mean", mean)
        self.bits = bits

    def forward(self, ids: Tensor) -> Tensor:
        return self.integers[ids] * self.scale[ids] + self.mean

    def fine_entries(self) -> Tensor:
        limit = 2 ** (self.bits - 1)
        return ((self.integers.amin(1).int() < -limit) | (self.integers.amax(1).int() >= limit)).nonzero()[:, 0]

    def to_float(self) -> EmbeddingTable:
        return EmbeddingTable(self.integers * self.scale + self.mean)


class TiedEmbedding(nn.Module):
    """An embedding table whose entries are the rows of a layer's weight."""

    layer: QuantizedLayer

    def __init__(self, layer: QuantizedLayer) -> None:
        super().__init__()
        self.__dict__["layer"] = layer  # not a child, so that it is stored once

    def forward(self, ids: Tensor) -> Tensor:
        layer = self.layer
        scale = stored_scale(layer.log_scale[ids], layer.precision)
        return weight_of(layer.weight[ids], layer.zero[ids], scale, layer.precision.group)

    def to_float(self) -> EmbeddingTable:
        return EmbeddingTable(self.layer.float_weight())


QUANTIZED_PARTS = (QuantizedLayer, QuantizedAdd, QuantizedEmbedding, TiedEmbedding)
