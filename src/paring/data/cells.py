"""A table's cells as people type them, to numbers, days and category names."""

import re
import unicodedata
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from paring.errors import InputError

Floats = NDArray[np.float64]

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "?"})
# These can be the names of categories, but not numbers or dates.
NO_VALUE = MISSING | {"none", "-", "--", "\u2013", "\u2014", ".", "#div/0!", "#value!", "#num!", "#ref!"}

_DECORATION = re.compile(r"[\s'\u2019%$\u20ac\u00a3\u00a5\u20b9]|^(?:usd|eur|gbp|chf)|(?:usd|eur|gbp|chf)$")
# Between digits, only a space or an apostrophe before a group of three is decoration: 5'11 is no 511.
_BETWEEN_DIGITS = re.compile(r"\d(?![\s'\u2019]\d{3}(?!\d))[\s'\u2019%$\u20ac\u00a3\u00a5\u20b9]+\d")
_NUMBER = (
    r"[+-]?(?:[1-9]\d{{0,2}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}}|\d+|(?=[{mark}]\d))(?:[{mark}]\d*)?(?:e[+-]?\d+)?"
)
_WITH_POINT = re.compile(_NUMBER.format(group=",", mark=".") + "|[+-]?inf(?:inity)?")
_WITH_COMMA = re.compile(_NUMBER.format(group=".", mark=","))
_PLAIN_DECIMAL = re.compile(r"-?\d+\.\d+")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([./-]) ?(\d{1,2})\2 ?(?:\d{4}|\d{2})(?![\d./-])")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_DATE = re.compile(
    rf"\d{{4}}[./-]\d{{1,2}}[./-]\d{{1,2}}|\d{{4}}-\d\d$|{_DAY_AND_MONTH.pattern}"
    rf"|(?:[a-z]+,? )?(?:{_DAY}[ /-]{_MONTH}|{_MONTH}[ /-]{_DAY}),?[ /-]\d{{2,4}}|{_MONTH}[ -]\d{{4}}$"
)
_WHOLE = re.compile(r"(-?\d+)[.,]00?")  # three zeros could be thousands
_ROWS_THAT_TELL = 100


@dataclass(frozen=True)
class Spelling:
    """How a table means 1,234 and 01/02/2024. None where nothing has told."""

    decimal_comma: bool | None = None
    day_first: bool | None = None

    def seen_in(self, table: pd.DataFrame) -> "Spelling":
        """What the table's own cells show, and else what was known before."""
        commas = days_first = 0
        for name in table.columns[~table.dtypes.map(_is_typed).to_numpy(bool)]:
            head = [cell for cell in table[name].iloc[:_ROWS_THAT_TELL].tolist() if isinstance(cell, str)]
            commas += _decimal_commas(set(head))
            if any(_DAY_AND_MONTH.match(cell.strip()) for cell in head):
                texts = {cell for cell in table[name].tolist() if isinstance(cell, str)}
                days_first += sum(_day_first(name_of(text)) for text in texts)
        return Spelling(commas > 0 if commas else self.decimal_comma, days_first > 0 if days_first else self.day_first)


def name_of(cell: Any) -> str:
    """One spelling for a category: "Yes. " is "yes", and 3.0 is "3"."""
    text = " ".join(unicodedata.normalize("NFKC", str(cell)).casefold().split())
    text = text[:-1] if text.endswith(".") and text[-2:-1].isalpha() else text
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def names(cells: pd.Series) -> NDArray[Any]:
    """Each cell's category; the empty name where it is missing."""
    return _by_value(cells, lambda texts: ["" if text in MISSING else text for text in texts], "", object)


def numbers(cells: pd.Series, spelling: Spelling) -> Floats:
    """NaN where a cell is missing or no number."""
    if cells.dtype.kind == "M":
        return np.full(len(cells), np.nan)
    if cells.dtype.kind == "m":
        return cells.to_numpy() / np.timedelta64(1, "D")
    if cells.dtype.kind in "biuf":
        return cells.to_numpy(np.float64, na_value=np.nan)
    typed = np.asarray(cells, object)
    # Python alone takes 2020_01 for a number.
    if not spelling.decimal_comma and "_" not in "".join(map(str, typed[:_ROWS_THAT_TELL])):
        try:
            return typed.astype(np.float64)
        except (TypeError, ValueError, OverflowError):
            pass
    return _by_value(cells, lambda texts: [_number(text, spelling, cells.name) for text in texts], np.nan, float)


def days(cells: pd.Series, spelling: Spelling) -> Floats:
    """Days since 1970, in UTC where a zone is given. NaN where a cell is missing or no date."""

    def since_1970(moments: Any) -> Floats:
        return np.asarray((moments - pd.Timestamp(0, tz="UTC").as_unit("s")) / pd.Timedelta(days=1), np.float64)

    def read(texts: list[str]) -> Floats:
        dates = [_year_first(text, spelling, cells.name).upper() if _DATE.match(text) else None for text in texts]
        with warnings.catch_warnings(action="ignore"):  # of zones that it doesn't know by name
            return since_1970(pd.to_datetime(pd.Series(dates, dtype=object), format="mixed", errors="coerce", utc=True))

    return (
        since_1970(pd.to_datetime(cells, utc=True))
        if cells.dtype.kind == "M"
        else _by_value(cells, read, np.nan, float)
    )


def look_like_dates(texts: list[str]) -> bool:
    return sum(bool(_DATE.match(text)) for text in texts) > len(texts) / 2


def unread(cells: pd.Series, values: Floats) -> pd.Series:
    """The names of the cells that hold something, and yet gave no value."""
    gaps = cells[np.isnan(values)]
    found = pd.Series(names(gaps), gaps.index, object)
    return found[~found.isin(NO_VALUE)]


def _is_typed(dtype: Any) -> bool:
    return dtype.kind in "biufmM"


def _by_value(cells: pd.Series, read: Callable[[list[str]], Any], missing: Any, dtype: type) -> NDArray[Any]:
    """Each distinct cell is read once."""
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError:  # lists or dicts, as JSON has them
        codes, distinct = pd.factorize(cells.map(str, na_action="ignore"))
    return np.array([*read([name_of(cell) for cell in distinct.tolist()]), missing], dtype)[codes]


def _bare(text: str) -> str:
    """Without currency, percent sign and grouping spaces, and with any minus in front."""
    if _BETWEEN_DIGITS.search(text):
        return text
    text = _DECORATION.sub("", text.casefold()).replace("\u2212", "-")
    if text.startswith("(") and text.endswith(")"):
        return f"-{text[1:-1]}"
    return f"-{text[:-1]}" if text.endswith("-") else text


def _decimal_commas(column: set[str]) -> int:
    """The cells that speak for a decimal comma, less those that speak for a point."""
    marked = [cell for cell in column if "," in cell or "." in cell]
    if all(map(_PLAIN_DECIMAL.fullmatch, marked)) and (certain := sum(cell[-4:-3] != "." for cell in marked)):
        return -certain  # the usual case, told quickly
    texts = list(map(_bare, marked))
    readings = [(bool(_WITH_COMMA.fullmatch(text)), bool(_WITH_POINT.fullmatch(text))) for text in texts]
    if (votes := sum(comma - point for comma, point in readings)) or not texts:
        return votes
    # Among whole hundreds, a mark that always has three digits after it groups thousands.
    hundreds = any(re.fullmatch(r"-?\d{3}", _bare(cell)) for cell in column)
    marks = [1 if "." in text else -1 for text, both in zip(texts, readings, strict=True) if all(both)]
    return sum(marks) if hundreds and len(marks) > 2 else 0


def _number(typed: str, spelling: Spelling, column: Any) -> float:
    text = {"true": "1", "false": "0"}.get(typed) or _bare(typed)
    point, comma = _WITH_POINT.fullmatch(text), _WITH_COMMA.fullmatch(text)
    if point and comma and "," in text and spelling.decimal_comma is None:
        raise InputError(
            f"Column {column!r} holds {typed!r}, and nothing tells whether its comma marks decimals or thousands. "
            "Save the numbers with a decimal point and no thousands separator."
        )
    unit = 100 if "%" in typed else 1
    if comma and (spelling.decimal_comma or not point):
        return float(text.replace(".", "").replace(",", ".")) / unit
    return float(text.replace(",", "")) / unit if point else np.nan


def _day_first(text: str) -> int:
    """1 if this date must have its day first, -1 if its month, and 0 if it doesn't tell."""
    if not (found := _DAY_AND_MONTH.match(text)):
        return 0
    return -1 if int(found[3]) > 12 else int(int(found[1]) > 12 or found[2] == ".")


def _year_first(text: str, spelling: Spelling, column: Any) -> str:
    if not (found := _DAY_AND_MONTH.match(text)):
        return text
    first, second, year = map(int, re.findall(r"\d+", found[0]))
    day_first = order > 0 if (order := _day_first(text)) else spelling.day_first
    if day_first is None and first != second:
        raise InputError(
            f"Column {column!r} holds {text!r}, and nothing tells whether the day or the month comes first. "
            "Write dates as 2024-01-31."
        )
    day, month = (first, second) if day_first else (second, first)
    year += 0 if year > 99 else 2000 if year < 69 else 1900
    return f"{year}-{month:02}-{day:02}{text[found.end() :]}"
