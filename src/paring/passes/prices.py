"""What a part of a network costs, as a function of its number of units."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from paring.ir.channels import ChannelGroup
from paring.ir.network import Network
from paring.ir.sublayer import Sublayer

Part = Sublayer | ChannelGroup
_KERNEL_WIDTH = 16


@dataclass(frozen=True)
class Price:
    """What a part costs, in milliseconds or weights: with no units, for having any, and for each."""

    base: float
    fixed: float
    per_unit: float
    urgency: float = 1.0  # how much what it saves is worth, beyond the budget

    def of(self, units: int) -> float:
        return self.base + (self.fixed + self.per_unit * units if units else 0.0)


Pricing = Callable[[Network], dict[Part, Price]]


def cost_of(network: Network, pricing: Pricing) -> float:
    return sum(price.of(part.units) for part, price in pricing(network).items())


def unit_step(part: Part) -> int:
    """Neurons and channels come and go in sixteens, the width of the kernels; heads one by one."""
    if isinstance(part, Sublayer):
        return 1 if part.attends else _KERNEL_WIDTH
    return int(np.lcm(part.parts, 1 if part.size > 1 else _KERNEL_WIDTH))
