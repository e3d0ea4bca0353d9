"""Putting neurons that fire together into one expert, and those that are always on into the shared one."""

import torch
from torch import Tensor
from torch.nn import functional

from paring.ir.experts import highest
from paring.serve.routing import Routing

_ROUNDS = 12


def group_neurons(effects: Tensor, estimates: Tensor, routing: Routing, generator: torch.Generator) -> Tensor:
    """The neurons in their new order. `effects` (tokens, neurons) are squared, and a router has only `estimates`.

    Two steps take turns: each token picks experts as the router would, and each neuron joins the expert that
    is on for most of its effect. The shared expert is on for all of it, so it gets those that fit nowhere.
    """
    room = torch.tensor([routing.size] * routing.experts + [routing.shared], device=effects.device)
    homes = _by_similarity(estimates, effects.sum(0), room, generator)
    for _ in range(_ROUNDS):
        on = _picks(estimates, homes, routing).to(effects.dtype)
        homes = balanced(effects.T @ functional.pad(on, (0, 1), value=1), room)
    if routing.groups > 1:
        positions = _neighbours(_picks(estimates, homes, routing).float(), routing.groups).argsort()
        homes = functional.pad(positions, (0, 1), value=routing.experts)[homes]
    return homes.argsort(stable=True)


def balanced(gains: Tensor, room: Tensor) -> Tensor:
    """A column for each row, and `room` rows in each column. Where too many want one, those who gain most get it."""
    homes, room = torch.full_like(gains[:, 0], -1, dtype=torch.long), room.clone()
    while len(waiting := (homes < 0).nonzero()[:, 0]):
        best = gains[waiting].masked_fill(room == 0, -torch.inf).topk(min(2, int((room > 0).sum())))
        order = (best.values[:, 0] - best.values[:, -1]).argsort(descending=True)
        wanted = best.indices[order, 0]
        queue = functional.one_hot(wanted, len(room)).cumsum(0).gather(1, wanted[:, None])[:, 0]
        taken = queue <= room[wanted]
        homes[waiting[order[taken]]] = wanted[taken]
        room -= wanted[taken].bincount(minlength=len(room))
    return homes


def _picks(estimates: Tensor, homes: Tensor, routing: Routing) -> Tensor:
    members = functional.one_hot(homes, routing.experts + 1)[:, :-1].to(estimates.dtype)
    return highest(estimates @ members, routing.active)


def _by_similarity(estimates: Tensor, totals: Tensor, room: Tensor, generator: torch.Generator) -> Tensor:
    """A start: balanced k-means on when the neurons fire, with the strongest of them shared."""
    routed = totals.argsort()[: len(totals) - int(room[-1])]
    patterns = estimates[:, routed].sqrt().T
    patterns = functional.normalize(patterns - patterns.mean(1, keepdim=True))
    own = torch.randperm(len(routed), generator=generator).to(room.device) % (len(room) - 1)
    for _ in range(_ROUNDS // 2):
        centres = functional.normalize(functional.one_hot(own, len(room) - 1).T.to(patterns.dtype) @ patterns)
        own = balanced(patterns @ centres.T, room[:-1])
    return torch.full_like(totals, len(room) - 1, dtype=torch.long).index_copy_(0, routed, own)


def _neighbours(on: Tensor, groups: int) -> Tensor:
    """The experts in an order in which each run of a group's length is often on together."""
    together, left, order = on.T @ on, torch.ones_like(on[0], dtype=torch.bool), list[int]()
    for position in range(len(left)):
        members = order[position - position % (len(left) // groups) :]
        pulls = together[members].sum(0) if members else together.diagonal()
        order.append(int(pulls.masked_fill(~left, -1).argmax()))
        left[order[-1]] = False
    return torch.tensor(order, device=on.device)
