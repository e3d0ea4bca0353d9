"""Finding the header among the first rows of a sheet or a delimited file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import median_high
from typing import Any

from paring.data.cells import NO_VALUE
from paring.data.chunks import Row, check_columns
from paring.data.columns import USUAL_NAMES, as_names, unnamed_column
from paring.errors import InputError

_MOST_ROWS_ABOVE = 30
_MOST_ROWS_SET_APART = 3  # by a blank line alone, though they are as wide as the header
_MOST_WORDS_IN_A_NAME = 5
_COMMENT = re.compile(r"#+(?: |$)|```\w*$|sep=.?$")
_VALUE = re.compile(r"[-+(]?[$\u20ac\u00a3]?\.?\d[\d.,:/ etz+%)-]*|true|false")


@dataclass(frozen=True)
class FileOptions:
    """What the user says of a file. `expected` are the columns that are asked for, by which a header is known."""

    encoding: str | None = None
    no_header: bool = False
    expected: tuple[str, ...] = ()

    def expecting(self, *asked: str | Sequence[str] | None) -> "FileOptions":
        names = [name for some in asked if some for name in as_names(some)]
        return replace(self, expected=(*self.expected, *names))

    def count_known(self, row: Row) -> int:
        """How many of its cells name a column that is asked for, or that Paring picks by itself."""
        return len(self._known & set(map(_plain, row)))

    @cached_property
    def _known(self) -> frozenset[str]:
        # A number asks for a column by its place.
        return USUAL_NAMES | {_plain(name) for name in self.expected if len(name) > 2 or not name.isdigit()}


def count_filled(row: Row) -> int:
    return sum(_plain(cell) != "" for cell in row)


def find_header(rows: list[Row], options: FileOptions) -> int | None:
    """The header's place among the rows, of which some are filled; None if it could be either of two.

    It is the first filled row, unless that is plainly a title or a note.
    """
    places = [place for place, row in enumerate(rows) if count_filled(row)]
    first, top = places[0], places[:_MOST_ROWS_ABOVE]
    filled = {place: count_filled(rows[place]) for place in places}

    def has_only_notes_above(header: int) -> bool:
        above = [place for place in top if place < header]
        if above and not _could_be_names(rows[header]) and options.count_known(rows[header]) < 2:
            return False
        set_apart = header - 1 not in filled and filled[first] <= 2 and len(above) <= _MOST_ROWS_SET_APART
        return set_apart or all(filled[place] < filled[header] or _is_comment(rows[place]) for place in above)

    named = [place for place in top if options.count_known(rows[place]) and has_only_notes_above(place)]
    if named:
        return max(named, key=lambda place: options.count_known(rows[place]))

    usual = median_high(filled[place] for place in places[len(places) // 2 :])
    wide = next((place for place in top if filled[place] >= usual and not _is_comment(rows[place])), first)
    above = [rows[place] for place in top if place < wide]
    if not above or all(map(_is_comment, above)):
        return wide
    if _reach(rows[first]) >= _reach(rows[wide]) and wide - 1 in filled and filled[first] * 2 >= usual:
        return first  # it leaves a column without a name, as pandas does its index
    if _names_values(rows[wide], rows[wide + 1 :]):
        return wide
    if filled[first] > 1 and wide - 1 in filled:
        return first
    if not _could_be_names(rows[wide]):
        return wide if filled[wide] > 2 and len(rows[first]) > 1 and filled[first] == 1 else first
    if wide - 1 not in filled or len(above) > 1 or (filled[wide] > 2 and len(rows[first]) > 1):
        return wide
    return None


def unclear_header(rows: list[Row]) -> InputError:
    first = next(cell for row in rows for cell in row if _plain(cell))
    return InputError(
        f"it starts with {str(first)[:40]!r}, which could be a title or the name of a column. Remove that line if it "
        "is a title, name the column with --text-column, or give --no-header"
    )


def column_names(header: Row, below: list[Row], width: int, options: FileOptions) -> list[str]:
    """`width` names from the header, which must not look like one of the rows `below`."""
    check_columns(width)
    if not options.count_known(header) and _is_data(header, below):
        start = ", ".join(map(str, header[:4]))[:60]
        raise InputError(f"it seems to have no header, as it starts with {start!r}. Give --no-header, or add one")
    names: dict[str, None] = {}
    for place in range(width):
        name = (str(header[place]).strip() if place < len(header) else "") or unnamed_column(place)
        if name in names:
            raise InputError(f"two columns are named {name[:40]!r}. Rename one, or give --no-header if that is a row")
        names[name] = None
    return list(names)


def numbered_columns(width: int) -> list[str]:
    check_columns(width)
    return [unnamed_column(place) for place in range(width)]


def _plain(cell: Any) -> str:
    return str(cell)[:200].strip().casefold()


def _reach(row: Row) -> int:
    return max(place for place, cell in enumerate(row) if _plain(cell))


def _is_comment(row: Row) -> bool:
    """A lone # is the name of a column of row numbers, if others follow."""
    start = _plain(row[0])
    return bool(_COMMENT.match(start)) and (start != "#" or count_filled(row) == 1)


def _is_value(cell: Any) -> bool:
    """A number, a date or a truth value."""
    return bool(_VALUE.fullmatch(_plain(cell)))


def _column(rows: list[Row], place: int) -> list[str]:
    return [cell for row in rows if place < len(row) and (cell := _plain(row[place])) not in NO_VALUE]


def _holds_values(rows: list[Row], place: int) -> bool:
    column = _column(rows, place)
    return sum(map(_is_value, column)) > 0.8 * len(column)


def _could_be_names(row: Row) -> bool:
    return not any(_is_value(cell) or len(str(cell).split()) > _MOST_WORDS_IN_A_NAME for cell in row)


def _names_values(row: Row, below: list[Row]) -> bool:
    """Whether the row has a word above a column of numbers or dates."""
    words = (place for place, cell in enumerate(row) if _plain(cell) not in NO_VALUE and not _is_value(cell))
    return any(_holds_values(below, place) for place in words)


def _is_data(row: Row, below: list[Row]) -> bool:
    """Whether the row has numbers above numbers, or a cell that its column repeats, and no word above numbers."""
    names = [name for cell in row if (name := _plain(cell))]
    if names == [str(place) for place in range(len(names))] or _names_values(row, below):
        return False  # pandas numbers the columns that have no names
    has_prose = any(" " in name for name in names)
    values = [_plain(cell) for place, cell in enumerate(row) if _is_value(cell) and _holds_values(below, place)]
    if values and (has_prose or not _is_series(values)):
        return True
    repeats = (_column(below, place).count(_plain(cell)) for place, cell in enumerate(row) if not _is_value(cell))
    return max(repeats, default=0) >= (1 if has_prose else 3)


def _is_series(names: list[str]) -> bool:
    """Years, months or wavelengths in their order may well name columns."""
    if len(names) < 2 or (len(names) < 4 and min(map(len, names)) < 4):
        return False
    return all((len(before), before) < (len(after), after) for before, after in pairwise(names))
