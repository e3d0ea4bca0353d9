"""Training a mixture on the dense model's outputs, and its routers on what their experts really give."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from paring.ir.experts import Experts, block_sums, highest
from paring.ir.network import Network
from paring.train.cache import TeacherBatch
from paring.train.learning_rates import PRETRAINED_RATE, rates_of
from paring.train.loader import TeacherLoader
from paring.train.loop import Progress
from paring.train.retrain import retrain
from paring.train.schedule import Steps

_RATE_SHARE = 0.5  # of a pruned student's: nothing was taken away that has to be learned again
_ROUTER_STEP = 0.01  # of the typical size of a router's weights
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


@contextmanager
def _choices(network: Network) -> Iterator[dict[Experts, Choice]]:
    """While this is open, the dict holds each layer's latest."""
    found: dict[Experts, Choice] = {}

    @torch.no_grad()
    def mark(experts: Experts, arguments: tuple[Tensor, nn.Module, nn.Module, Tensor | None]) -> None:
        inputs, expand, _, previous = arguments
        some, router = slice(None, None, 1 + len(inputs) // _ROUTER_TOKENS), experts.router
        activations = router.neurons(expand(inputs[some]))[:, : experts.routing.routed]
        sums = block_sums(activations, router.gains, experts.routing.experts)
        found[experts] = Choice(inputs[some].detach(), None if previous is None else previous[some], sums)

    with ExitStack() as markers:
        for experts in network.find(Experts).values():
            markers.enter_context(experts.register_forward_pre_hook(mark))
        yield found


def router_loss(experts: Experts, choice: Choice) -> Tensor:
    """The divergence between the true sums and the estimated ones, each as shares of their token's total."""

    def divergence(wanted: Tensor, given: Tensor) -> Tensor:
        wanted, given = ((it + 1e-4 * it.mean(1, keepdim=True) + 1e-20) for it in (wanted, given))
        wanted, given = (it / it.sum(1, keepdim=True) for it in (wanted, given))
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
    rates: dict[Tensor, float] = {it: _RATE_SHARE * usual[name] for name, it in network.named_parameters()}
    for experts in network.find(Experts).values():
        rates |= {it: _ROUTER_STEP * float(it.detach().abs().median()) for it in experts.router.parameters()}

    def loss(batch: TeacherBatch) -> Tensor:
        with _choices(network) as choices:
            imitation = loader.teacher.loss(network, batch)
        return imitation + 0.1 * torch.stack([router_loss(*both) for both in choices.items()]).mean()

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
    picks: dict[Experts, list[tuple[Tensor, Tensor]]] = {it: [] for it in network.find(Experts).values()}
    for batch in batches:
        with _choices(network) as choices:
            network(**batch)
        for experts, it in choices.items():
            picks[experts].append((experts.route(it.inputs, it.previous)[1], highest(it.sums, experts.routing.active)))
    uses = {}
    for experts, pairs in picks.items():
        on, best = map(torch.cat, zip(*pairs, strict=True))
        uses[experts] = Use(on.float().mean(0).tolist(), float((on & best).sum() / best.sum()))
    return uses
