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
from paring.train.cache import Lesson
from paring.train.devices import mixed_precision
from paring.train.teacher import Teacher

_WIDTH_MULTIPLE = 32
LEAST_WIDTH = 64
_LEAST_SAVING = 0.002
_FEWEST_SUBLAYERS_TO_NARROW = 4  # with fewer, the products into and out of the stream eat the gain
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
        self._harms = {"units": _NEGLIGIBLE_HARM, "width": _NEGLIGIBLE_HARM}

    def cut(self, share: float, lessons: list[Lesson], regrown: float, momenta: Momenta) -> bool:
        """Bring the student to about `share` of its cost, if it can be cut. Units regrow `regrown` of the budget."""
        self._earlier = self._pruner, self._student.body
        cost = cost_of(self._student, self._pricing)
        # Harm is judged on lessons that the refits haven't seen.
        judged, seen = lessons[: len(lessons) // 4 + 1], lessons[len(lessons) // 4 + 1 :]
        can_narrow = any(map(can_be_narrowed, self._student.find(Stack).values()))
        before = self._outputs(self._student, judged) if can_narrow else None
        ways = {
            "units": partial(self._drop_and_regrow, cost * share, seen if can_narrow else lessons, regrown, momenta),
            "width": partial(self._narrow, share, seen),
        }
        trials: dict[str, Pruner] = {}
        while ways and (way := min(ways, key=self._harms.__getitem__)) not in trials:
            trial = self._pruner.on(self._student.copy())
            ways[way](trial)
            if (saved := math.log(cost / cost_of(trial.network, self._pricing))) > _LEAST_SAVING:
                harm = 0.0 if before is None else _unexplained(self._outputs(trial.network, judged), before)
                self._harms[way] = harm / saved
                trials[way] = trial
            else:
                del ways[way]
        self._harms = {way: harm if way in trials else _FADING * harm for way, harm in self._harms.items()}
        if ways:
            self._student.body = trials[way].network.body
            self._pruner = trials[way].on(self._student)
        return bool(ways)

    def undo(self) -> None:
        """Take the latest cut back."""
        self._pruner, self._student.body = self._earlier

    def _narrow(self, share: float, lessons: list[Lesson], trial: Pruner) -> None:
        # Much of a layer's time doesn't fall with the width, so the same saving takes a deeper cut.
        target = max(share**1.5, min(share, 2 / 3))
        for stack in trial.network.find(Stack).values():
            width = min(round(stack.width * target / _WIDTH_MULTIPLE), (stack.width - 1) // _WIDTH_MULTIPLE)
            width = max(LEAST_WIDTH, width * _WIDTH_MULTIPLE)
            if can_be_narrowed(stack):
                batches = (lesson.inputs for lesson in lessons)
                trial.follow(narrow(trial.network, stack, width, batches, self._generator))

    def _drop_and_regrow(
        self, budget: float, lessons: list[Lesson], regrown: float, momenta: Momenta, trial: Pruner
    ) -> None:
        network = trial.network
        regrown *= bool(momenta.shares or momenta.readers)
        moments = observe(network, (lesson.inputs for lesson in lessons), self._generator)
        trial.drop(moments, self._pricing(network), budget * (1 - regrown), regrown, momenta.readers)
        spare = min(budget * regrown, budget - cost_of(network, self._pricing))
        trial.regrow(momenta.shares, self._pricing(network), spare, lessons[:4], self._teacher.loss)

    @torch.no_grad()
    def _outputs(self, network: Network, lessons: list[Lesson]) -> Tensor:
        with mixed_precision(network.device):
            answers = [self._teacher.counted(network(**it.inputs), it.inputs).float() for it in lessons]
        if len({it.shape[1:] for it in answers}) > 1:  # each is a choice among a row's tokens
            return torch.cat([it.softmax(1).sqrt().flatten() for it in answers])
        # Where each token has an answer, there are more of them than rows.
        rows = (len(next(iter(lesson.inputs.values()))) for lesson in lessons)
        return torch.cat([it[: _JUDGED_ROWS * len(it) // count] for it, count in zip(answers, rows, strict=True)])


def can_be_narrowed(stack: Stack) -> bool:
    return stack.width > LEAST_WIDTH and len(stack.layers) >= _FEWEST_SUBLAYERS_TO_NARROW


def _unexplained(after: Tensor, before: Tensor) -> float:
    """The share of the outputs' variance that a cut has lost. A shift or a shrinkage is soon trained away."""
    after, before = ((outputs - outputs.mean(0)).flatten() for outputs in (after, before))
    return 1 - float(torch.cosine_similarity(after, before, dim=0)) ** 2
