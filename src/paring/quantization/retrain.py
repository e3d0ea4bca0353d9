"""Retraining through the rounding."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from paring.graph.integers import IntegerProduct
from paring.graph.network import Network
from paring.graph.rounding import Range
from paring.train.lessons import Lessons
from paring.train.loop import Period, Progress
from paring.train.retrain import Limits, retrain


@dataclass(frozen=True)
class Rates:
    """Learning rates, free of each layer's scale."""

    codes: float  # in steps of the grid
    scales: float  # the weights', as logarithms; biases follow them
    ranges: float  # the activations' scales, as logarithms; offsets follow them

    def of(self, parts: nn.Module) -> dict[Tensor, float]:
        rates: dict[Tensor, float] = dict.fromkeys(parts.parameters(), self.scales / 3)
        for part in parts.modules():
            if isinstance(part, IntegerProduct):
                length = float(part.float_weight().detach().flatten(1).norm(dim=1).mean())
                rates |= {part.weight: self.codes, part.log_scale: self.scales, part.bias: self.scales / 3 * length}
            elif isinstance(part, Range):
                rates |= {part.log_scale: self.ranges, part.offset: 10 * self.ranges}
        return rates


def retrain_at_once(
    network: Network, lessons: Lessons, *, error: Callable[[Network], float], period: Period, progress: Progress
) -> bool:
    """Retrain all of a small 8-bit network in place, on a teacher's lessons. False if that gained nothing."""
    products = network.find(IntegerProduct).values()
    for product in products:
        product.thaw()
    gained = retrain(
        network,
        lessons,
        lambda lesson: lessons.teacher.loss(network, lesson),
        error=lambda: error(network),
        rates=Rates(codes=0.004, scales=3e-5, ranges=1e-3).of(network),
        limits=Limits(period),
        progress=lambda step: progress(f"Retraining in integers: {step}"),
    )
    for product in products:
        product.settle()
    return gained
