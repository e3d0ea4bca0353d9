"""Choosing between two ways to save time: fewer heads and neurons, or a narrower residual stream."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from paring.distillation.budget import Pricing, cost_of
from paring.distillation.importance import observe
from paring.distillation.momentum import Pruner
from paring.distillation.width import narrow
from paring.graph.network import Network
from paring.graph.stack import Stack
from paring.train.cache import Lesson
from paring.train.devices import mixed_precision

_WIDTH_MULTIPLE = 32
_LEAST_WIDTH = 64
_FEWEST_SUBLAYERS_TO_NARROW = 4  # with fewer, the products into and out of the stream eat the gain
_NEGLIGIBLE_HARM = 0.03
_FADING = 0.6
_JUDGED_ROWS = 48  # of a batch, or one of very short rows would outvote all the others


class Cutter:
    """Makes each cut the way that does the least harm for the time it saves.

    Trying a way is dear, so it is tried again only when its last harm could win. That memory fades, as one
    unlucky trial must not shut a way out for good.
    """

    def __init__(
        self, student: Network, pricing: Pricing, loss: Callable[[Network, Lesson], Tensor], seed: int
    ) -> None:
        self._student = student
        self._pricing = pricing
        self._loss = loss
        self._generator = torch.Generator().manual_seed(seed)
        self._pruner = Pruner(student)
        self._earlier = self._pruner, student.body
        self._harms = {"units": _NEGLIGIBLE_HARM, "width": _NEGLIGIBLE_HARM}

    def cut(self, share: float, lessons: list[Lesson], regrown: float, shares: Mapping[str, float]) -> None:
        """Bring the student to about `share` of its cost. A cut of units regrows `regrown` of the budget."""
        self._earlier = self._pruner, self._student.body
        cost = cost_of(self._student, self._pricing)
        # Harm is judged on lessons that the refits haven't seen.
        judged, seen = lessons[: len(lessons) // 4 + 1], lessons[len(lessons) // 4 + 1 :]
        before = _outputs(self._student, judged)
        ways = {
            "units": partial(self._drop_and_regrow, cost * share, seen, regrown if shares else 0.0, shares),
            "width": partial(self._narrow, share, seen),
        }
        trials: dict[str, Pruner] = {}
        while ways and (way := min(ways, key=self._harms.__getitem__)) not in trials:
            trial = self._pruner.on(self._student.copy())
            ways[way](trial)
            if (saved := math.log(cost / cost_of(trial.network, self._pricing))) > 0.005:
                self._harms[way] = _unexplained(_outputs(trial.network, judged), before) / saved
                trials[way] = trial
            else:
                del ways[way]
        self._harms = {way: harm if way in trials else _FADING * harm for way, harm in self._harms.items()}
        if ways:
            self._student.body = trials[way].network.body
            self._pruner = trials[way].on(self._student)

    def undo(self) -> None:
        """Take the latest cut back."""
        self._pruner, self._student.body = self._earlier

    def _narrow(self, share: float, lessons: list[Lesson], trial: Pruner) -> None:
        # Much of a layer's time doesn't fall with the width, so the same saving takes a deeper cut.
        target = max(share**1.5, min(share, 2 / 3))
        for stack in trial.network.find(Stack).values():
            width = min(round(stack.width * target / _WIDTH_MULTIPLE), (stack.width - 1) // _WIDTH_MULTIPLE)
            width = max(_LEAST_WIDTH, width * _WIDTH_MULTIPLE)
            if width < stack.width and len(stack.layers) >= _FEWEST_SUBLAYERS_TO_NARROW:
                batches = (lesson.inputs for lesson in lessons)
                trial.follow(narrow(trial.network, stack, width, batches, self._generator))

    def _drop_and_regrow(
        self, budget: float, lessons: list[Lesson], regrown: float, shares: Mapping[str, float], trial: Pruner
    ) -> None:
        network = trial.network
        statistics = observe(network, (lesson.inputs for lesson in lessons), self._generator)
        trial.drop(statistics, self._pricing(network), budget * (1 - regrown))
        spare = min(budget * regrown, budget - cost_of(network, self._pricing))
        trial.regrow(shares, self._pricing(network), spare, lessons[:4], self._loss)


@torch.no_grad()
def _outputs(network: Network, lessons: list[Lesson]) -> Tensor:
    with mixed_precision(network.device):
        return torch.cat([network(**lesson.inputs)[:_JUDGED_ROWS].float() for lesson in lessons])


def _unexplained(after: Tensor, before: Tensor) -> float:
    """The share of the outputs' variance that a cut has lost. A shift or a shrinkage is soon trained away."""
    after, before = ((outputs - outputs.mean(0)).flatten() for outputs in (after, before))
    return 1 - float(torch.cosine_similarity(after, before, dim=0)) ** 2
