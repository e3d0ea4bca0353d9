"""One training run in which a student imitates its teacher while it shrinks."""

import os
import time
from collections.abc import Callable
from itertools import islice

import numpy as np
import torch

from paring.distill.budget import Price
from paring.distill.importance import observe
from paring.distill.momentum import Pruner, momentum_shares
from paring.graph.network import Network
from paring.graph.stack import Sublayer
from paring.train.lessons import Lessons
from paring.train.loop import Period, Progress, train

Pricing = Callable[[Network], dict[Sublayer, Price]]

CUTTING_SHARE = float(os.environ.get("X_CUT", 0.75))  # the rest of the run only trains, at a falling rate
_LEARNING_RATE = float(os.environ.get("X_LR", 1.5e-4))
_REGROWN_SHARE = float(os.environ.get("X_GROW", 0.05))  # of the budget at the start; it falls to zero
_MOST_ROUNDS = 40


def cost_of(network: Network, pricing: Pricing) -> float:
    return sum(price.of(layer.units) for layer, price in pricing(network).items())


def distill(
    student: Network,
    lessons: Lessons,
    *,
    pricing: Pricing,
    keep: Callable[[float], float],
    period: Period,
    seed: int,
    progress: Progress,
) -> None:
    """Prune and train `student` in place until the period ends.

    Before each round, `keep` is given the share of the cutting phase that has passed, and returns the
    share of the student's present cost that it may keep.
    """
    pruner = Pruner(student)
    generator = torch.Generator().manual_seed(seed)
    length = period.end - period.start
    full_cost = cost_of(student, pricing)
    shares: dict[Sublayer, float] = {}
    # With more time, measured in the teacher's batches, cuts are gentler and rest on more data.
    effort = np.log(length / lessons.teacher.seconds_per_batch)
    deepest = float(np.interp(effort, np.log([700, 10_000]), [0.6, 0.82]))
    observed = round(float(np.interp(effort, np.log([700, 10_000]), [6, 24])))

    def run(seconds: float) -> None:
        nonlocal shares
        size = cost_of(student, pricing) / full_cost
        momentum = train(
            student,
            lessons,
            lessons.teacher.loss,
            # A model that has lost little needs only small steps.
            rate=lambda: (
                _LEARNING_RATE * (1 - 0.9 * size) * min(1.0, (1 - period.done()) / (1 - CUTTING_SHARE))
            ),
            period=Period.lasting(min(seconds, period.left())),
            progress=lambda step: progress(f"Distilling at {size:.0%} of the layers' cost: {step}"),
        )
        shares = momentum_shares(student, momentum) or shares

    def cut(share: float, regrown: float) -> None:
        budget = cost_of(student, pricing) * share
        seen = list(islice(lessons, observed))
        statistics = observe(student, (lesson.inputs for lesson in seen), generator)
        pruner.drop(statistics, pricing(student), budget * (1 - regrown))
        if regrown:
            spare = min(budget * regrown, budget - cost_of(student, pricing))
            pruner.regrow(shares, pricing(student), spare, seen[:4], lessons.teacher.loss)

    while (done := period.done() / CUTTING_SHARE) < 1:
        started = time.monotonic()
        if (share := max(deepest, keep(done))) < 1:
            progress("Cutting the least needed heads and neurons")
            cut(share, _REGROWN_SHARE * (1 - done) if shares else 0.0)
        spent = time.monotonic() - started
        # The first, deep cuts need little mending, and steps are dearest while the student is large.
        run(spent if share == deepest else max(length * CUTTING_SHARE / _MOST_ROUNDS, 3 * spent))
    run(period.left())
