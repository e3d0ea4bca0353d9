"""The bit widths of one layer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    """Without a `group`, weights are symmetric with a scale for each output, and activations have one fixed range.

    With one, each run of that many weights is affine, and each such run of a token's activations takes its
    range from its own values.
    """

    weight_bits: int = 8
    activation_bits: int | None = 8  # None leaves them in float
    group: int | None = None

    @property
    def fixed_range(self) -> bool:
        return self.activation_bits is not None and self.group is None

    @property
    def is_low_bit(self) -> bool:
        """Whether rounding each weight to its nearest integer won't do."""
        return self.weight_bits < 6

    @property
    def top(self) -> int:
        """The highest weight integer."""
        # x86 without VNNI adds two uint8 x int8 layers in 16 bits. 2 x 255 x 63 fits; 2 x 255 x 127 saturates.
        return min(2**self.weight_bits - 1, 126 if self.fixed_range else 255)

    @property
    def split(self) -> int:
        """With few integers, zero may lie halfway between two, so that none is wasted. The kernel counts half steps."""
        return 2 if self.weight_bits <= 3 else 1

    @property
    def stored_bits(self) -> int:
        """What a weight takes in the file."""
        return self.weight_bits if self.weight_bits <= 6 else 8
