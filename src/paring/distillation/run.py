"""One training run in which a student imitates its teacher while it shrinks."""

import time
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Protocol

import numpy as np

from paring.distillation.budget import Pricing, cost_of
from paring.distillation.cuts import Cutter
from paring.distillation.momentum import momentum_shares
from paring.graph.network import Network
from paring.train.lessons import Lessons
from paring.train.loop import Period, Progress, train

_CUTTING_SHARE = 0.65  # of a stage; the rest only trains, at a falling rate
_LEARNING_RATE = 8e-5
_REGROWN_SHARE = 0.04  # of the budget at the start; it falls to zero
_ROUNDS_IN_A_STAGE = 10
_SAFE_CUT = 0.9  # a deeper one is tried out, and made again more gently if it goes too far
# A run's length is counted in the teacher's batches. A longer one has more stages, and gentler cuts that
# rest on more batches.
_SHORT_AND_LONG = np.log([700, 10_000])
_DEEPEST_CUT = [0.62, 0.8]
_OBSERVED_BATCHES = [8, 20]
_STAGE_ENDS = {2: [0.55, 1.0], 3: [0.32, 0.63, 1.0]}


class Guide(Protocol):
    """Says how far to cut. `height` is 0 in the first stage and 1 in the last."""

    def keep(self, height: float) -> float:
        """The share of its present cost that the student keeps in this round."""

    def can_mend(self, height: float) -> bool:
        """Whether the cut just made may stand."""


def distill(
    student: Network,
    lessons: Lessons,
    *,
    pricing: Pricing,
    guide: Guide,
    period: Period,
    seed: int,
    progress: Progress,
) -> Iterator[None]:
    """Prune and train `student` in place until the period ends, pausing after each stage.

    A stage cuts and then settles, so that the student is fit for use at each pause.
    """
    cutter = Cutter(student, pricing, lessons.teacher.loss, seed)
    full_cost = cost_of(student, pricing)
    batches = period.length / lessons.teacher.seconds_per_batch
    deepest, observed = (
        float(np.interp(np.log(batches), _SHORT_AND_LONG, it)) for it in (_DEEPEST_CUT, _OBSERVED_BATCHES)
    )
    ends = _STAGE_ENDS[2 if batches < 2500 else 3]
    shares: dict[str, float] = {}

    def run(stage: Period, seconds: float) -> dict[str, float]:
        size = cost_of(student, pricing) / full_cost
        # A model that has lost little needs only small steps.
        peak = _LEARNING_RATE * (1 - 0.8 * size)
        momentum = train(
            student,
            lessons,
            lessons.teacher.loss,
            rate=lambda: peak * min(1.0, (1 - stage.done()) / (1 - _CUTTING_SHARE)),
            period=Period.lasting(min(seconds, stage.left())),
            progress=lambda step: progress(f"Distilling at {size:.0%} of the layers' cost: {step}"),
        )
        return momentum_shares(student, momentum)

    for index, bounds in enumerate(pairwise([0.0, *ends])):
        stage = Period(*(period.start + period.length * bound for bound in bounds))
        height, spent = index / (len(ends) - 1), 0.0
        # A cut is begun only if it can be done before the stage has to settle.
        while stage.left() - spent > stage.length * (1 - _CUTTING_SHARE):
            started = time.monotonic()
            if (share := max(deepest, guide.keep(height))) < 1:
                progress("Cutting what is least needed")
                seen = list(islice(lessons, round(observed)))
                cutter.cut(share, seen, _REGROWN_SHARE * (1 - period.done()), shares)
                if share < _SAFE_CUT and not guide.can_mend(height):
                    cutter.undo()
                    deepest = share**0.6
                    continue
            spent = time.monotonic() - started
            # Cuts with room to spare need little mending, and steps are dearest while the student is large.
            seconds = spent / 3 if share == deepest else max(stage.length * _CUTTING_SHARE / _ROUNDS_IN_A_STAGE, spent)
            shares = run(stage, seconds) or shares
        shares = run(stage, stage.left()) or shares
        yield
