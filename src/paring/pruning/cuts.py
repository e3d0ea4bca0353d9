"""Choosing between two ways to save time: fewer heads, neurons and channels, or a narrower residual stream."""

import math
from functools import partial

import torch
from torch import Tensor

from paring.ir.network import Network
from paring.ir.stack import Stack
from paring.passes.prices import Pricing, cost_of
from paring.pruning.importance import observe
from paring.pruning.momentum import Momenta, Pruner
from paring.pruning.width import narrow
from paring.train.cache import TeacherBatch
from paring.train.devices import mixed_precision
from paring.train.teacher import Teacher

_WIDTH_MULTIPLE = 32
LEAST_WIDTH = 64
_LEAST_SAVING = 0.002
_FEWEST_SUBLAYERS_TO_PRUNE_WIDTH = 4  # with fewer, the layers into and out of the stream eat the gain
_NEGLIGIBLE_HARM = 0.03
_FADING = 0.6
_JUDGED_ROWS = 48  # of a batch, or one of very short rows would outvote all the others


class Cutter:
    """Makes each cut the way that does the least harm for the time it saves.

    Trying a way is dear, so it is tried again only when its last harm could win. That memory fades, as one
    unlucky trial must not shut a way out for good.
    """

    def __init__(self, student: Network, pricing: Pricing, teacher: Teacher, seed: int) -> None:
        self._student = student
        self._pricing = pricing
        self._teacher = teacher
        self._generator = torch.Generator().manual_seed(seed)
        self._pruner = Pruner(student)
        self._earlier = self._pruner, student.body
        self._saliencies = {"units": _NEGLIGIBLE_HARM, "width": _NEGLIGIBLE_HARM}

    def cut(self, share: float, batches: list[TeacherBatch], regrown: float, momenta: Momenta) -> bool:
        """Bring the student to about `share` of its cost, if it can be cut. Units regrow `regrown` of the budget."""
        self._earlier = self._pruner, self._student.body
        cost = cost_of(self._student, self._pricing)
        # Harm is judged on batches that the refits haven't seen.
        judged, seen = batches[: len(batches) // 4 + 1], batches[len(batches) // 4 + 1 :]
        can_narrow = any(map(can_lose_width, self._student.find(Stack).values()))
        before = self._outputs(self._student, judged) if can_narrow else None
        ways = {
            "units": partial(self._drop_and_regrow, cost * share, seen if can_narrow else batches, regrown, momenta),
            "width": partial(self._narrow, share, seen),
        }
        trials: dict[str, Pruner] = {}
        while ways and (way := min(ways, key=self._saliencies.__getitem__)) not in trials:
            trial = self._pruner.on(self._student.copy())
            ways[way](trial)
            if (saved := math.log(cost / cost_of(trial.network, self._pricing))) > _LEAST_SAVING:
                saliency = 0.0 if before is None else _unexplained(self._outputs(trial.network, judged), before)
                self._saliencies[way] = saliency / saved
                trials[way] = trial
            else:
                del ways[way]
        self._saliencies = {
            way: saliency if way in trials else _FADING * saliency for way, saliency in self._saliencies.items()
        }
        if ways:
            self._student.body = trials[way].network.body
            self._pruner = trials[way].on(self._student)
        return bool(ways)

    def undo(self) -> None:
        """Take the latest cut back."""
        self._pruner, self._student.body = self._earlier

    def _narrow(self, share: float, batches: list[TeacherBatch], trial: Pruner) -> None:
        # Much of a layer's time doesn't fall with the width, so the same saving takes a deeper cut.
        target = max(share**1.5, min(share, 2 / 3))
        for stack in trial.network.find(Stack).values():
            width = min(round(stack.width * target / _WIDTH_MULTIPLE), (stack.width - 1) // _WIDTH_MULTIPLE)
            width = max(LEAST_WIDTH, width * _WIDTH_MULTIPLE)
            if can_lose_width(stack):
                inputs = (batch.inputs for batch in batches)
                trial.follow(narrow(trial.network, stack, width, inputs, self._generator))

    def _drop_and_regrow(
        self, budget: float, batches: list[TeacherBatch], regrown: float, momenta: Momenta, trial: Pruner
    ) -> None:
        network = trial.network
        regrown *= bool(momenta.shares or momenta.readers)
        moments = observe(network, (batch.inputs for batch in batches), self._generator)
        trial.drop(moments, self._pricing(network), budget * (1 - regrown), regrown, momenta.readers)
        spare = min(budget * regrown, budget - cost_of(network, self._pricing))
        trial.regrow(momenta.shares, self._pricing(network), spare, batches[:4], self._teacher.loss)

    @torch.no_grad()
    def _outputs(self, network: Network, batches: list[TeacherBatch]) -> Tensor:
        with mixed_precision(network.device):
            answers = [self._teacher.counted(network(**it.inputs), it.inputs).float() for it in batches]
        if len({it.shape[1:] for it in answers}) > 1:  # each is a choice among a row's tokens
            return torch.cat([it.softmax(1).sqrt().flatten() for it in answers])
        # Where each token has an answer, there are more of them than rows.
        rows = (len(next(iter(batch.inputs.values()))) for batch in batches)
        return torch.cat([it[: _JUDGED_ROWS * len(it) // count] for it, count in zip(answers, rows, strict=True)])


def can_lose_width(stack: Stack) -> bool:
    return stack.width > LEAST_WIDTH and len(stack.layers) >= _FEWEST_SUBLAYERS_TO_PRUNE_WIDTH


def _unexplained(after: Tensor, before: Tensor) -> float:
    """The share of the outputs' variance that a cut has lost. A shift or a shrinkage is soon trained away."""
    after, before = ((outputs - outputs.mean(0)).flatten() for outputs in (after, before))
    return 1 - float(torch.cosine_similarity(after, before, dim=0)) ** 2
