"""What `compress` did to a model, in a form that can be repeated on other data or a retrained model."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from paring.serve.precision import Precision

INT8 = Precision()


@dataclass(frozen=True, kw_only=True)
class Recipe:
    cost: Annotated[float, Field(gt=0, le=1)] = 1.0  # the share of the layers' time that pruning leaves
    keep: Annotated[float, Field(gt=0)] = 1.0  # and of their weights; this is repeated, since times vary
    precision: Precision | None = INT8  # None is float
    table_bits: Literal[4, 8] = 8  # of the embedding tables, at most
    wide_share: Annotated[float, Field(ge=0, le=1)] = 0.0  # of the blocks, from the last, that keep 8-bit weights
    cascade: bool = False  # its most pruned stage is then the one that `cost` and `keep` describe
    # The steps and all other numbers that rested on measured times; and the budgets and the time they were for.
    schedule: dict[str, list[float]] = field(default_factory=dict)
    aims: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def is_low_bit(self) -> bool:
        return self.precision is not None and self.precision.is_low_bit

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


LOSSLESS = Recipe(precision=None)  # only the savings that change no answer
