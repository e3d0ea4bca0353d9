"""The integer parts of a network. In torch they are simulated: the values are the kernels', the speed is not."""

import torch
from torch import Tensor, nn

from paring.ir.layers import Convolution, Linear, Matrix, Product, Sum, Table, Window, times_inputs
from paring.ir.quantizers import Range, in_groups, round_groups, through
from paring.serve.precision import Precision

BIAS_LIMIT = 2**30  # a convolution adds its bias to 32-bit sums


def stored_scale(log_scale: Tensor, precision: Precision) -> Tensor:
    """Scales as the file holds them. Those of groups are many, so they take 16 bits."""
    scale = log_scale.exp()
    return through(scale, scale.bfloat16().float()) if precision.group else scale


def weight_of(codes: Tensor, zero: Tensor, scale: Tensor, group: int | None) -> Tensor:
    """(code - zero) x scale, for codes (..., inputs) with a zero and a scale for each (..., group)."""
    return ((in_groups(codes, group) - zero[..., None]) * scale[..., None]).flatten(-2)[..., : codes.shape[-1]]


class IntegerProduct(nn.Module):
    """A product whose weight is (code - zero) x scale, with a scale and a zero for each (output, group).

    `weight` holds the codes, a byte each. While it is thawed for training, it holds them unrounded.
    The codes stand for the weight times the spread of `input`.
    """

    weight: Tensor
    zero: Tensor

    def __init__(
        self,
        form: Matrix | Window,
        precision: Precision,
        *,
        codes: Tensor,
        log_scale: Tensor,
        zero: Tensor,
        bias: Tensor,
        input: Range | None = None,
        output: Range | None = None,
    ) -> None:
        super().__init__()
        self.form = form
        self.precision = precision
        self.register_buffer("weight", codes.to(torch.uint8))
        self.register_buffer("zero", zero)
        self.log_scale = nn.Parameter(log_scale)
        self.bias = nn.Parameter(bias)
        self.input = input
        self.output = output  # the kernel of a convolution gives codes

    def thaw(self) -> None:
        codes = self.weight.float()
        del self.weight
        self.weight = nn.Parameter(codes)

    def settle(self) -> None:
        codes = self.codes().detach().to(torch.uint8)
        del self.weight
        self.register_buffer("weight", codes)

    def codes(self) -> Tensor:
        if not self.weight.is_floating_point():
            return self.weight
        return through(self.weight, self.weight.detach().round().clamp_(0, self.precision.top))

    def scale(self) -> Tensor:
        return stored_scale(self.log_scale, self.precision)

    def whole_steps(self) -> Tensor:
        """The kernel's integers (outputs, groups, group), each worth `scale() / precision.split`."""
        steps = in_groups(self.codes().detach().flatten(1), self.precision.group) - self.zero[..., None]
        return (steps * self.precision.split).to(torch.int32)

    def sum_scale(self) -> Tensor:
        """What 1 is worth in each output's integer sum, where the input has a fixed range."""
        assert self.input
        return self.input.scale() * self.scale()[:, 0] / self.precision.split

    def bias_steps(self) -> Tensor:
        return (self.bias / self.sum_scale()).detach().round().clamp(-BIAS_LIMIT, BIAS_LIMIT)

    def float_weight(self) -> Tensor:
        weight = weight_of(self.codes().flatten(1), self.zero, self.scale(), self.precision.group)
        weight = weight.reshape(self.weight.shape)
        if self.input is None or self.input.spread is None:
            return weight
        return times_inputs(weight, 1 / self.input.spread, self.form.groups)

    def rounded(self, inputs: Tensor) -> Tensor:
        """The inputs as the kernel sees them."""
        if self.input:
            return self.input(inputs)
        bits, group = self.precision.activation_bits, self.precision.group
        return round_groups(inputs, bits, group) if bits and group else inputs

    def forward(self, inputs: Tensor) -> Tensor:
        if self.output is None:
            return self.form(self.rounded(inputs), self.float_weight(), self.bias)
        bias = through(self.bias, self.bias_steps() * self.sum_scale())
        return self.output(self.form(self.rounded(inputs), self.float_weight(), bias))

    def to_float(self) -> Product:
        weight, bias = self.float_weight(), self.bias.detach().clone()
        return Convolution(weight, bias, self.form) if isinstance(self.form, Window) else Linear(weight, bias)


class IntegerSum(Sum):
    def __init__(self, relu: bool, output: Range) -> None:
        super().__init__(relu)
        self.output = output

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return self.output(super().forward(first, second))

    def to_float(self) -> Sum:
        return Sum(self.relu)


class IntegerTable(nn.Module):
    """An embedding table as signed codes (entries, width), a scale for each entry and the mean entry.

    Most entries have codes of `bits` bits. The others, the fine ones, have 8.
    """

    codes: Tensor
    scale: Tensor
    mean: Tensor

    def __init__(self, codes: Tensor, scale: Tensor, mean: Tensor, bits: int) -> None:
        super().__init__()
        self.register_buffer("codes", codes.to(torch.int8))
        self.register_buffer("scale", scale)
        self.register_buffer("mean", mean)
        self.bits = bits

    def forward(self, ids: Tensor) -> Tensor:
        return self.codes[ids] * self.scale[ids] + self.mean

    def fine_entries(self) -> Tensor:
        limit = 2 ** (self.bits - 1)
        return ((self.codes.amin(1).int() < -limit) | (self.codes.amax(1).int() >= limit)).nonzero()[:, 0]

    def to_float(self) -> Table:
        return Table(self.codes * self.scale + self.mean)


class TiedTable(nn.Module):
    """An embedding table whose entries are the rows of a product's weight."""

    product: IntegerProduct

    def __init__(self, product: IntegerProduct) -> None:
        super().__init__()
        self.__dict__["product"] = product  # not a child, so that it is stored once

    def forward(self, ids: Tensor) -> Tensor:
        product = self.product
        scale = stored_scale(product.log_scale[ids], product.precision)
        return weight_of(product.weight[ids], product.zero[ids], scale, product.precision.group)

    def to_float(self) -> Table:
        return Table(self.product.float_weight())


INTEGER_PARTS = (IntegerProduct, IntegerSum, IntegerTable, TiedTable)
