"""What `compress` did to a model, in a form that can be repeated on other data or a retrained model."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from paring.runtime.precision import Precision

INT8 = Precision()


@dataclass(frozen=True, kw_only=True)
class Recipe:
    cost: Annotated[float, Field(gt=0, le=1)] = 1.0  # the share of the layers' time that pruning leaves
    keep: Annotated[float, Field(gt=0)] = 1.0  # and of their weights; this is repeated, since times vary
    precision: Precision | None = INT8  # None is float
    table_bits: Literal[4, 8] = 8  # of the embedding tables, in a plain recipe
    wide_share: Annotated[float, Field(ge=0, le=1)] = 0.0  # of the blocks, from the last, that keep 8-bit weights

    @property
    def is_narrow(self) -> bool:
        return self.precision is not None and self.precision.is_narrow

    @property
    def is_plain(self) -> bool:
        """Whether it runs in the int8 kernels, and needs no more than rounding and a short retraining."""
        return self.precision is not None and self.precision.fixed_range and not self.is_narrow

    @property
    def name(self) -> str:
        if self.precision is None:
            numbers = "float" if self.cost < 1 else "float, exact savings"
        elif self.precision == INT8:
            numbers = "int8"
        else:
            numbers = f"{self.precision.weight_bits}-bit weights{' in groups' * bool(self.precision.group)}"
        wide = f", {self.wide_share:.0%} of the blocks at 8" * bool(self.wide_share)
        return numbers + wide + f", layers cut to {self.cost:.0%}" * (self.cost < 1)
