"""One training run in which a student imitates its teacher while it shrinks."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import Protocol

import numpy as np
from torch import Tensor

from paring.ir.network import Network
from paring.options import Sparsity
from paring.passes.prices import Pricing
from paring.pruning.cuts import Cutter
from paring.pruning.momentum import Momenta
from paring.pruning.sparse import SparseMomentum
from paring.train.checkpoint import Checkpoint
from paring.train.data_parallel import Workers
from paring.train.learning_rates import PRETRAINED_RATE, trained_together
from paring.train.loader import TeacherLoader
from paring.train.loop import AfterStep, Progress, train
from paring.train.schedule import Deadline, Schedule, Steps


@dataclass(frozen=True)
class DistillationConfig:
    pruning_share: float = 0.6  # of the run; the rest only trains, at a falling rate
    regrown_share: float = 0.04  # of the budget at the start; it falls to zero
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
        """Rounds of cutting and training, then a stretch that only trains. It pauses before each cut, and at the end.

        The run is as long as the teacher takes for so many `batches`. `size` is the student's share of its first cost.
        """
        cutter, momenta = Cutter(self.student, pricing, self.loader.teacher, seed), Momenta()
        rounds, deepest, observed = (
            float(np.interp(math.log(max(batches, 1)), np.log(CONFIG.lengths), pair))
            for pair in (CONFIG.rounds, CONFIG.deepest_cut, CONFIG.observed_batches)
        )
        first_round, earlier = self.checkpoint.fact("pruning") or (0, 0.0)  # the share that an earlier run did
        done = min(1.0, earlier / CONFIG.pruning_share)
        late, resumed_at = self.deadline.share(1 - (1 - CONFIG.pruning_share) / _left(done)), done
        length = late.left()

        def by_clock() -> float:
            """A slow machine skips rounds, so that the student is left time to recover."""
            if not math.isfinite(length):
                return 0.0
            return 1 - (1 - resumed_at) * late.left() / length if length > 0 else 1.0

        for number in count(first_round):
            schedule = self.schedule.within(f"round {number + 1}")
            done = min(1.0, max(done, schedule.number("progress", by_clock)))
            if done == 1 and not guide.must_cut():
                break
            wanted = max(deepest, guide.keep(done))
            share = schedule.number("cut", lambda: wanted)  # noqa: B023  (it is called at once)
            if share < 1:
                yield
                self.progress("Cutting what is least needed")
                seen = list(islice(self.loader, round(observed)))
                was_cut = cutter.cut(share, seen, CONFIG.regrown_share * (1 - done), momenta)
                if not was_cut and done == 1:
                    break
                if was_cut and share < CONFIG.safe_cut and not guide.can_recover(done):
                    cutter.undo()
                    deepest = share**0.6
                    continue
                momenta = Momenta()
                if was_cut and share <= deepest:
                    continue  # with room to spare, the refit will do: steps are dearest while the student is large
            elif done == 1:
                break
            advance = min(1 / rounds, 1 - done)
            steps = self._steps(schedule, "steps", advance * CONFIG.pruning_share, _left(done))
            before, done = done, 1.0 if done + advance > 1 - 1e-9 else done + advance
            shares = before * CONFIG.pruning_share, done * CONFIG.pruning_share
            if momentum := self._train_at(size(), steps, lambda _: 1.0, shares, number + 1):
                momenta = Momenta.of(self.student, momentum)
        rest = 1 - CONFIG.pruning_share
        last = self._steps(self.schedule, "last steps", rest, rest, max(0.0, 1 - (1 - earlier) / rest))
        self._train_at(size(), last, lambda done: 1 - done, (CONFIG.pruning_share, 1.0), number + 1)
        yield

    def train_whole(self, sparsity: Sparsity | None) -> None:
        """Without changing its shape. With a `sparsity`, single weights go as it learns."""
        sparse = SparseMomentum(self.student, sparsity) if sparsity else None
        steps = self._steps(self.schedule, "steps", 1, 1, self.checkpoint.fact("distilling") or 0.0)
        self._train(
            steps,
            lambda done: min(1.0, (1 - done) / (1 - CONFIG.pruning_share)),
            self.checkpoint.saving(
                "distilling", self.kept, steps, lambda line: self._saying(steps.done, f"Distilling: {line}")
            ),
            (lambda adam: sparse(steps.done, adam)) if sparse else None,
        )
        if sparse:
            sparse.finish()

    def _saying(self, share: float, line: str) -> None:
        """`share` of the run is done. Without a deadline, nothing else shows how far it is."""
        self.progress(line if math.isfinite(self.deadline.end) else f"{share:.0%} of the epoch. {line}")

    def _steps(self, schedule: Schedule, name: str, share: float, left: float, start: float = 0.0) -> Steps:
        """For this `share` of the run, when the share `left` is still to come."""
        return schedule.steps(name, self.deadline.share(share / left), self.most_steps * share, start)

    def _train_at(
        self, size: float, steps: Steps, decay: Callable[[float], float], shares: tuple[float, float], round_after: int
    ) -> Mapping[Tensor, Tensor]:
        """These steps take the run from one of its `shares` to the other."""

        def progress(line: str) -> None:
            share = shares[0] + (shares[1] - shares[0]) * steps.done
            if self.checkpoint.is_due:
                self.checkpoint.save(self.kept, pruning=(round_after, share))
            self._saying(share, f"Distilling at {size:.0%} of the layers' cost: {line}")

        # A model that has lost little needs only small steps.
        peak = 1 - 0.8 * size if self.rate == PRETRAINED_RATE else 1.0
        return self._train(steps, lambda done: peak * decay(done), progress)

    def _train(
        self, steps: Steps, factor: Callable[[float], float], progress: Progress, after_step: AfterStep | None = None
    ) -> Mapping[Tensor, Tensor]:
        networks, factors = trained_together(self.student, self.loader.teacher, self.rate)
        return train(
            networks,
            self.loader,
            lambda _, batch: self.loader.teacher.loss(self.student, batch),
            rate=lambda done: self.rate * factor(done),
            steps=steps,
            progress=progress,
            faster=factors,
            after_step=after_step,
            workers=Workers.of(self.student, self.loader) if steps.deadline.left() > 0 else None,
        )


def _left(done: float) -> float:
    """The share of the whole run that is still to come, when this much of its pruning is done."""
    return 1 - CONFIG.pruning_share * done
