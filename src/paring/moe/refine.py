"""Training a mixture on the dense model's outputs, and its routers on what their experts really give."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from paring.ir.experts import Experts, block_sums, highest
from paring.ir.network import Network
from paring.ir.recording import Call, recording
from paring.train.cache import TeacherBatch
from paring.train.learning_rates import PRETRAINED_RATE, rates_of
from paring.train.loader import TeacherLoader
from paring.train.loop import Progress
from paring.train.retrain import retrain
from paring.train.schedule import Steps

_RATE_SHARE = 0.5  # of a pruned student's: nothing was taken away that has to be learned again
_ROUTER_STEP = 0.01  # of the typical size of a router's weights
_ROUTER_WEIGHT = 0.1  # of their loss, beside the model's
_ROUTER_TOKENS = 256  # of a batch


@dataclass(frozen=True)
class Choice:
    """What one layer's router had to go on, for a batch, and the sums that it tries to estimate."""

    inputs: Tensor
    previous: Tensor | None
    sums: Tensor  # (tokens, experts)


@dataclass(frozen=True)
class Use:
    shares: list[float]  # of the tokens, for which each expert is on
    recall: float  # the share of the experts with the highest true sums that are on


@torch.no_grad()
def _choice(experts: Experts, call: Call) -> Choice:
    inputs, expand, _, previous = call.arguments
    some, router = slice(None, None, 1 + len(inputs) // _ROUTER_TOKENS), experts.router
    activations = router.neurons(expand(inputs[some]))[:, : experts.routing.routed]
    sums = block_sums(activations, router.gains, experts.routing.experts)
    return Choice(inputs[some].detach(), None if previous is None else previous[some], sums)


def _recording_experts(network: Network) -> AbstractContextManager[dict[Experts, Call]]:
    return recording({experts: experts for experts in network.find(Experts).values()})


def router_loss(experts: Experts, choice: Choice) -> Tensor:
    """The divergence between the true sums and the estimated ones, each as shares of their token's total."""

    def divergence(wanted: Tensor, given: Tensor) -> Tensor:
        wanted, given = ((sums + 1e-4 * sums.mean(1, keepdim=True) + 1e-20) for sums in (wanted, given))
        wanted, given = (sums / sums.sum(1, keepdim=True) for sums in (wanted, given))
        return (wanted * (wanted / given).log()).sum(1).mean()

    router, routing = experts.router, experts.routing
    summary = router.summarise(choice.inputs)
    loss = divergence(choice.sums, router.fine_sums(summary, choice.previous, routing.experts))
    if router.coarse:
        by_group = choice.sums.unflatten(1, (routing.groups, -1)).sum(2)
        loss = loss + divergence(by_group, router.coarse_sums(summary, routing.groups))
    return loss


def refine(
    network: Network, loader: TeacherLoader, *, error: Callable[[Network], float], steps: Steps, progress: Progress
) -> bool:
    """Train in place, and keep the state with the lowest `error`. False if that is the first."""
    usual = rates_of(network, PRETRAINED_RATE)
    rates: dict[Tensor, float] = {
        parameter: _RATE_SHARE * usual[name] for name, parameter in network.named_parameters()
    }
    for experts in network.find(Experts).values():
        rates |= {
            parameter: _ROUTER_STEP * float(parameter.detach().abs().median())
            for parameter in experts.router.parameters()
        }

    def loss(batch: TeacherBatch) -> Tensor:
        with _recording_experts(network) as calls:
            imitation = loader.teacher.loss(network, batch)
        routing = [router_loss(experts, _choice(experts, call)) for experts, call in calls.items()]
        return imitation + _ROUTER_WEIGHT * torch.stack(routing).mean()

    return retrain(
        network,
        loader,
        loss,
        error=partial(error, network),
        rates=rates,
        steps=steps,
        progress=lambda step: progress(f"Refining: {step}"),
    )


@torch.no_grad()
def measure_use(network: Network, batches: list[dict[str, Tensor]]) -> dict[Experts, Use]:
    picks: dict[Experts, list[tuple[Tensor, Tensor]]] = {experts: [] for experts in network.find(Experts).values()}
    for batch in batches:
        with _recording_experts(network) as calls:
            network(**batch)
        for experts, call in calls.items():
            choice = _choice(experts, call)
            picks[experts].append(
                (experts.route(choice.inputs, choice.previous)[1], highest(choice.sums, experts.routing.active))
            )
    uses = {}
    for experts, pairs in picks.items():
        on, best = map(torch.cat, zip(*pairs, strict=True))
        uses[experts] = Use(on.float().mean(0).tolist(), float((on & best).sum() / best.sum()))
    return uses
