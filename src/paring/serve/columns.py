"""One column of a table, to the features that a network takes."""

import re
import warnings
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from paring.data import cells
from paring.errors import InputError

WORD = re.compile(r"\w+")
_FEWEST_ROWS_TO_WARN_OF = 20


@dataclass(frozen=True)
class Column:
    """A number or a date is mapped piecewise linearly from `knots` to `levels`, and is 0 where it is missing.

    A category has a feature for each of its `values`, and a text for each of those words.
    """

    name: str
    kind: Literal["number", "date", "category", "text"]
    values: list[str] = field(default_factory=list)  # for a number or a date, the words that stand for none
    knots: list[float] = field(default_factory=list)
    levels: list[float] = field(default_factory=list)
    marks_missing: bool = False  # with a feature of its own
    periods: list[float] = field(default_factory=list)  # in days; each gives a sine and a cosine
    rare_words: int = 0  # how many more words stood for none in training, too seldom to be listed in `values`

    @property
    def width(self) -> int:
        if self.kind in ("category", "text"):
            return len(self.values)
        return 1 + self.marks_missing + 2 * len(self.periods)

    def features(self, column: pd.Series, spelling: cells.Spelling, origin: str) -> NDArray[np.float32]:
        """(rows, width). A category or a word that isn't among `values` has no feature."""
        if self.kind == "category":
            positions = pd.Index(self.values, dtype=object).get_indexer(pd.Index(cells.names(column), dtype=object))
            if len(column) >= _FEWEST_ROWS_TO_WARN_OF and (positions < 0).all() and column.notna().any():
                warnings.warn(f"No value of {self.name!r} in {origin} is one that the model knows.", stacklevel=1)
            return (positions[:, None] == np.arange(self.width)).astype(np.float32)
        if self.kind == "text":
            rows = [set(WORD.findall(text)) for text in cells.names(column)]
            return np.array([[word in row for word in self.values] for row in rows], np.float32).reshape(-1, self.width)
        values = self._read(column, spelling, origin)
        missing = np.isnan(values)
        parts = [np.interp(values, self.knots, self.levels), *[missing] * self.marks_missing]
        for period in self.periods:
            parts += [np.sin(2 * np.pi / period * values), np.cos(2 * np.pi / period * values)]
        return np.nan_to_num(np.stack(parts, 1, dtype=np.float32), copy=False)

    def _read(self, column: pd.Series, spelling: cells.Spelling, origin: str) -> cells.Floats:
        values = (cells.days if self.kind == "date" else cells.numbers)(column, spelling)
        if np.isnan(values).any():
            strange = cells.unread(column, values)
            strange = strange[~strange.isin([*self.values, "inf", "-inf"])]
            if strange.nunique() > self.rare_words:
                raise InputError(
                    f"Column {self.name!r} takes {self.kind}s, and row {strange.index[0] + 1} of {origin} has "
                    f"{str(column[strange.index[0]])[:40]!r}. Correct the cell, or leave it empty."
                )
        return values
