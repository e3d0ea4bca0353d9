"""How fast the parts of an integer network learn when it is retrained."""

from dataclasses import dataclass

from torch import Tensor, nn

from paring.ir.quantized import IntegerProduct
from paring.ir.quantizers import Range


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
