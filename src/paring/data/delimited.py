"""CSV and TSV. The quote is always `"`, and the separator is the one in the header."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice

from paring.data import limits
from paring.data.chunks import GROUP_ROWS, Chunk, Row, in_chunks, in_groups
from paring.data.header import FileOptions, column_names, count_filled, find_header, numbered_columns, unclear_header
from paring.data.lines import Lines
from paring.errors import InputError

_ONE_COLUMN = "\uffff"  # as a separator: Unicode keeps it out of text
_WHOLE_ROWS_THAT_TELL = 20
_LINE_END = re.compile(r"\r\n?|\n")


def read_delimited(lines: Lines, options: FileOptions, usual_separator: str) -> Iterator[Chunk]:
    """A header without a separator makes a single column, whatever punctuation its texts hold."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.LONGEST_LINE))
    separators = dict.fromkeys([usual_separator, ",", "\t", ";", "|"])
    heads = {separator: _split_head(lines.head, separator) for separator in [*separators, _ONE_COLUMN]}
    if not any(map(count_filled, heads[_ONE_COLUMN])):
        if any(line.strip() for line in lines):
            raise InputError(f"its first {len(lines.head)} lines are blank. Remove them")
        return
    separator, start = _without_header(heads) if options.no_header else _with_header(heads, options)
    first, *below = heads[separator][start:]
    spaced = len(first) > 1 and all(cell.startswith(" ") for cell in first[1:] if cell)
    if spaced and any(first[1:]):
        first, *below = _split_head(lines.head, separator, spaced)[start:]
    else:
        spaced = False
    if options.no_header:
        names = numbered_columns(max(len(first), _usual_width(below)))
    else:
        names = column_names(first, below, _width(first, below), options)
        start += 1
    groups = _tab_groups(lines, len(names)) if separator == "\t" else _quoted_groups(lines, separator, spaced)
    yield from in_chunks(_fitted(groups, start, len(names)), names, lines)


def _split_head(head: list[str], separator: str, spaced: bool = False) -> list[Row]:
    rows = csv.reader(head, delimiter=separator, skipinitialspace=spaced)
    return [row[: limits.MOST_FILE_COLUMNS + 1] for row in rows]


def _with_header(heads: dict[str, list[Row]], options: FileOptions) -> tuple[str, int]:
    """The separator, and the header's place among the rows."""
    tables, is_unclear = [], False
    for separator, rows in heads.items():
        if not any(len(row) > 1 and count_filled(row) for row in rows):
            continue
        place = find_header(rows, options)
        if place is None:
            is_unclear |= _splits_evenly(rows[1:])
        elif len(header := rows[place]) > 1:
            has_title = any(map(count_filled, rows[:place]))
            if not has_title or options.count_known(header) or not _is_punctuation(rows[place:], separator):
                fitting = sum(len(row) == len(header) for row in rows[place:])
                tables.append(((options.count_known(header), fitting), separator, place))
    single = heads[_ONE_COLUMN]
    place = find_header(single, options) or 0
    if tables and (best := max(tables, key=lambda table: table[0]))[0][0] >= options.count_known(single[place]):
        return best[1:]
    if is_unclear:
        raise unclear_header(single)
    # Where every row has more cells than the header, it lacks a name. Those rows are then refused.
    for separator in (",", "\t"):
        if _splits_evenly(heads[separator][place + 1 :]):
            return separator, place
    return _ONE_COLUMN, place


def _without_header(heads: dict[str, list[Row]]) -> tuple[str, int]:
    for separator, rows in heads.items():
        filled = [row for row in rows if count_filled(row)]
        is_even = bool(filled) and 1 < len(filled[0]) == _usual_width(filled)
        if is_even and not _is_punctuation(filled, separator):
            return separator, rows.index(filled[0])
    return _ONE_COLUMN, next(place for place, row in enumerate(heads[_ONE_COLUMN]) if count_filled(row))


def _usual_width(rows: list[Row]) -> int:
    widths = Counter(len(row) for row in rows if row)
    return max(widths, key=widths.__getitem__, default=0)


def _splits_evenly(rows: list[Row]) -> bool:
    """Whether all rows have the same number of cells, and none follows a space as it would in a sentence."""
    filled = [row for row in rows if count_filled(row)]
    is_even = len(filled) > 1 and len({len(row) for row in filled}) == 1 and len(filled[0]) > 1
    return is_even and not any(row[1].startswith(" ") for row in filled)


def _is_punctuation(rows: list[Row], separator: str) -> bool:
    """Whether many rows aren't split at all, or are split as sentences are: before a space, with no number after it."""
    filled = [row for row in rows if count_filled(row)]
    split = [row for row in filled if len(row) > 1]
    if len(split) < 0.8 * len(filled):
        return True
    in_sentences = sum(all(cell.startswith(" ") and not cell[1:2].isdigit() for cell in row[1:]) for row in split)
    return separator != "\t" and in_sentences > len(split) / 2


def _width(header: Row, below: list[Row]) -> int:
    """The header's, and one more if the rows end with a separator."""
    usual = _usual_width(below)
    ends_with_separator = usual == len(header) + 1 and not any(row[-1] for row in below if len(row) == usual)
    return usual if ends_with_separator else len(header)


def _count_lines(rows: list[Row]) -> int:
    return len(rows) + sum(len(_LINE_END.findall(cell)) for row in rows for cell in row)


def _quoted_groups(lines: Iterable[str], separator: str, spaced: bool) -> Iterator[tuple[int, list[Row]]]:
    """A few rows at a time, after the number of their first line."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        while True:
            number, group = reader.line_num + 1, list[Row]()
            group += islice(reader, GROUP_ROWS)  # which keeps the rows before a bad one
            if not group:
                return
            yield number, group
    except csv.Error as error:
        number += _count_lines(group)
        if "limit" in str(error):
            raise InputError(
                f"a cell that starts on line {number:,} is over the limit of {limits.LONGEST_LINE:,} characters. "
                "Close its quote, or split it"
            ) from error
        raise InputError(
            f"the row on line {number:,} has a quote that isn't closed at the end of its cell. "
            'Put the whole cell in quotes, and write each " inside it as ""'
        ) from error


def _tab_groups(lines: Iterable[str], width: int) -> Iterator[tuple[int, list[Row]]]:
    """As `_quoted_groups`."""
    number = 1
    for group in in_groups(_tab_rows(lines, width)):
        yield number, [row for row, _ in group]
        number += sum(count for _, count in group)


def _tab_rows(lines: Iterable[str], width: int) -> Iterator[tuple[Row, int]]:
    """Each row, and how many lines it takes.

    Many programs write TSV without any quoting. So a quote is text unless it encloses a cell as in CSV, and quotes
    don't join lines that are each a whole row.
    """
    unread, returned = iter(lines), deque[str]()
    taken: list[str] = []

    def are_whole_rows() -> bool:
        return width > 1 and len(taken) > 1 and all(line.count("\t") == width - 1 for line in taken if line.strip())

    def lines_of_row() -> Iterator[str]:
        yield taken[0]
        while line := returned.popleft() if returned else next(unread, ""):
            taken.append(line)
            if len(taken) == _WHOLE_ROWS_THAT_TELL and are_whole_rows():
                return
            yield line

    while line := returned.popleft() if returned else next(unread, ""):
        if line.startswith('"') or '\t"' in line:
            taken[:] = [line]
            try:
                row = next(csv.reader(lines_of_row(), delimiter="\t", strict=True))
            except csv.Error:
                row = []
            lost_cells = len(row) < width == line.count("\t") + 1
            if row and not lost_cells and not are_whole_rows():
                yield row, len(taken)
                continue
            returned.extendleft(reversed(taken[1:]))
        text = line.rstrip("\r\n")
        yield text.split("\t") if text else [], 1


def _fitted(groups: Iterable[tuple[int, list[Row]]], skipped: int, width: int) -> Iterator[list[Row]]:
    """The rows after the first `skipped`, each with `width` cells or none."""
    for number, group in groups:
        if skipped:
            number += _count_lines(group[:skipped])
            group, skipped = group[skipped:], max(0, skipped - len(group))
        widths = set(map(len, group))
        if widths == {width} and width > 1:
            yield group
            continue
        for place, row in enumerate(group if max(widths, default=0) > width else ()):
            if len(row) > width and any(row):
                raise InputError(
                    f"line {number + _count_lines(group[:place]):,} has {len(row):,} cells, and the file has {width:,} "
                    f"column{'s' * (width > 1)}. Put a cell that holds the separator in double quotes, and name every "
                    "column in the header"
                )
        yield [_padded(row, width) for row in group]


def _padded(row: Row, width: int) -> Row:
    """A short row ends in empty cells. The fence of a code block that the table was copied from is a blank line."""
    if not row or (len(row) == 1 and (row[0].isspace() or row[0] == "```")):
        return []
    return row if len(row) == width else row[:width] + [""] * (width - len(row))
