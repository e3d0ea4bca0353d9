"""One training run in which a student imitates its teacher while it shrinks."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice, pairwise
from typing import Protocol

import numpy as np
from torch import Tensor

from paring.distillation.budget import Pricing, cost_of
from paring.distillation.cuts import Cutter
from paring.distillation.momentum import Momenta
from paring.distillation.sparse import SparseMomentum
from paring.graph.network import Network
from paring.options import Sparsity
from paring.train.lessons import Lessons
from paring.train.loop import AfterStep, Period, Progress, train
from paring.train.rates import PRETRAINED_RATE, trained_together
from paring.train.team import Team

_CUTTING_SHARE = 0.65  # of a stage; the rest only trains, at a falling rate
_REGROWN_SHARE = 0.04  # of the budget at the start; it falls to zero
_ROUNDS_IN_A_STAGE = 10
_SAFE_CUT = 0.9  # a deeper one is tried out, and made again more gently if it goes too far
# A run's length is counted in the teacher's batches. A longer one has more stages, and gentler cuts that
# rest on more batches.
_SHORT_AND_LONG = np.log([700, 10_000])
_DEEPEST_CUT = [0.62, 0.8]
_OBSERVED_BATCHES = [8, 20]
_STAGE_ENDS = {1: [1.0], 2: [0.55, 1.0], 3: [0.32, 0.63, 1.0]}


class Guide(Protocol):
    """Says how far to cut. `height` is 0 in the first stage and 1 in the last."""

    def keep(self, height: float, way: float) -> float:
        """The share of its present cost that the student keeps, this part of the way through a stage's cutting."""

    def can_mend(self, height: float) -> bool:
        """Whether the cut just made may stand."""

    def owes(self) -> bool:
        """Whether cutting must go on, however late it is."""


def stages_for(batches: float) -> int:
    return 2 if batches < 2500 else 3


def distill(
    student: Network,
    lessons: Lessons,
    *,
    pricing: Pricing,
    guide: Guide,
    period: Period,
    batches: float,
    stages: int,
    seed: int,
    progress: Progress,
    rate: float = PRETRAINED_RATE,
    size: Callable[[], float] | None = None,
) -> Iterator[None]:
    """Prune and train `student` in place until the period ends, pausing after each stage.

    The period is as long as the teacher takes for so many `batches`. A stage cuts and then settles, so that the
    student is fit for use at each pause. `size` gives its share of the original's cost, if it has been cut before.
    """
    cutter = Cutter(student, pricing, lessons.teacher, seed)
    full_cost = cost_of(student, pricing)
    length = np.log(max(batches, 1))
    usual, observed = (float(np.interp(length, _SHORT_AND_LONG, it)) for it in (_DEEPEST_CUT, _OBSERVED_BATCHES))
    momenta = Momenta()

    def run(stage: Period, length: float) -> Momenta:
        left = size() if size else cost_of(student, pricing) / full_cost
        # A model that has lost little needs only small steps.
        peak = 1 - 0.8 * left if rate == PRETRAINED_RATE else 1.0
        say = f"Distilling at {left:.0%} of the layers' cost"
        momentum = _train(student, lessons, stage, stage.next(length), rate, peak, lambda it: progress(f"{say}: {it}"))
        return Momenta.of(student, momentum) if momentum else momenta

    for index, bounds in enumerate(pairwise([0.0, *_STAGE_ENDS[stages]])):
        stage = period.between(*bounds)
        height, spent, is_last = index / max(1, stages - 1), 0.0, index == stages - 1
        deepest = usual  # a cut that overshot under the last stage's allowance may stand under this one's
        if stage.left() <= 0 and not is_last:  # a resumed run is past it
            continue
        # A cut is begun only if it can be done before the stage has to settle.
        while (in_time := stage.left() - spent > stage.length * (1 - _CUTTING_SHARE)) or (is_last and guide.owes()):
            started = stage.clock()
            if (share := max(deepest, guide.keep(height, stage.done() / _CUTTING_SHARE if in_time else 1.0))) < 1:
                progress("Cutting what is least needed")
                seen = list(islice(lessons, round(observed)))
                if not cutter.cut(share, seen, _REGROWN_SHARE * (1 - period.done()) * in_time, momenta) and not in_time:
                    break
                if share < _SAFE_CUT and not guide.can_mend(height):
                    cutter.undo()
                    deepest = share**0.6
                    continue
                momenta = Momenta()
            spent = stage.clock() - started
            # Cuts with room to spare need little mending, and steps are dearest while the student is large.
            length = spent / 3 if share == deepest else max(stage.length * _CUTTING_SHARE / _ROUNDS_IN_A_STAGE, spent)
            momenta = run(stage, length * in_time)
        momenta = run(stage, stage.left())
        yield


def distill_whole(
    student: Network, lessons: Lessons, *, sparsity: Sparsity | None, period: Period, progress: Progress, rate: float
) -> None:
    """Train `student` in place without changing its shape. With a `sparsity`, single weights go as it learns."""
    sparse = SparseMomentum(student, sparsity) if sparsity else None
    after_step = (lambda adam: sparse(period.done(), adam)) if sparse else None
    _train(student, lessons, period, period, rate, 1.0, lambda step: progress(f"Distilling: {step}"), after_step)
    if sparse:
        sparse.finish()


def _train(
    student: Network,
    lessons: Lessons,
    stage: Period,
    period: Period,
    rate: float,
    peak: float,
    progress: Progress,
    after_step: AfterStep | None = None,
) -> Mapping[Tensor, Tensor]:
    networks, factors = trained_together(student, lessons.teacher, rate)
    return train(
        networks,
        lessons,
        lambda _, lesson: lessons.teacher.loss(student, lesson),
        rate=lambda: rate * peak * min(1.0, (1 - stage.done()) / (1 - _CUTTING_SHARE)),
        period=period,
        progress=progress,
        faster=factors,
        after_step=after_step,
        team=Team.of(student, lessons) if period.left() > 0 else None,
    )
