"""One training run in which a student imitates its teacher while it shrinks."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise
from typing import Protocol

import numpy as np
from torch import Tensor

from paring.ir.network import Network
from paring.options import Sparsity
from paring.passes.prices import Pricing
from paring.pruning.shaping import Shaping
from paring.pruning.sparse import SparseMomentum
from paring.train.checkpoint import Checkpoint
from paring.train.data_parallel import on_all_workers
from paring.train.learning_rates import PRETRAINED_RATE, trained_together
from paring.train.loader import TeacherLoader
from paring.train.loop import Progress, train
from paring.train.schedule import Deadline, Schedule, Steps


@dataclass(frozen=True)
class DistillationConfig:
    pruning_share: float = 0.6  # of the run; in the rest the budget is fixed, and the learning rate falls
    later_exchanges: tuple[float, ...] = (0.7, 0.8)  # when, as shares of the run
    safe_cut: float = 0.9  # a deeper one is tried out, and made again more gently if it goes too far
    # A run's length is counted in the teacher's batches. A longer one has more rounds, and gentler cuts that rest
    # on more batches. Each pair is for a short and for a long run.
    lengths: tuple[int, int] = (700, 10_000)
    rounds: tuple[int, int] = (6, 20)
    deepest_cut: tuple[float, float] = (0.62, 0.8)
    observed_batches: tuple[int, int] = (8, 20)


CONFIG = DistillationConfig()


class Guide(Protocol):
    """Says how far to cut. `progress` goes from 0 to 1 over the part of the run that prunes."""

    @property
    def limits(self) -> Sequence[Pricing]:
        """Those of the user's budgets, none of which an exchange may raise."""

    def keep(self, progress: float) -> float:
        """The share of its present cost that the student keeps."""

    def can_recover(self, progress: float) -> bool:
        """Whether the cut just made may stand."""

    def must_cut(self) -> bool:
        """Whether pruning must go on, however late it is."""


@dataclass(frozen=True)
class Distillation:
    """Trains `student` in place until the `deadline`, or for `most_steps`. `kept` are the networks to checkpoint."""

    student: Network
    loader: TeacherLoader
    schedule: Schedule
    deadline: Deadline
    progress: Progress
    checkpoint: Checkpoint
    kept: dict[str, Network]
    most_steps: float = math.inf
    rate: float = PRETRAINED_RATE

    def prune(
        self, pricing: Pricing, guide: Guide, size: Callable[[], float], batches: float, seed: int
    ) -> Iterator[None]:
        """Rounds of cutting and training, then training at a fixed budget. It pauses before each cut, and at the end.

        The run is as long as the teacher takes for so many `batches`. `size` is the student's share of its first cost.
        """
        rounds, deepest, observed = (
            float(np.interp(math.log(max(batches, 1)), np.log(CONFIG.lengths), pair))
            for pair in (CONFIG.rounds, CONFIG.deepest_cut, CONFIG.observed_batches)
        )
        shape = Shaping(self.student, self.loader, pricing, guide.limits, round(observed), seed, self.progress)
        first_round, earlier = self.checkpoint.fact("pruning") or (0, 0.0)  # the share that an earlier run did
        done = min(1.0, earlier / CONFIG.pruning_share)
        by_clock = self._clock(done)
        for number in count(first_round):
            schedule = self.schedule.within(f"round {number + 1}")
            done = min(1.0, max(done, schedule.number("progress", by_clock)))
            if done == 1 and not guide.must_cut():
                break
            share = schedule.number("cut", partial(max, deepest, guide.keep(done)))
            if share < 1:
                yield
            was_cut = share < 1 and shape.cut(share, done * CONFIG.pruning_share)
            if not was_cut and done == 1:
                break
            if was_cut and share < CONFIG.safe_cut and not guide.can_recover(done):
                shape.cutter.undo()
                deepest = share**0.6
                continue
            if was_cut and share <= deepest:
                continue  # with room to spare, the refit will do: steps are dearest while the student is large
            start, done = done * CONFIG.pruning_share, 1.0 if done + 1 / rounds > 1 - 1e-9 else done + 1 / rounds
            shape.exchange(start)
            steps = self._steps(schedule, "steps", (start, done * CONFIG.pruning_share))
            shape.trained(steps, self._train_at(size(), steps, (start, done * CONFIG.pruning_share), number + 1))
        for start, end in pairwise([CONFIG.pruning_share, *CONFIG.later_exchanges, 1.0]):
            shape.exchange(start)
            name = "last steps" if end == 1 else f"to {end:.0%}: steps"
            steps = self._steps(self.schedule, name, (start, end), max(0.0, (earlier - start) / (end - start)))
            shape.trained(steps, self._train_at(size(), steps, (start, end), number + 1))
        yield

    def train_whole(self, sparsity: Sparsity | None) -> None:
        """Without changing its shape. With a `sparsity`, single weights go as it learns."""
        steps = self._steps(self.schedule, "steps", (0, 1), self.checkpoint.fact("distilling") or 0.0)
        progress = self.checkpoint.saving(
            "distilling", self.kept, steps, lambda line: self._saying(steps.done, f"Distilling: {line}")
        )
        on_all_workers(partial(_distil, self.student, self.rate, 1.0, (0, 1), sparsity), self.loader, steps, progress)

    def _clock(self, done: float) -> Callable[[], float]:
        """How much of the pruning should be done. A slow machine skips rounds, to leave the student time to recover."""
        late = self.deadline.share(1 - (1 - CONFIG.pruning_share) / (1 - CONFIG.pruning_share * done))
        length = late.left()
        if not 0 < length < math.inf:
            return lambda: float(length <= 0)
        return lambda: 1 - (1 - done) * late.left() / length

    def _saying(self, share: float, line: str) -> None:
        """`share` of the run is done. Without a deadline, nothing else shows how far it is."""
        self.progress(line if math.isfinite(self.deadline.end) else f"{share:.0%} of the epoch. {line}")

    def _steps(self, schedule: Schedule, name: str, shares: tuple[float, float], done: float = 0.0) -> Steps:
        """From one of the run's `shares` to the other. An earlier run has `done` a part of them."""
        start, end = shares
        return schedule.steps(
            name, self.deadline.share((end - start) / (1 - start)), self.most_steps * (end - start), done
        )

    def _train_at(
        self, size: float, steps: Steps, shares: tuple[float, float], round_after: int
    ) -> Mapping[Tensor, Tensor]:
        def progress(line: str) -> None:
            share = float(np.interp(steps.done, (0, 1), shares))
            if self.checkpoint.is_due:
                self.checkpoint.save(self.kept, pruning=(round_after, share))
            self._saying(share, f"Distilling at {size:.0%} of the layers' cost: {line}")

        # A model that has lost little needs only small steps.
        peak = 1 - 0.8 * size if self.rate == PRETRAINED_RATE else 1.0
        return on_all_workers(
            partial(_distil, self.student, self.rate, peak, shares, None), self.loader, steps, progress
        )


def _distil(
    student: Network,
    rate: float,
    peak: float,
    shares: tuple[float, float],
    sparsity: Sparsity | None,
    loader: TeacherLoader,
    steps: Steps,
    progress: Progress,
) -> Mapping[Tensor, Tensor]:
    """These steps take the run from one of its `shares` to the other. Gives the momentum of each weight."""
    student.to(loader.teacher.device)  # a worker's copy arrives on the first process's device
    networks, factors = trained_together(student, loader.teacher, rate)
    sparse = SparseMomentum(student, sparsity) if sparsity else None

    def learning_rate(done: float) -> float:
        left = 1 - float(np.interp(done, (0, 1), shares))
        return rate * peak * min(1.0, left / (1 - CONFIG.pruning_share))

    momentum = train(
        networks,
        loader,
        lambda _, batch: loader.teacher.loss(student, batch),
        rate=learning_rate,
        steps=steps,
        progress=progress,
        faster=factors,
        after_step=(lambda adam: sparse(steps.done, adam)) if sparse else None,
    )
    if sparse:
        sparse.finish()
    return momentum
