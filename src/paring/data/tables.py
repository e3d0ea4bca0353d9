"""A file, a pandas or Polars frame or an array, as a table that is read in chunks."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from paring.data import cells, columns, limits
from paring.data.chunks import CHUNK_ROWS, Chunk
from paring.data.files import AS_USUAL, read_every_row
from paring.data.header import FileOptions
from paring.data.preview import preview
from paring.errors import InputError

_TOTALS = ("total", "totals", "grand total", "sum")


@dataclass(frozen=True)
class Table:
    """A path or a frame. Columns without names are taken by position."""

    content: Any
    origin: str
    named: bool
    options: FileOptions = AS_USUAL
    first_row: int = 0  # its number, if the frame is a piece of a longer table

    @classmethod
    def of(cls, data: Any, origin: str = "the data", options: FileOptions = AS_USUAL) -> "Table":
        if isinstance(data, Table):
            return data
        if isinstance(data, str | os.PathLike):
            return cls(Path(data), Path(data).name, True, options)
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
        """A few thousand rows at a time, indexed by their numbers from 0. A file's empty rows are left out."""
        return (rows for _, _, rows in self._chunks() if len(rows))

    def pieces(self) -> Iterator[tuple[Chunk, NDArray[np.bool_], "Table"]]:
        """Every row, in chunks. With each, which of its rows aren't empty rows of a file, and those as a table."""
        for chunk, filled, rows in self._chunks():
            yield chunk, filled, replace(self, content=rows, first_row=rows.index.start)  # type: ignore[attr-defined]

    def _chunks(self) -> Iterator[tuple[Chunk, NDArray[np.bool_], pd.DataFrame]]:
        is_file, start = isinstance(self.content, Path), self.first_row
        for chunk in read_every_row(self.content, self.options) if is_file else map(Chunk.of, self._slices()):
            chunk = replace(chunk, cells=chunk.cells.set_axis(self._names(chunk.cells), axis=1))
            filled = chunk.is_filled() if is_file else np.ones(len(chunk.cells), bool)
            rows = chunk.cells if filled.all() else chunk.cells[filled]
            if is_file and len(rows):
                if not start and _opens_with_units(rows):
                    raise InputError(f"The row below the header of {self.origin} holds units or notes. Remove it.")
                if _ends_with_totals(rows):
                    raise InputError(f"The last row of {self.origin} holds totals. Remove it.")
            yield chunk, filled, rows.set_axis(pd.RangeIndex(start, start + len(rows)))
            start += len(rows)
        if not start:
            raise InputError(f"There are no rows in {self.origin}.")

    def _slices(self) -> Iterator[pd.DataFrame]:
        for start in range(0, len(self.content), CHUNK_ROWS):
            if is_polars(self.content):
                piece = self.content[start : start + CHUNK_ROWS]
                yield pd.DataFrame({column.name: _from_polars(column) for column in piece})
            else:
                yield self.content.iloc[start : start + CHUNK_ROWS]

    def _names(self, chunk: pd.DataFrame) -> pd.Index:
        names = pd.Index([str(name) for name in chunk.columns] if self.named else unnamed(chunk.shape[1]))
        if len(names) > limits.MOST_TABLE_COLUMNS:
            raise InputError(
                f"A table can have {limits.MOST_TABLE_COLUMNS:,} columns; {self.origin} has {len(names):,}. "
                "Bring it under that limit."
            )
        if names.has_duplicates:
            raise InputError(f"Two columns of {self.origin} are named {names[names.duplicated()][0]!r}.")
        return names

    def select(self, chunk: pd.DataFrame, needed: list[str], order: list[str]) -> pd.DataFrame:
        """The `needed` columns of a chunk, under those names. A table without names has its columns in `order`."""
        preview(self.origin, chosen := self._select(chunk, needed, order), {"features": needed})
        return chosen

    def _select(self, chunk: pd.DataFrame, needed: list[str], order: list[str]) -> pd.DataFrame:
        has_names = set(needed) <= set(chunk.columns)
        by_place = self.options.no_header and (chunk.shape[1] == len(order) or not has_names)
        if by_place or not self.named or (order == unnamed(len(order)) and not has_names):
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
    words = 0
    for column in chunk.head(20).to_numpy(object).T:
        texts = [text if (text := cells.name_of(cell)) not in cells.NO_VALUE else "" for cell in column]
        digits = [any(map(str.isdigit, text)) for text in texts]
        if sum(digits) > 5 and all(digit or not text for digit, text in zip(digits[1:], texts[1:], strict=True)):
            if digits[0]:
                return False
            words += texts[0] != ""
    return words > 1


def _ends_with_totals(chunk: pd.DataFrame) -> bool:
    """Whether the last row starts with a word such as Total, which no other row has there."""
    last = chunk.iloc[-1].dropna()
    word = cells.name_of(last.iloc[0]).removesuffix(":")
    return len(chunk) > 5 and word in _TOTALS and (chunk[last.index[0]] == last.iloc[0]).sum() == 1


def _from_polars(column: Any) -> pd.Series:
    """Polars' own conversion needs pyarrow."""
    is_category = type(column.dtype).__name__ in ("Categorical", "Enum")
    return pd.Series(column.to_numpy(), dtype="category" if is_category else None)
