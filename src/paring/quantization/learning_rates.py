"""How fast the parts of an integer network learn when it is retrained."""

from dataclasses import dataclass

from torch import Tensor, nn

from paring.ir.quantized import QuantizedLayer
from paring.ir.quantizers import ActivationQuantizer


@dataclass(frozen=True)
class Rates:
    """Learning rates, free of each layer's scale."""

    integers: float  # in steps of the grid
    scales: float  # the weights', as logarithms; biases follow them
    activations: float  # the activations' scales, as logarithms; offsets follow them

    def of(self, parts: nn.Module) -> dict[Tensor, float]:
        rates: dict[Tensor, float] = dict.fromkeys(parts.parameters(), self.scales / 3)
        for part in parts.modules():
            if isinstance(part, QuantizedLayer):
                length = float(part.float_weight().detach().flatten(1).norm(dim=1).mean())
                rates |= {part.weight: self.integers, part.log_scale: self.scales, part.bias: self.scales / 3 * length}
            elif isinstance(part, ActivationQuantizer):
                rates |= {part.log_scale: self.activations, part.offset: 10 * self.activations}
        return rates
