"""The float parts of a network: linear layers, convolutions, sums and tables."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Matrix:
    """The form of a linear layer: channels come last, and the weight is (outputs, inputs)."""

    groups = 1

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.linear(inputs, weight, bias)

    def patches(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """What each output reads: (*positions, *weight.shape[1:])."""
        return inputs


@dataclass(frozen=True)
class Window:
    """The form of a convolution, and of the ReLU after it: the weight is (outputs, inputs of a group, *window)."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    relu: bool

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if inputs.ndim == 4:
            inputs = inputs.contiguous(memory_format=torch.channels_last)  # which every device's kernels prefer
        convolve = getattr(functional, f"conv{len(self.stride)}d")
        outputs = convolve(inputs, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        return outputs.relu_() if self.relu else outputs

    def patches(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """What each output reads, as a view: (rows, *positions, channels of all groups, *window)."""
        view = functional.pad(inputs, [side for padding in reversed(self.padding) for side in (padding, padding)])
        for axis, (size, stride, gap) in enumerate(zip(weight.shape[2:], self.stride, self.dilation, strict=True), 2):
            view = view.unfold(axis, (size - 1) * gap + 1, stride)[..., ::gap]
        return view.movedim(1, inputs.ndim - 1)


class Layer(nn.Module):
    """Inputs times a fixed weight, plus a bias."""

    form: Matrix | Window

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach().contiguous())
        self.bias = nn.Parameter(weight.new_zeros(len(weight)) if bias is None else bias.detach())

    def forward(self, inputs: Tensor) -> Tensor:
        return self.form(inputs, self.weight, self.bias)


class Linear(Layer):
    form = Matrix()


class Convolution(Layer):
    """It holds the batch norm that followed it."""

    form: Window

    def __init__(self, weight: Tensor, bias: Tensor | None, form: Window) -> None:
        super().__init__(weight, bias)
        self.form = form


class Add(nn.Module):
    """Two feature maps added up, and the ReLU after that."""

    def __init__(self, relu: bool) -> None:
        super().__init__()
        self.relu = relu

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return (first + second).relu_() if self.relu else first + second


class RmsNorm(nn.Module):
    """weight x inputs / sqrt(mean(inputs^2) + eps)"""

    bias = None

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.rms_norm(inputs, self.weight.shape, self.weight.to(inputs.dtype), self.eps)


Norm = nn.LayerNorm | RmsNorm


class Readout(nn.Module):
    """Maps a hidden state to where it is compared with the teacher's. It is trained, but never exported."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))
        self.bias = nn.Parameter(bias.detach().clone())

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)


class EmbeddingTable(nn.Module):
    """An embedding table. It isn't trained, so that words the sample lacks keep their meaning."""

    weight: Tensor
    trained: Tensor | None

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight.detach())
        self.register_buffer("trained", None, persistent=False)

    def unfreeze(self, trained: Tensor | None = None) -> None:
        """For a student of the user's own, whose table may be random. `trained` marks the entries that may change."""
        weight, self.trained = self.weight.clone(), trained
        del self.weight
        self.weight = nn.Parameter(weight)

    def forward(self, ids: Tensor) -> Tensor:
        entries = functional.embedding(ids, self.weight)
        return entries if self.trained is None else entries.where(self.trained[ids, None], entries.detach())


def times_inputs(weight: Tensor, factors: Tensor, groups: int) -> Tensor:
    """The weight, with all that reads each input channel multiplied by that channel's factor."""
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return (grouped * factors.reshape(groups, 1, -1, 1)).view(weight.shape)


def by_input(weight: Tensor, groups: int) -> Tensor:
    """(input channels, all the weights that read one)."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flatten(1)


def rows_by_unit(layer: Linear, sizes: tuple[int, ...]) -> Tensor:
    """(units, sum of sizes, inputs + 1), with the bias last. The weight has a section for each of the `sizes`."""
    joined, units = torch.cat([layer.weight, layer.bias[:, None]], 1).detach(), len(layer.weight) // sum(sizes)
    sections = joined.split([units * size for size in sizes])
    return torch.cat([rows.unflatten(0, (units, size)) for rows, size in zip(sections, sizes, strict=True)], 1)


def linear_of_units(units: Tensor, sizes: tuple[int, ...]) -> Linear:
    """The inverse of `rows_by_unit`."""
    joined = torch.cat([section.flatten(0, 1) for section in units.split(sizes, 1)])
    return Linear(joined[:, :-1], joined[:, -1].clone())
