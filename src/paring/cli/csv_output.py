"""Predictions as CSV on standard output."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
from numpy.typing import NDArray

if TYPE_CHECKING:
    from paring.serve.results import Predictions

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NUMBER = re.compile(r"[+-][\d.,]*(?:[eE][+-]?\d+)?")


class _Lines(list[str]):
    """What a CSV writer writes, a row at a time and without its line end."""

    def write(self, line: str) -> None:
        self.append(line[:-2])


def write_csv(chunks: Iterable["Predictions"]) -> None:
    """A line for each input row: empty cells where it held no input, and a blank line where it was one."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    for index, results in enumerate(chunks):
        if index == 0:
            sys.stdout.write(_as_csv([[*results.answers, *results.kept]])[0] + "\n")
        lines, part = _answer_lines(results.answers), results.part
        if not part.has_input.all():
            spread = np.full(len(part.has_input), "," * (len(results.answers) - 1) or '""', object)
            spread[part.has_input] = lines
            lines = spread.tolist()
        if results.kept:
            kept = _as_csv(zip([""] * len(lines), *map(_cells, results.kept.values()), strict=True))
            lines = [answer + cells for answer, cells in zip(lines, kept, strict=True)]
        for row in np.flatnonzero(part.is_blank):
            lines[row] = ""
        sys.stdout.write("\n".join([*lines, ""]))


def _answer_lines(columns: dict[str, NDArray[Any]]) -> list[str]:
    if all(column.dtype.kind == "f" for column in columns.values()):
        return _numbers(np.stack(list(columns.values()), 1))
    return _as_csv(zip(*map(_cells, columns.values()), strict=True))


def _as_csv(rows: Iterable[Iterable[str]]) -> list[str]:
    lines = _Lines()
    csv.writer(lines).writerows(rows)
    return lines


def _numbers(rows: NDArray[Any]) -> list[str]:
    """Each row's, between commas. Python's own formatting would take half as long as an embedder does."""
    text = orjson.dumps(np.ascontiguousarray(rows), option=orjson.OPT_SERIALIZE_NUMPY).decode()
    return text[2:-2].replace("null", "nan").split("],[") if len(rows) else []


def _cells(column: NDArray[Any]) -> list[str]:
    if column.dtype != object:
        return _numbers(column[:, None])
    texts = [cell if type(cell) is str else _as_text(cell) for cell in column.tolist()]
    # A spreadsheet would run such a cell as a formula. A signed number, such as -1, is no danger.
    return [
        f"'{text}" if text.startswith(_FORMULA_STARTS) and not _SIGNED_NUMBER.fullmatch(text) else text
        for text in texts
    ]


def _as_text(cell: Any) -> str:
    if isinstance(cell, dict | list | np.ndarray):
        return json.dumps(cell.tolist() if isinstance(cell, np.ndarray) else cell, ensure_ascii=False, default=str)
    return "" if cell is None else str(cell)
