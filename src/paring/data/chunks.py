"""The rows of a file, gathered into data frames of a bounded size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from paring.data import limits
from paring.data.lines import Lines
from paring.errors import InputError

CHUNK_ROWS = 8192
GROUP_ROWS = 32  # rows pass through Python this many at a time, since one at a time is twice as slow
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
            f"it has more columns than the limit of {limits.MOST_FILE_COLUMNS:,}. Keep those that you need"
        )


def rows_in_chunk(columns: int) -> int:
    return min(CHUNK_ROWS, _CHUNK_CELLS // max(columns, 1))


def in_groups(rows: Iterable[T], size: int = GROUP_ROWS) -> Iterator[list[T]]:
    unread = iter(rows)
    while group := list(islice(unread, size)):
        yield group


def in_batches(groups: Iterable[list[T]], most: int, lines: Lines | None) -> Iterator[Iterator[list[T]]]:
    """The groups for each chunk: `most` rows, or fewer where the `lines` that they come from are long."""
    unread = iter(groups)

    def batch(group: list[T] | None) -> Iterator[list[T]]:
        rows, start = 0, lines.characters if lines else 0
        while group is not None:
            yield group
            rows += len(group)
            if lines:
                lines.note_row()
            if rows + GROUP_ROWS > most or (lines and lines.characters > start + _CHUNK_CHARACTERS):
                return
            group = next(unread, None)

    return map(batch, unread)


def in_chunks(groups: Iterable[list[Row]], names: list[str], lines: Lines | None = None) -> Iterator[Chunk]:
    """Each row has a cell for each name, or is a blank line."""
    width = len(names)
    for batch in in_batches(_without_empty_end(groups), rows_in_chunk(width), lines):
        flat: Row = []
        blank_rows: list[int] = []
        for group in batch:
            if not all(group):
                blank_rows += [place for place, row in enumerate(group, len(flat) // width) if not row]
                group = [row or [""] * width for row in group]
            flat += chain.from_iterable(group)
        cells = np.fromiter(flat, object, len(flat)).reshape(-1, width)
        if not all(flat):
            cells[cells == ""] = None
        is_blank = np.zeros(len(cells), bool)
        is_blank[blank_rows] = True
        yield Chunk(pd.DataFrame(cells, columns=names, dtype=object, copy=False), is_blank)


def _without_empty_end(groups: Iterable[list[Row]]) -> Iterator[list[Row]]:
    """Blank lines and bare separators below the last row are no rows."""
    waiting: list[int] = []  # the widths of empty rows, until a filled one follows
    for group in groups:
        end = len(group)
        while end and _is_empty(group[end - 1]):
            end -= 1
        if end:
            if waiting:
                yield from in_groups([""] * width for width in waiting)
                waiting = []
            yield group[:end]
        waiting += map(len, group[end:])


def _is_empty(row: Row) -> bool:
    """A lone empty cell is no bare separator: it was written as two quotes, for a missing value."""
    return len(row) != 1 and row.count("") == len(row)
