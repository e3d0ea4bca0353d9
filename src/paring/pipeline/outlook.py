"""What each recipe is expected to give, from the measured costs and a guess or a trial of its harm.

Harm is counted as a load: 1 uses up the floor, and the loads of pruning and of rounding add up.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from paring.options import CompressOptions
from paring.pipeline.formats import Costs, Format

AIMED_LOAD = 0.85
FEWEST_BATCHES = 150  # that the teacher answers in the time left; with fewer, pruning isn't mended
# After retraining. A language model's floor is far tighter for its size than a classifier's.
_ROUNDING_LOADS = {8: 0.05, 6: 0.08, 4: 0.35, 3: 1.0, 2: 3.0}
_LANGUAGE_FACTOR, _LANGUAGE_PRUNING_FACTOR = 4.0, 400.0
_MEMORY_FACTOR = 1.3  # over the weights alone
_COSTS = np.geomspace(1, 0.01, 200)


@dataclass(frozen=True)
class Prospect:
    format: Format
    cost: float
    load: float
    speedup: float
    megabytes: float
    shortfall: float  # how many times over the farthest budget it is; at most 1 if all are met

    def badness(self, has_budgets: bool) -> float:
        """With budgets, the least harm is best, and without them the least time."""
        if has_budgets:
            return self.load + 1e3 * max(0.0, self.shortfall - 1) + 0.01 / self.speedup
        return (1 + 10 * max(0.0, self.load - AIMED_LOAD)) / self.speedup


@dataclass(frozen=True)
class Outlook:
    options: CompressOptions
    costs: Costs
    milliseconds: float  # of the original
    batches: float  # that the teacher answers in the time for training
    can_prune: bool
    generates: bool
    leeway: float  # the load of the usual floor, as a share of this job's
    tried: Mapping[Format, float] = field(default_factory=dict)  # loads of rounding that were measured

    def rounding_load(self, format: Format) -> float:
        if format is None or format in self.tried:
            return self.tried.get(format, 0.0)
        language = _LANGUAGE_FACTOR if self.generates and format.is_narrow else 1.0
        return _ROUNDING_LOADS[format.weight_bits] * language * self.leeway

    def pruning_load(self, cost: float) -> float:
        """The usual floor is reached at a cost that falls as a power of the training's length."""
        reached = -0.27 * math.log(max(1.3, min(self.batches, 30_000) / FEWEST_BATCHES))
        language = _LANGUAGE_PRUNING_FACTOR if self.generates else 1.0
        return AIMED_LOAD * (math.log(cost) / reached) ** 2 * language * self.leeway

    def prospect(self, format: Format) -> Prospect:
        """The mildest cut that meets the budgets; or else the deepest within the floor."""
        prunes = self.can_prune and (bool(self.options.limits) or self.batches >= FEWEST_BATCHES)
        all_cuts = [self.at(format, float(cost)) for cost in (_COSTS if prunes else [1.0])]
        if self.options.limits:
            return next((it for it in all_cuts if it.shortfall <= 1), all_cuts[-1])
        found = next((it for it in reversed(all_cuts) if it.load <= AIMED_LOAD), all_cuts[0])
        return found if found.cost < 0.9 or not self.generates else all_cuts[0]

    def ranked(self) -> list[Prospect]:
        return sorted(map(self.prospect, self.costs.times), key=lambda it: it.badness(bool(self.options.limits)))

    def at(self, format: Format, cost: float) -> Prospect:
        time, size = self.costs.times[format] * (0.1 + 0.9 * cost), self.costs.megabytes(format, cost)
        memory, limits = _MEMORY_FACTOR * self.costs.megabytes(format, cost, in_memory=True), self.options.limits
        values = {"speedup": 1 / time, "latency": time * self.milliseconds, "size": size, "memory": memory}
        over = [self.options.excess(name, values[name]) for name in limits]
        load = self.rounding_load(format) + self.pruning_load(cost)
        return Prospect(format, cost, load, 1 / time, size, max(over, default=0.0))
