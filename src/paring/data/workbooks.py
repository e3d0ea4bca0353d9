"""Excel workbooks."""

import zipfile
from collections.abc import Iterator
from typing import IO, Any

from paring.data import limits
from paring.data.chunks import Chunk, Row, check_columns, in_chunks, in_groups
from paring.data.header import FileOptions, column_names, count_filled, find_header, numbered_columns, unclear_header
from paring.data.lines import check_size
from paring.errors import InputError

_MOST_CELLS_IN_A_NOTE = 10
_HEAD_ROWS = 100


def read_workbook(file: IO[bytes], options: FileOptions) -> Iterator[Chunk]:
    rows = _chosen_sheet(file)
    if not rows:
        return
    width = max(map(len, rows))
    head = [row + [""] * (width - len(row)) for row in rows[:_HEAD_ROWS]]
    if options.no_header:
        start, names = 0, numbered_columns(width)
    elif (header := find_header(head, options)) is None:
        raise unclear_header(head)
    else:
        start, names = header + 1, column_names(head[header], head[header + 1 :], width, options)
    yield from in_chunks(in_groups(row + [""] * (width - len(row)) for row in rows[start:]), names)


def _chosen_sheet(file: IO[bytes]) -> list[Row]:
    """The first visible sheet that holds more than a note; or else the fullest."""
    import openpyxl

    with zipfile.ZipFile(file) as archive:
        check_size(sum(part.file_size for part in archive.infolist()), limits.LARGEST_WORKBOOK)
    book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    fullest: list[Row] = []
    most_cells = 0
    for sheet in book.worksheets:
        if sheet.sheet_state == "visible":
            rows = _rows(sheet)
            if (cells := sum(len(row) - row.count("") for row in rows)) > most_cells:
                fullest, most_cells = rows, cells
            if cells > _MOST_CELLS_IN_A_NOTE:
                break
    return fullest


def _rows(sheet: Any) -> list[Row]:
    """From the first filled row to the last, each without the empty cells at its end."""
    sheet.reset_dimensions()  # the size that a sheet states is often wrong
    rows: list[Row] = []
    width = 1
    for values in sheet.iter_rows(values_only=True):
        row = ["" if value is None else value for value in values]
        while row and row[-1] == "":
            row.pop()
        if rows or count_filled(row):
            rows.append(row)
        check_columns(width := max(width, len(row)))
        if len(rows) * width > limits.MOST_SHEET_CELLS and (row or len(rows) > limits.MOST_LINES_WITHOUT_A_ROW):
            raise InputError(
                f"its sheet spans more than the limit of {limits.MOST_SHEET_CELLS:,} cells. Save it as CSV"
            )
    while rows and not rows[-1]:
        rows.pop()
    return rows
