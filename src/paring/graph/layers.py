"""Matrix products and embedding tables, in float and in integers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# x86 without VNNI adds two uint8 x int8 products in 16 bits. 2 x 255 x 63 fits; 2 x 255 x 127 saturates.
WEIGHT_LIMIT = 63
ACTIVATION_LIMIT = 255


def round_through(values: Tensor) -> Tensor:
    """Rounded values, with the gradient of the identity."""
    return values + (values.round() - values).detach()


class Linear(nn.Module):
    """A float product with weight (outputs, inputs) and a bias."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach().contiguous())
        self.bias = nn.Parameter(weight.new_zeros(len(weight)) if bias is None else bias.detach())

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)


class IntegerLinear(Linear):
    """uint8 activations times 7-bit weights, then one rescale.

    The activation range is fixed, so a row's answer can't depend on its batch. `smoothing` multiplies
    each input channel first, and `weight` is already divided by it. Scales are trained as logarithms.
    """

    smoothing: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor, smoothing: Tensor | None) -> None:
        super().__init__(weight, bias)
        self.register_buffer("smoothing", smoothing)
        self.log_weight_scale = nn.Parameter(weight.new_zeros(len(weight)))
        self.log_input_scale = nn.Parameter(weight.new_zeros(()))
        self.input_offset = nn.Parameter(weight.new_zeros(()))

    def weight_scale(self) -> Tensor:
        return self.log_weight_scale.exp()

    def input_scale(self) -> Tensor:
        return self.log_input_scale.exp()

    def zero_point(self) -> Tensor:
        return round_through(self.input_offset).clamp(0, ACTIVATION_LIMIT)

    def weight_codes(self) -> Tensor:
        return round_through(self.weight / self.weight_scale()[:, None]).clamp(-WEIGHT_LIMIT, WEIGHT_LIMIT)

    def input_codes(self, inputs: Tensor) -> Tensor:
        smoothed = inputs.float() if self.smoothing is None else inputs * self.smoothing
        return (round_through(smoothed / self.input_scale()) + self.zero_point()).clamp(0, ACTIVATION_LIMIT)

    def forward(self, inputs: Tensor) -> Tensor:
        sums = functional.linear(self.input_codes(inputs) - self.zero_point(), self.weight_codes())
        return sums * (self.input_scale() * self.weight_scale()) + self.bias

    def to_float(self) -> Linear:
        weight = self.weight_codes() * self.weight_scale()[:, None]
        return Linear(weight if self.smoothing is None else weight * self.smoothing, self.bias)


class Readout(nn.Module):
    """Maps a hidden state to where it is compared with the teacher's. It is trained, but never exported."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))
        self.bias = nn.Parameter(bias.detach().clone())

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)


class Table(nn.Module):
    """An embedding table. It is never trained, so that words the sample lacks keep their meaning."""

    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight.detach())

    def forward(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self.weight)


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
