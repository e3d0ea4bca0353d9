"""The one residual block, of encoders, decoders and mixtures of experts; and its branch by itself."""

import torch
from torch import Tensor, nn

from paring.ir.attention import Attention
from paring.ir.experts import Experts, Neurons
from paring.ir.layers import Linear, Norm, Readout, linear_of_units, rows_by_unit
from paring.ir.packing import Packing

Units = dict[str, Tensor]  # all that makes some heads or neurons but their output weights, along the first axis


class Branch(nn.Module):
    """project(mixer(expand(x))). Its units are heads or neurons."""

    def __init__(self, name: str, expand: Linear, mixer: Attention | Neurons, project: Linear) -> None:
        super().__init__()
        self.name, self.expand, self.mixer, self.project = name, expand, mixer, project
        self.experts: Experts | None = None

    @property
    def attends(self) -> bool:
        return isinstance(self.mixer, Attention)

    @property
    def units(self) -> int:
        return self.project.weight.shape[1] // self.mixer.size

    @property
    def width(self) -> int:
        return self.project.weight.shape[0]

    def feed_forward(self, tokens: Tensor, previous: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The outputs and each token's best expert, given its best in the layer before."""
        if self.experts:
            return self.experts(tokens, self.expand, self.project, previous)
        return self.project(self.mixer(self.expand(tokens))), None


class FeedForward(Branch):
    """One that lies in no residual block. If it `hands_on`, it adds a last channel with each token's best expert."""

    follows: str | None = None
    hands_on = False

    def forward(self, inputs: Tensor, before: Tensor | None = None) -> Tensor:
        """`before` is the output of the layer that it follows."""
        previous = None if before is None else before[..., -1].flatten().long()
        outputs, best = self.feed_forward(inputs.flatten(0, -2), previous)
        if self.hands_on:
            last = torch.zeros_like(outputs[:, :1]) if best is None else best[:, None]
            outputs = torch.cat([outputs.float(), last.float()], 1)
        return outputs.unflatten(0, inputs.shape[:-1])


class Sublayer(Branch):
    """norm_after(x + branch_norm(branch(norm_before(x)))), with any of the three norms.

    With no units left, the branch is only `project`'s bias.
    """

    NORMS = ("norm_before", "branch_norm", "norm_after")

    def __init__(self, name: str, expand: Linear, mixer: Attention | Neurons, project: Linear) -> None:
        super().__init__(name, expand, mixer, project)
        self.norm_before: Norm | None = None
        self.branch_norm: Norm | None = None
        self.norm_after: Norm | None = None
        self.readout: Readout | None = None

    @property
    def kind(self) -> str:
        if isinstance(self.mixer, Neurons):
            return "feed-forward"
        return "cross-attention" if self.mixer.memory else "self-attention"

    def get_units(self) -> Units:
        own = self.mixer.unit_tensors() if isinstance(self.mixer, Attention) else {}
        return {"expand": rows_by_unit(self.expand, self.mixer.input_sizes), **own}

    def set_units(self, units: Units, project: Linear) -> None:
        self.expand, self.project = linear_of_units(units["expand"], self.mixer.input_sizes), project
        if isinstance(self.mixer, Attention):
            self.mixer.set_unit_tensors(units)

    def resize(self, units: int, width: int) -> None:
        """Take this shape, with blank weights."""
        blank = {name: tensor.new_zeros(units, *tensor.shape[1:]) for name, tensor in self.get_units().items()}
        blank["expand"] = self.project.weight.new_zeros(units, sum(self.mixer.input_sizes), width + 1)
        self.set_units(blank, Linear(self.project.weight.new_zeros(width, units * self.mixer.size)))
        self.reset_norms(width)

    def reset_norms(self, width: int) -> None:
        for name in self.NORMS:
            if norm := getattr(self, name):
                setattr(self, name, type(norm)(width, norm.eps).to(self.project.weight.device))

    def forward(self, stream: Tensor, packing: Packing, first_only: bool) -> Tensor:
        """(tokens, width) to the same; or to (rows, width), each row's first token."""
        branch = self._branch(stream, packing, first_only)
        branch = self.branch_norm(branch) if self.branch_norm else branch
        stream = (packing.first(stream) if first_only else stream) + branch.to(stream.dtype)
        return self.norm_after(stream) if self.norm_after else stream

    def _branch(self, stream: Tensor, packing: Packing, first_only: bool) -> Tensor:
        if not self.units:
            if isinstance(self.mixer, Attention):
                self.mixer.skip(packing)
            return self.project.bias
        normed = self.norm_before(stream) if self.norm_before else stream
        if isinstance(self.mixer, Attention):
            return self.project(self.mixer(self.expand(normed), packing, first_only))
        follows = self.experts.routing.follows if self.experts else None
        outputs, packing.best[self.name] = self.feed_forward(normed, packing.best[follows] if follows else None)
        return outputs
