"""Changing a student's shape: fewer units or a narrower residual stream, or other units at the same cost."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from paring.ir.network import Network
from paring.ir.stack import Stack
from paring.passes.prices import Pricing, cost_of
from paring.pruning.importance import observe
from paring.pruning.momentum import drop, regrow
from paring.pruning.reserve import Reserve
from paring.pruning.width import prune_width
from paring.train.cache import TeacherBatch
from paring.train.devices import mixed_precision
from paring.train.teacher import Teacher

_WIDTH_MULTIPLE = 32
LEAST_WIDTH = 64
_LEAST_SAVING = 0.002
_FEWEST_SUBLAYERS_TO_PRUNE_WIDTH = 4  # with fewer, the layers into and out of the stream eat the gain
_NEGLIGIBLE_LOSS = 0.03
_FADING = 0.6
_JUDGED_ROWS = 48  # of a batch, or one of very short rows would outvote all the others
_MOST_JUDGED_OUTPUTS = 5_000_000  # of a batch
_REGROWING_BATCHES = 4


@dataclass(frozen=True)
class Exchange:
    """The `fraction` of the budget is dropped too, and regrown by each part's share of the momentum."""

    fraction: float
    shares: dict[str, float]


class Cutter:
    """Makes each cut the way that loses least for the time it saves.

    Trying a way is dear, so it is tried again only when its last loss could win. That memory fades, as one
    unlucky trial must not shut a way out for good.
    """

    def __init__(self, student: Network, pricing: Pricing, teacher: Teacher, seed: int) -> None:
        self._student, self._pricing, self._teacher = student, pricing, teacher
        self._generator = torch.Generator().manual_seed(seed)
        self._reserve = Reserve.of(student)
        self._earlier = self._reserve, student.body
        self._losses = {"units": _NEGLIGIBLE_LOSS, "width": _NEGLIGIBLE_LOSS}

    @property
    def has_reserve(self) -> bool:
        return any(map(self._reserve.room, self._pricing(self._student)))

    def cut(self, share: float, batches: list[TeacherBatch], exchange: Exchange) -> bool:
        """Bring the student to about `share` of its cost, if it can be cut."""
        cost, has_choice = (
            cost_of(self._student, self._pricing),
            any(map(can_lose_width, self._student.find(Stack).values())),
        )
        # The loss is judged on batches that the refits haven't seen.
        judged_count = len(batches) // 4 + 1 if has_choice else 0
        judged, seen = batches[:judged_count], batches[judged_count:]
        before, ways = self._outputs(self._student, judged) if has_choice else None, ["units", "width"]
        trials: dict[str, tuple[Network, Reserve]] = {}
        while ways and (way := min(ways, key=self._losses.__getitem__)) not in trials:
            trial = self._student.copy()
            if way == "units":
                reserve = self._drop_and_regrow(trial, cost * share, seen, exchange)
            else:
                reserve = self._prune_width(trial, share, seen)
            if (saved := math.log(cost / cost_of(trial, self._pricing))) > _LEAST_SAVING:
                lost = 0.0 if before is None else _unexplained(self._outputs(trial, judged), before)
                self._losses[way], trials[way] = lost / saved, (trial, reserve)
            else:
                ways.remove(way)
        self._losses = {way: loss if way in trials else _FADING * loss for way, loss in self._losses.items()}
        if ways:
            self._accept(*trials[way])
        return bool(ways)

    def exchange(self, budget: float, batches: list[TeacherBatch], exchange: Exchange) -> None:
        """Swap weak units for dropped ones, within the `budget`."""
        trial = self._student.copy()
        self._accept(trial, self._drop_and_regrow(trial, budget, batches, exchange))

    def undo(self) -> None:
        """Take the latest change back."""
        self._reserve, self._student.body = self._earlier

    def _accept(self, trial: Network, reserve: Reserve) -> None:
        self._earlier = self._reserve, self._student.body
        self._reserve, self._student.body = reserve, trial.body

    def _prune_width(self, trial: Network, share: float, batches: list[TeacherBatch]) -> Reserve:
        # Much of a layer's time doesn't fall with the width, so the same saving takes a deeper cut.
        target, units = max(share**1.5, min(share, 2 / 3)), dict(self._reserve.units)
        for stack in filter(can_lose_width, trial.find(Stack).values()):
            multiples = min(round(stack.width * target / _WIDTH_MULTIPLE), (stack.width - 1) // _WIDTH_MULTIPLE)
            width, inputs = max(LEAST_WIDTH, multiples * _WIDTH_MULTIPLE), (batch.inputs for batch in batches)
            for name, input_map in prune_width(
                trial, self._teacher.task, stack, width, inputs, self._generator
            ).items():
                weight, bias = input_map.adapt(units[name]["expand"][..., :-1], units[name]["expand"][..., -1])
                units[name] = units[name] | {"expand": torch.cat([weight, bias[..., None]], -1)}
        return replace(self._reserve, units=units)

    def _drop_and_regrow(
        self, trial: Network, budget: float, batches: list[TeacherBatch], exchange: Exchange
    ) -> Reserve:
        statistics = observe(trial, self._teacher.task, (batch.inputs for batch in batches), self._generator)
        fraction = exchange.fraction if exchange.shares else 0.0
        reserve = drop(trial, self._reserve, statistics, self._pricing(trial), budget * (1 - fraction))
        if not fraction:
            return reserve
        batches = batches[:_REGROWING_BATCHES]
        return regrow(trial, reserve, exchange.shares, self._pricing, budget, batches, self._teacher.loss)

    @torch.no_grad()
    def _outputs(self, network: Network, batches: list[TeacherBatch]) -> Tensor:
        judged = []
        for batch in batches:
            with mixed_precision(network.device):
                answers = self._teacher.task.counted(network(**batch.inputs), batch.inputs)
            # Where each token has an answer, there are more of them than rows.
            answers = answers[: _JUDGED_ROWS * len(answers) // len(next(iter(batch.inputs.values())))]
            judged.append(answers[:: 1 + answers.numel() // _MOST_JUDGED_OUTPUTS].to(torch.float32, copy=True))
        if len({answers.shape[1:] for answers in judged}) > 1:  # each is a choice among a row's tokens
            return torch.cat([answers.softmax(1).sqrt().flatten() for answers in judged])
        return torch.cat(judged)


def can_lose_width(stack: Stack) -> bool:
    return stack.width > LEAST_WIDTH and len(stack.layers) >= _FEWEST_SUBLAYERS_TO_PRUNE_WIDTH


def _unexplained(after: Tensor, before: Tensor) -> float:
    """The share of the outputs' variance that a cut has lost. A shift or a shrinkage is soon trained away."""
    after, before = ((outputs - outputs.mean(0)).flatten() for outputs in (after, before))
    return 1 - float(torch.cosine_similarity(after, before, dim=0)) ** 2
