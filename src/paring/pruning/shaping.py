"""When units are exchanged during a run, and how many."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from paring.ir.network import Network
from paring.passes.prices import Pricing, cost_of
from paring.pruning.cuts import Cutter, Exchange
from paring.pruning.momentum import momentum_shares
from paring.train.cache import TeacherBatch
from paring.train.devices import release_memory
from paring.train.loader import TeacherLoader
from paring.train.loop import Progress
from paring.train.schedule import Steps


@dataclass(frozen=True)
class ExchangeConfig:
    first_fraction: float = 0.03  # of the budget, in an exchange at the start
    # The least training between exchanges. They take time, and a regrown unit starts with no output at all.
    steps_for_an_observed_batch: int = 20


CONFIG = ExchangeConfig()


def exchanged_fraction(share_of_the_run: float) -> float:
    """It decays to zero as a cosine."""
    return CONFIG.first_fraction * (1 + math.cos(math.pi * share_of_the_run)) / 2


class Shaping:
    """Cuts and exchanges, each guided by the momentum of the training since the last.

    Each rests on so many `observed` batches. No exchange may raise a cost by one of the `limits`.
    """

    def __init__(
        self,
        student: Network,
        loader: TeacherLoader,
        pricing: Pricing,
        limits: Sequence[Pricing],
        observed: int,
        seed: int,
        progress: Progress,
    ) -> None:
        self.cutter = Cutter(student, pricing, loader.teacher, seed)
        self._student, self._loader, self._progress = student, loader, progress
        self._pricing, self._limits, self._observed = pricing, limits, observed
        self._shares: dict[str, float] = {}
        self._steps = 0
        self._budgets: dict[Pricing, float] = {}  # the costs after the last cut

    def trained(self, steps: Steps, momentum: Mapping[Tensor, Tensor]) -> None:
        self._steps += steps.taken
        self._shares = momentum_shares(self._student, momentum) if momentum else self._shares

    def cut(self, share: float, share_of_the_run: float) -> bool:
        self._progress("Cutting what is least needed")
        was_cut = self.cutter.cut(share, *self._observe(share_of_the_run))
        self._budgets = {}
        return was_cut

    def exchange(self, share_of_the_run: float) -> None:
        if not (self._exchange_is_due() and self.cutter.has_reserve):
            return
        self._progress("Exchanging weak units for dropped ones")
        student, pricings = self._student, [self._pricing, *self._limits]
        self._budgets = self._budgets or {pricing: cost_of(student, pricing) for pricing in pricings}
        self.cutter.exchange(self._budgets[self._pricing], *self._observe(share_of_the_run))
        if any(cost_of(student, pricing) > budget for pricing, budget in self._budgets.items()):
            self.cutter.undo()

    def _exchange_is_due(self) -> bool:
        has_trained = self._steps >= CONFIG.steps_for_an_observed_batch * self._observed
        return has_trained and bool(CONFIG.first_fraction and self._shares)

    def _observe(self, share_of_the_run: float) -> tuple[list[TeacherBatch], Exchange]:
        exchange = Exchange(0.0, {})
        if self._exchange_is_due():
            exchange, self._steps = Exchange(exchanged_fraction(share_of_the_run), self._shares), 0
        self._shares = {}
        release_memory()
        return list(islice(self._loader, self._observed)), exchange
