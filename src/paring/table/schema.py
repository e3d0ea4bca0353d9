"""Deciding from a sample of rows what each column is, and how it becomes features."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from paring.data import cells
from paring.data.cells import Floats, Spelling
from paring.errors import InputError
from paring.runtime.columns import WORD, Column
from paring.runtime.tables import TableInputs

_KNOTS = 33
_CLIP = 3.0  # standard deviations
_MOST_VALUES = 100  # of one category or text column
_MOST_VALUES_IN_ALL = 4000
_MOST_STRAY_WORDS = 5
_FEWEST_ROWS_TO_TELL_AN_ID = 20
_ID_NAME = re.compile(r"(?i:(?:.*[\W_])?(?:id|index|key|row)|unnamed.*|column 1)|.*[a-z](?:Id|ID)")
_PERIODS = {"time of day": 1.0, "weekday": 7.0, "season": 365.2425}

_Found = tuple[Column | None, str]  # the column, if it is of use, and what was done with it


def describe(
    sample: pd.DataFrame, categorical: Collection[str], *, by_rank: bool, origin: str
) -> tuple[TableInputs, dict[str, str]]:
    """How to encode such rows; and for each column, in words, what is done with it."""
    spelling = Spelling().seen_in(sample)
    most = min(_MOST_VALUES, max(4, _MOST_VALUES_IN_ALL // sample.shape[1]))
    found = {name: _describe(sample[name], spelling, name in categorical, by_rank, most) for name in sample.columns}
    used = [column for column, _ in found.values() if column]
    if not used:
        reasons = "; ".join(f"{name!r} is {said}" for name, (_, said) in list(found.items())[:5])
        raise InputError(f"No column of {origin} has anything to learn from: {reasons}.")
    # That these numbers have decimal points says nothing of what a comma means in a later file.
    spelling = replace(spelling, decimal_comma=spelling.decimal_comma or None)
    return TableInputs(used, list(sample.columns), spelling), {name: said for name, (_, said) in found.items()}


def _describe(column: pd.Series, spelling: Spelling, is_category: bool, by_rank: bool, most: int) -> _Found:
    name = str(column.name)
    if is_category:
        return _categories(name, cells.names(column).tolist(), most)
    head = cells.names(column.dropna().head(200)).tolist()
    is_date = column.dtype.kind == "M" or (column.dtype.kind == "O" and cells.look_like_dates([*filter(None, head)]))
    values = (cells.days if is_date else cells.numbers)(column, spelling)
    stray = sorted(set(cells.unread(column, values)))
    distinct = np.unique(values[np.isfinite(values)])
    if len(stray) > min(_MOST_STRAY_WORDS, len(distinct) / 2) or not len(distinct):
        return _categories(name, cells.names(column).tolist(), most)
    missing = float(np.isnan(values).mean())
    if len(distinct) == 1 and not missing:
        return None, "left out: constant"
    if not is_date and _numbers_rows(name, distinct, len(values)):
        return None, "left out: an ID"
    knots, levels = _scale(values[np.isfinite(values)], by_rank)
    periods = _periods(distinct) if is_date else {}
    said = "date: " + ", ".join(["trend", *periods]) if is_date else f"number from {knots[0]:.6g} to {knots[-1]:.6g}"
    if missing:
        said += f"; {missing:.1%} missing" + (f", counting {', '.join(repr(it[:20]) for it in stray)}" if stray else "")
    return Column(name, "date" if is_date else "number", stray, knots, levels, missing > 0, [*periods.values()]), said


def _numbers_rows(name: str, distinct: Floats, rows: int) -> bool:
    """Whole numbers that never repeat, under an ID's name."""
    unique = len(distinct) == rows >= _FEWEST_ROWS_TO_TELL_AN_ID
    return unique and bool(_ID_NAME.fullmatch(name.strip())) and not (distinct % 1).any()


def _periods(days: Floats) -> dict[str, float]:
    """The cycles that the dates go through, and are fine enough to show."""
    finest = np.diff(days).min(initial=np.inf)
    return {name: period for name, period in _PERIODS.items() if finest < period < np.ptp(days)}


def _scale(values: Floats, by_rank: bool) -> tuple[list[float], list[float]]:
    """Knots and levels of a map to mean 0 and variance 1.

    `by_rank`, it lies halfway between the normal quantile of a value's rank and its softly clipped standard score.
    """
    values = np.sort(values)
    shares = [0, *(ndtr(np.linspace(-3, 3, _KNOTS - 2)) if by_rank else ()), 1]
    knots = np.unique(np.quantile(values, shares, method="nearest"))
    levels = _standard(knots / (np.abs(knots).max() or 1), knots, values)
    if by_rank:
        ranks = (np.searchsorted(values, knots, "left") + np.searchsorted(values, knots, "right")) / 2
        normal = _standard(ndtri(ranks / len(values)), knots, values)
        levels = _standard(normal + levels / np.hypot(1, levels / _CLIP), knots, values)
    return knots.tolist(), levels.round(6).tolist()


def _standard(levels: Floats, knots: Floats, values: Floats) -> Floats:
    mapped = np.interp(values, knots, levels)
    return (levels - mapped.mean()) / (mapped.std() or 1)


def _categories(name: str, names: list[str], most: int) -> _Found:
    counts = Counter(names)
    if len(counts) == 1:
        return None, "left out: constant" if names[0] else "left out: empty"
    filled = len(names) - counts[""]
    if len(counts) > max(filled / 2, _FEWEST_ROWS_TO_TELL_AN_ID):
        if sum(" " in text for text in counts) > len(counts) / 2:
            words = Counter(word for text in names for word in set(WORD.findall(text)))
            if common := _commonest({word: count for word, count in words.items() if 1 < count < len(names)}, most):
                return Column(name, "text", common), f"text: its {len(common)} commonest words"
        if len(counts) > 0.9 * filled:
            return None, "left out: an ID"
    kept = _commonest(counts, most)
    said = f"category of {len(counts)} values" + (
        f"; the {most} commonest are told apart" if len(counts) > most else ""
    )
    return Column(name, "category", kept), said + (f"; {counts[''] / len(names):.1%} missing" if counts[""] else "")


def _commonest(counts: dict[str, int], most: int) -> list[str]:
    return sorted(counts, key=lambda value: (-counts[value], value))[:most]
