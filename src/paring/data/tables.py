"""A file, a pandas or Polars frame or an array, as a table that is read in chunks."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from paring.data import cells, columns
from paring.data.files import CHUNK_ROWS, read_chunks
from paring.errors import InputError

MOST_COLUMNS = 2000
_TOTALS = ("total", "totals", "grand total", "sum")


@dataclass(frozen=True)
class Table:
    """A path or a frame. Columns without names are taken by position."""

    content: Any
    origin: str
    named: bool

    @classmethod
    def of(cls, data: Any, origin: str = "the data") -> "Table":
        if isinstance(data, Table):
            return data
        if isinstance(data, str | os.PathLike):
            return cls(Path(data), Path(data).name, True)
        if is_polars(data):
            return cls(data, origin, True)
        if hasattr(data, "column_names") and hasattr(data, "to_pandas"):
            data = data.to_pandas()
        elif isinstance(data, Mapping):
            data = pd.DataFrame(dict(data) if all(map(pd.api.types.is_list_like, data.values())) else [data])
        elif isinstance(data, list) and data and isinstance(data[0], Mapping):
            data = pd.DataFrame(data)
        elif not isinstance(data, pd.DataFrame):
            array = np.asarray(data, object if isinstance(data, list) else None)
            if array.ndim != 2:
                raise InputError(f"A table is a file, a data frame or an array of rows; got the shape {array.shape}.")
            data = pd.DataFrame(array, copy=False)
        return cls(data, origin, any(isinstance(name, str) for name in data.columns))

    def chunks(self) -> Iterator[pd.DataFrame]:
        """A few thousand rows at a time, indexed by their numbers from 0."""
        start = 0
        for chunk in self._chunks():
            names = pd.Index([str(name) for name in chunk.columns] if self.named else unnamed(chunk.shape[1]))
            if len(names) > MOST_COLUMNS:
                raise InputError(f"A table can have {MOST_COLUMNS:,} columns; {self.origin} has {len(names):,}.")
            if names.has_duplicates:
                raise InputError(f"Two columns of {self.origin} are named {names[names.duplicated()][0]!r}.")
            yield chunk.set_axis(names, axis=1).set_axis(pd.RangeIndex(start, start + len(chunk)))
            start += len(chunk)
        if not start:
            raise InputError(f"There are no rows in {self.origin}.")

    def _chunks(self) -> Iterator[pd.DataFrame]:
        if isinstance(self.content, Path):
            for number, chunk in enumerate(read_chunks(self.content)):
                if not number and _opens_with_units(chunk):
                    raise InputError(f"The row below the header of {self.origin} holds units or notes. Remove it.")
                if _ends_with_totals(chunk):
                    raise InputError(f"The last row of {self.origin} holds totals. Remove it.")
                yield chunk
            return
        for start in range(0, len(self.content), CHUNK_ROWS):
            if is_polars(self.content):
                yield pd.DataFrame({it.name: _from_polars(it) for it in self.content[start : start + CHUNK_ROWS]})
            else:
                yield self.content.iloc[start : start + CHUNK_ROWS]

    def select(self, chunk: pd.DataFrame, needed: list[str], order: list[str]) -> pd.DataFrame:
        """The `needed` columns of a chunk, under those names. A table without names has its columns in `order`."""
        if not self.named or (order == unnamed(len(order)) and not set(needed) <= set(chunk.columns)):
            if chunk.shape[1] != len(order):
                raise InputError(f"Without names to match, {len(order)} columns are needed; got {chunk.shape[1]}.")
            return chunk.set_axis(order, axis=1)[needed]
        found = {name: columns.find(chunk, name) for name in needed}
        if missing := [name for name, column in found.items() if column is None]:
            raise InputError(
                f"The model needs {'a column' if len(missing) == 1 else 'columns'} that {self.origin} lacks: "
                f"{', '.join(map(repr, missing[:10]))}. Empty cells will do for values that aren't known."
            )
        return chunk[list(found.values())].set_axis(needed, axis=1)


def unnamed(count: int) -> list[str]:
    return [f"x{position}" for position in range(count)]


def is_polars(data: Any) -> bool:
    return type(data).__module__.startswith("polars.") and hasattr(data, "get_columns")


def sample_rows(chunks: Iterable[pd.DataFrame], most: int) -> pd.DataFrame:
    """All rows, or a random sample of `most`, in their order. Memory follows the sample."""
    generator = np.random.default_rng(0)
    kept: list[tuple[pd.DataFrame, Any]] = []
    limit = 1.0
    for chunk in chunks:
        kept.append((chunk, generator.random(len(chunk))))
        if len(lots := np.concatenate([drawn for _, drawn in kept])) > most:
            limit = min(limit, np.partition(lots, most)[most])
            if len(lots) > 2 * most:
                kept = [(pd.concat(rows[drawn < limit] for rows, drawn in kept), lots[lots < limit])]
    return pd.concat((rows[drawn < limit] for rows, drawn in kept), ignore_index=True)


def _opens_with_units(chunk: pd.DataFrame) -> bool:
    """Whether the first row has no digit in any column of numbers, and words in several; or is all dashes."""
    if set(chunk.iloc[0].dropna().map(cells.name_of)) == {"-"} and chunk.shape[1] > 2:
        return True
    head = chunk.head(20).map(cells.name_of).replace(list(cells.NO_VALUE), "")
    digits = head.map(lambda text: any(map(str.isdigit, text)))
    numeric = (digits | (head == "")).iloc[1:].all() & (digits.sum() > 5)
    return not digits.iloc[0][numeric].any() and (head.iloc[0][numeric] != "").sum() > 1


def _ends_with_totals(chunk: pd.DataFrame) -> bool:
    """Whether the last row starts with a word such as Total, which no other row has there."""
    last = chunk.iloc[-1].dropna()
    word = cells.name_of(last.iloc[0]).removesuffix(":")
    return len(chunk) > 5 and word in _TOTALS and (chunk[last.index[0]] == last.iloc[0]).sum() == 1


def _from_polars(column: Any) -> pd.Series:
    """Polars' own conversion needs pyarrow."""
    is_category = type(column.dtype).__name__ in ("Categorical", "Enum")
    return pd.Series(column.to_numpy(), dtype="category" if is_category else None)
