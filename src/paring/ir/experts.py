"""A feed-forward layer's neurons as experts, and the router that picks some for each token."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from paring.ir.layers import Linear
from paring.serve.routing import Routing

QUICK_GELU_SLOPE = 1.702
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "quick_gelu": lambda values: functional.silu(QUICK_GELU_SLOPE * values) / QUICK_GELU_SLOPE,
}
CLOSED = -1.0  # the score of an expert that a tree doesn't look at


@dataclass(frozen=True)
class Neurons:
    """The activation between the two matrices of a feed-forward layer. A gated neuron reads a gate, then a value."""

    activation: str
    gated: bool = False
    size = 1

    @property
    def reads(self) -> int:
        return 1 + self.gated

    @property
    def input_sizes(self) -> tuple[int, ...]:
        return (self.reads,)

    def __call__(self, projected: Tensor) -> Tensor:
        function = ACTIVATIONS[self.activation]
        return function(projected[..., ::2]) * projected[..., 1::2] if self.gated else function(projected)


def block_sums(activations: Tensor, gains: Tensor, blocks: int) -> Tensor:
    """s[k], (tokens, blocks): the sum over block k's neurons of their squared effects on the output."""
    return (activations.float() * gains).square().unflatten(1, (blocks, -1)).sum(2)


def tie_breaks(count: int) -> Tensor:
    """Blocks that all seem silent must be ranked alike in every runtime."""
    return torch.arange(count, 0, -1) * 1e-20


def highest(scores: Tensor, count: int) -> Tensor:
    """(tokens, blocks): true for the `count` highest of each token."""
    chosen = (scores + tie_breaks(scores.shape[1]).to(scores)).topk(count).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, chosen, True)


class Router(nn.Module):
    """Runs the routed neurons on a short summary of the input, and adds up what they give."""

    gains: Tensor  # the length of each neuron's output weights
    offsets: Tensor | None  # in a chain, a row for each expert of the layer before

    def __init__(self, routing: Routing, neurons: Neurons, inputs: int) -> None:
        super().__init__()
        self.neurons, estimates = neurons, routing.routed * neurons.reads
        self.summarise = Linear(torch.zeros(routing.rank, inputs))
        self.estimate = Linear(torch.zeros(estimates, routing.rank))
        self.coarse = Linear(torch.zeros(estimates, routing.coarse_rank)) if routing.groups > 1 else None
        self.register_buffer("gains", torch.zeros(routing.routed))
        self.register_buffer("offsets", torch.zeros(routing.states, estimates) if routing.follows else None)

    def fine_sums(self, summary: Tensor, previous: Tensor | None, blocks: int) -> Tensor:
        estimates = self.estimate(summary)
        if self.offsets is not None:
            estimates = estimates + self.offsets[previous]
        return block_sums(self.neurons(estimates), self.gains, blocks)

    def coarse_sums(self, summary: Tensor, blocks: int) -> Tensor:
        assert self.coarse
        return block_sums(self.neurons(self.coarse(summary[:, : self.coarse.weight.shape[1]])), self.gains, blocks)

    def forward(self, summary: Tensor, previous: Tensor | None, routing: Routing) -> Tensor:
        """(tokens, experts)"""
        scores = self.fine_sums(summary, previous, routing.experts)
        if self.coarse is None:
            return scores
        opened = highest(self.coarse_sums(summary, routing.groups), routing.open_groups)
        return scores.where(opened.repeat_interleave(routing.experts // routing.groups, 1), CLOSED)


class Experts(nn.Module):
    """What turns a layer's two layers into a mixture. They stay whole, so they are quantized as any others are.

    A skipped expert is replaced by its stand-in, a constant, and all of them together by `rest` of the summary.
    """

    def __init__(self, routing: Routing, neurons: Neurons, inputs: int, outputs: int) -> None:
        super().__init__()
        self.routing = routing
        self.router = Router(routing, neurons, inputs)
        self.stand_ins = nn.Parameter(torch.zeros(routing.experts, outputs))
        self.rest = Linear(torch.zeros(outputs, routing.rank))

    def layers(self) -> dict[str, str]:
        """By their paths from here, what they are for, in the order in which they run."""
        names = {"router.summarise": "summary", "router.estimate": "router", "router.coarse": "coarse router"}
        return {path: name for path, name in names.items() if self.router.coarse or "coarse" not in path} | {
            "rest": "skipped experts"
        }

    def route(self, inputs: Tensor, previous: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The summary; which experts are on, (tokens, experts); and each token's best."""
        summary = self.router.summarise(inputs)
        with torch.no_grad():
            scores = self.router(summary, previous, self.routing)
        return summary, highest(scores, self.routing.active), scores.argmax(1)

    def masked(self, activations: Tensor, on: Tensor) -> Tensor:
        return activations * functional.pad(
            on.repeat_interleave(self.routing.size, 1), (0, self.routing.shared), value=1
        )

    def forward(
        self, inputs: Tensor, expand: Linear, project: Linear, previous: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """(tokens, inputs) to (tokens, outputs), and each token's best expert.

        In eval mode, float experts that are off are skipped. Otherwise they are computed and masked.
        """
        summary, on, best = self.route(inputs, previous)
        outputs = self.rest(summary) + (~on).to(self.stand_ins.dtype) @ self.stand_ins
        if self.training or not isinstance(expand, Linear) or not isinstance(project, Linear):
            return outputs + project(self.masked(self.router.neurons(expand(inputs)), on)), best
        return self._add_grouped(outputs + project.bias, inputs, on, expand, project), best

    def _add_grouped(self, outputs: Tensor, inputs: Tensor, on: Tensor, expand: Linear, project: Linear) -> Tensor:
        """Each expert runs once, on all of its tokens."""
        neurons, size = self.router.neurons, self.routing.size

        def run(some: Tensor, start: int, stop: int) -> Tensor:
            rows = slice(start * neurons.reads, stop * neurons.reads)
            values = neurons(functional.linear(some, expand.weight[rows], expand.bias[rows]))
            return functional.linear(values, project.weight[:, start:stop]).to(outputs.dtype)

        outputs = outputs + run(inputs, self.routing.routed, project.weight.shape[1])
        for expert, tokens in enumerate(on.T.nonzero()[:, 1].split(on.sum(0).tolist())):
            if len(tokens):
                outputs.index_add_(0, tokens, run(inputs.index_select(0, tokens), expert * size, (expert + 1) * size))
        return outputs
