"""The outputs of a model that gives more than a vector for each row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal


@dataclass(frozen=True)
class Outputs:
    """Inside Paring, several outputs travel joined into one line for each row."""

    holder: Literal["tensor", "tuple", "dict"]
    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...] = ()  # of a row; none if they follow a text's length

    def apart(self, joined: Any) -> list[Any]:
        """An array's or a tensor's pieces."""
        if not self.names[1:]:
            return [joined]
        lines = joined.reshape(len(joined), -1)
        if not self.shapes:
            return list(lines.reshape(len(lines), len(self.names), -1).swapaxes(0, 1))
        spans = pairwise([0, *accumulate(map(math.prod, self.shapes))])
        return [lines[:, a:b].reshape(len(lines), *shape) for (a, b), shape in zip(spans, self.shapes, strict=True)]

    def held(self, pieces: Sequence[Any]) -> Any:
        """As the model's own forward returns them."""
        if self.holder == "dict":
            return dict(zip(self.names, pieces, strict=True))
        return tuple(pieces) if self.holder == "tuple" else pieces[0]
