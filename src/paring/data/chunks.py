"""The rows of a file, gathered into data frames of a bounded size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from paring.data import limits
from paring.data.lines import Lines
from paring.errors import InputError

CHUNK_ROWS = 8192
_CHUNK_CELLS = 4_000_000
_CHUNK_CHARACTERS = 8_000_000

Row = list[Any]  # "" is an empty cell, and a blank line has no cells at all
T = TypeVar("T")


@dataclass(frozen=True)
class Chunk:
    """Some rows of a file. A blank line is among them, as a row of missing cells."""

    cells: pd.DataFrame
    is_blank: NDArray[np.bool_]

    @classmethod
    def of(cls, cells: pd.DataFrame) -> "Chunk":
        return cls(cells, np.zeros(len(cells), bool))

    def is_filled(self) -> NDArray[np.bool_]:
        """For each row, whether any cell holds something."""
        if self.cells.size and (filled := self.cells.iloc[:, 0].notna().to_numpy()).all():
            return filled
        return self.cells.notna().any(axis=1).to_numpy(bool)

    def filled_rows(self) -> pd.DataFrame:
        filled = self.is_filled()
        return self.cells if filled.all() else self.cells[filled]


def check_columns(count: int) -> None:
    if count > limits.MOST_FILE_COLUMNS:
        raise InputError(
            f"it has {count:,} columns, over the limit of {limits.MOST_FILE_COLUMNS:,}. Keep those that you need"
        )


def check_empty_rows(count: int) -> None:
    if count > limits.MOST_EMPTY_ROWS:
        raise InputError(f"it has more empty rows on end than the limit of {limits.MOST_EMPTY_ROWS:,}. Remove them")


def rows_in_chunk(columns: int) -> int:
    return min(CHUNK_ROWS, _CHUNK_CELLS // max(columns, 1))


def in_batches(rows: Iterable[T], most: int, lines: Lines | None) -> Iterator[list[T]]:
    """`most` rows at a time, or fewer where the `lines` that they come from are long."""
    batch: list[T] = []
    end = _CHUNK_CHARACTERS
    for row in rows:
        batch.append(row)
        if len(batch) == most or (lines and lines.characters > end):
            yield batch
            batch = []
            end = _CHUNK_CHARACTERS + (lines.characters if lines else 0)
    if batch:
        yield batch


def without_empty_end(rows: Iterable[Row]) -> Iterator[Row]:
    """Blank lines and bare separators below the last row are no rows."""
    waiting: list[int] = []
    for row in rows:
        if not row or (row[0] == "" and row.count("") == len(row) > 1):
            waiting.append(len(row))
            check_empty_rows(len(waiting))
            continue
        if waiting:
            yield from ([""] * width for width in waiting)
            waiting = []
        yield row


def in_chunks(rows: Iterable[Row], names: list[str], lines: Lines | None = None) -> Iterator[Chunk]:
    """Each row has a cell for each name, or is a blank line."""
    empty = [""] * len(names)
    for batch in in_batches(without_empty_end(rows), rows_in_chunk(len(names)), lines):
        is_blank = np.fromiter(map(len, batch), int, len(batch)) == 0
        whole = [row or empty for row in batch] if is_blank.any() else batch
        cells = np.fromiter(chain.from_iterable(whole), object, len(batch) * len(names))
        cells[cells == ""] = None
        yield Chunk(pd.DataFrame(cells.reshape(len(batch), -1), columns=names, dtype=object, copy=False), is_blank)
