"""Splitting one layer into experts, from a sample of its inputs."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from paring.ir.experts import Experts, Neurons
from paring.ir.layers import Linear
from paring.ir.sublayer import Branch
from paring.moe.grouping import group_neurons
from paring.moe.routers import MOST_COST, Whitening, fill, follow, low_rank, ranks, router_cost
from paring.options import RouterKind
from paring.serve.routing import Routing

SMALLEST_EXPERT = 16
_SHARED_PART = 2 / 3  # of the neurons that are on
_MOST_EXPERTS = 256


@dataclass(frozen=True)
class SplitConfig:
    share: float  # of the neurons, that is on
    router: RouterKind
    size: int  # of an expert, if the layer is wide enough


@dataclass(frozen=True)
class LayerSplit:
    """What a layer's router does on the sample."""

    best: Tensor  # each token's best expert
    skipped: Tensor  # the share of the neurons' effect that is lost with 0, 1, 2, ... experts on


def neurons_of(layer: Branch) -> Neurons:
    assert isinstance(layer.mixer, Neurons)
    return layer.mixer


def plan_routing(layer: Branch, config: SplitConfig, follows: Branch | None) -> Routing:
    (outputs, width), inputs, size = layer.project.weight.shape, layer.expand.weight.shape[1], config.size
    while size > SMALLEST_EXPERT and 3 * size > config.share * width:
        size //= 2
    while width > _MOST_EXPERTS * size:
        size *= 2
    experts = max(2, min(width // size, math.ceil(width * (1 - _SHARED_PART * config.share) / size)))
    groups = 1
    if config.router == "tree":
        experts += experts % 2 * (1 if experts < width // size else -1)
        groups = min(
            (n for n in range(2, experts + 1) if experts % n == 0), key=lambda n: abs(math.log(n * n / experts))
        )
    shared = width - experts * size
    routing = Routing(
        experts=experts,
        size=size,
        shared=shared,
        active=max(1, min(experts, int((config.share * width - shared) / size + 1e-9))),
        router=config.router,
        rank=1,
        groups=groups,
    )
    if config.router == "chain" and follows and follows.experts:
        routing = replace(routing, follows=follows.name, states=follows.experts.routing.experts)
    trials = (replace(routing, rank=rank) for rank in ranks(inputs))
    return next(
        (trial for trial in trials if router_cost(trial, neurons_of(layer), inputs, outputs) <= MOST_COST), routing
    )


@torch.no_grad()
def split_layer(
    layer: Branch, routing: Routing, inputs: Tensor, previous: Tensor | None, generator: torch.Generator
) -> LayerSplit:
    """Reorder its neurons and give it a router, in place. With every expert on, it gives what it gave."""
    neurons, expand, project = neurons_of(layer), layer.expand, layer.project
    activations, gains, whitening = neurons(expand(inputs)), project.weight.norm(dim=0), Whitening.of(inputs)
    effects = (activations * gains).square()
    # A few tokens have huge outputs. They matter, but mustn't be all that does.
    totals = effects.sum(1, keepdim=True)
    weights = (totals + totals.median() + 1e-30) ** -0.75
    effects *= weights
    worth = effects.mean(0).sqrt().repeat_interleave(neurons.reads)
    worth /= worth.max() + 1e-30
    summarise, estimate = low_rank(expand.weight, expand.bias, whitening, worth, routing.rank)
    estimates = (neurons(estimate(summarise(inputs))) * gains).square_().mul_(weights)
    order = group_neurons(effects, estimates, routing, generator)
    rows = (order[:, None] * neurons.reads + torch.arange(neurons.reads, device=order.device)).flatten()
    layer.expand = Linear(expand.weight[rows], expand.bias[rows])
    layer.project = Linear(project.weight[:, order], project.bias.clone())

    routed, rows = order[: routing.routed], rows[: routing.routed * neurons.reads]
    layer.experts = experts = Experts(routing, neurons, inputs.shape[1], len(project.weight)).to(inputs.device)
    fill(experts.router, expand.weight[rows], expand.bias[rows], whitening, worth[rows], gains[routed])
    if previous is not None:
        follow(experts.router, expand.weight[rows], expand.bias[rows], inputs, previous)
    summary, on, best = experts.route(inputs, previous)
    off = (~on).to(inputs.dtype)
    by_expert = activations[:, routed].unflatten(1, (routing.experts, -1))
    means = torch.einsum("te,ten->en", off, by_expert) / off.sum(0).clamp(min=1)[:, None]
    last = project.weight[:, routed].unflatten(1, (routing.experts, -1))
    experts.stand_ins.copy_(torch.einsum("en,oen->eo", means, last))

    ranking = experts.router.fine_sums(summary, previous, routing.experts).argsort(1)
    lost = effects[:, routed].unflatten(1, (routing.experts, -1)).sum(2).gather(1, ranking).sum(0).cumsum(0).flip(0)
    return LayerSplit(best, torch.nn.functional.pad(lost, (0, 1)) / (effects.sum() + 1e-30))
