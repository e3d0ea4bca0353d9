"""Cutting a student down to the user's budgets, and holding it to them on the exported file."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from paring.errors import InputError
from paring.ir.layers import Layer
from paring.ir.network import Network
from paring.ir.stack import Stack
from paring.passes.budgets import TIMED, Budgets, in_words
from paring.passes.prices import Part, Price, Pricing, cost_of
from paring.passes.pricing import Latency, weight_prices
from paring.pruning.allocation import possible_sizes
from paring.pruning.cuts import LEAST_WIDTH, can_lose_width
from paring.serve.manifest import Edits
from paring.sources.edits import reshape

_NOISE = 0.05  # of a time or a memory: the cut aims this far inside the budget
_SIZE_MARGIN = 0.004  # training can still change how a file is packed
_REACHED_AT = 0.5  # of the way through the cutting; training is quicker once the student is small
_REMEASURED_AT = 0.85  # of the cost when it was last measured
_SMALLEST_CUT = 0.99


@dataclass(frozen=True)
class Budget:
    """`pricing` is quick, and steers the cut. `measure`, if there is one, has the last word."""

    option: str
    goal: float
    pricing: Pricing
    words: Callable[[float], str]
    measure: Callable[[Network, Path], float] | None = None
    margin: float = 0.0
    binding: bool = True  # or else one that no model meets is only approached

    def of(self, network: Network, file: Path) -> float:
        return self.measure(network, file) if self.measure else cost_of(network, self.pricing)


def kept_share(share: float, weights: int) -> Budget:
    """Of so many `weights` outside the embedding tables."""
    pricing = partial(weight_prices, tables=False)
    return Budget(
        f"--keep {share:g}", share * weights, pricing, lambda kept: f"keeps {kept / weights:.3g}", binding=False
    )


def user_budgets(budgets: Budgets, latency: Latency) -> list[Budget]:
    """Those given as options, each as a cost that must fall to a goal."""

    def as_budget(name: str) -> Budget:
        def as_cost(value: float) -> float:
            return 1 / value if name == "speedup" else value

        def measure(network: Network, file: Path) -> float:
            return as_cost(budgets.measure(network, file, [name])[name])

        return Budget(
            budgets.asked(name),
            as_cost(budgets.limits[name]),
            latency if name in TIMED else partial(weight_prices, tables=True),
            lambda cost: in_words(name, as_cost(cost)),
            None if name == "parameters" else measure,
            {"parameters": 0.0, "size": _SIZE_MARGIN}.get(name, _NOISE),
        )

    return list(map(as_budget, budgets.limits))


class BudgetGuide:
    """Guides the cutting, and prices it by whichever budget is farthest off. `export` writes a network's file.

    If it `refuses`, it does so at once for a budget that the smallest possible student misses.
    """

    def __init__(
        self,
        student: Network,
        budgets: list[Budget],
        latency: Latency,
        export: Callable[[Network], Path],
        refuses: bool,
    ) -> None:
        self._student, self._budgets, self._latency, self._export = student, budgets, latency, export
        self.limits = [budget.pricing for budget in budgets]
        self._starts = {budget: cost_of(student, budget.pricing) for budget in budgets}
        self._aims = {budget: budget.goal for budget in budgets}
        self._least: dict[Budget, tuple[float, float]] = {}
        self._farthest, self._verified = budgets[0], False
        smallest = _smallest(student)
        for budget, value in self._measured(smallest, [budget for budget in budgets if budget.binding]).items():
            if refuses and value > budget.goal:
                raise InputError(
                    f"{budget.option} can't be met: the smallest model that can be cut out {budget.words(value)}. "
                    "Allow more, give a smaller --student, or use paring quantize."
                )
            self._least[budget] = cost_of(smallest, budget.pricing), value
        self._verify()

    def __call__(self, network: Network) -> dict[Part, Price]:
        """In shares of the cost at the start. Whatever the budget counts, time is worth as much."""
        own, timed = self._farthest.pricing(network), self._latency(network)
        own_total, timed_total = (
            sum(price.per_unit * part.units for part, price in side.items()) for side in (own, timed)
        )
        scale = 1 / self._starts[self._farthest]
        return {
            part: Price(
                price.base * scale,
                price.fixed * scale,
                price.per_unit * scale,
                urgency=1 + timed[part].per_unit / timed_total / max(price.per_unit / own_total, 1e-30),
            )
            for part, price in own.items()
        }

    def keep(self, progress: float) -> float:
        # Time can fall much faster than the prices say, as when the weights come to fit a cache.
        is_timed = any(budget.measure and budget.pricing is self._latency for budget in self._budgets)
        if is_timed and cost_of(self._student, self._latency) < _REMEASURED_AT * self._measured_at:
            self._verify()
        if not self.must_cut():
            return 1.0
        left = (1 - min(1.0, progress / _REACHED_AT + 0.15)) ** 1.5
        shares = {
            budget: aim * max(1.0, self._starts[budget] / aim) ** left / cost_of(self._student, budget.pricing)
            for budget, aim in self._aims.items()
        }
        self._farthest = min(shares, key=shares.__getitem__)
        return min(_SMALLEST_CUT, shares[self._farthest]) if shares[self._farthest] < 1 else 1.0

    def can_recover(self, progress: float) -> bool:
        return True

    def must_cut(self) -> bool:
        if not self._verified and not self._over():
            self._verify()
        return not self._verified

    def _over(self) -> bool:
        return any(cost_of(self._student, budget.pricing) > aim for budget, aim in self._aims.items())

    def _verify(self) -> None:
        """Measure the student as it is, and move each aim to where the line to the smallest model meets its goal."""
        for budget, value in self._measured(
            self._student, [budget for budget in self._budgets if budget.measure]
        ).items():
            now, (least, its_value) = cost_of(self._student, budget.pricing), self._least[budget]
            goal = max(its_value, budget.goal * (1 - budget.margin))
            met = value <= (goal + budget.goal) / 2
            way = (goal - its_value) / max(value - its_value, 1e-30)
            self._aims[budget] = now if met else least + way * (now - least)
        self._verified, self._measured_at = not self._over(), cost_of(self._student, self._latency)

    def _measured(self, network: Network, budgets: list[Budget]) -> dict[Budget, float]:
        file = self._export(network) if any(budget.measure for budget in budgets) else Path()
        return {budget: budget.of(network, file) for budget in budgets}


@torch.no_grad()
def _smallest(student: Network) -> Network:
    """The deepest cut that there is, with weights that mean nothing."""
    network = student.copy(sharing=student)
    last = {sublayer.kind: sublayer for sublayer, _ in network.sublayers() if sublayer.units}
    narrowed = {path: stack for path, stack in network.find(Stack).items() if can_lose_width(stack)}

    def fewest(part: Part) -> int:
        return possible_sizes(part)[0]

    edits = Edits(
        units={
            sublayer.name: fewest(sublayer) if sublayer in last.values() else 0 for sublayer, _ in network.sublayers()
        },
        widths=dict.fromkeys(narrowed, LEAST_WIDTH),
        folded=[path for path, stack in narrowed.items() if stack in network.embeddings()],
        table_bits={},
    )
    reshape(
        network, replace(edits, channels={group.name: fewest(group) * group.size for group in network.channel_groups()})
    )
    for layer in network.find(Layer).values():
        if not layer.weight.any():  # zeros would take no room in the file
            layer.weight = nn.Parameter(torch.full_like(layer.weight, 1e-3))
    for embeddings in network.embeddings().values():
        embeddings.variances = nn.ParameterList(map(torch.ones_like, embeddings.variances))  # they are divided by
    return network.to(student.device)
