"""Deciding from a sample of rows what each column is, and how it becomes features."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from paring.data import cells
from paring.data.cells import Floats, Spelling
from paring.errors import InputError
from paring.serve.columns import WORD, Column
from paring.serve.tables import TableInputs
from paring.tabular.groups import ID_NAME
from paring.tabular.scaling import knots_of, levels_of
from paring.tabular.sharing import FEWEST_GROUPS, Groups, count_groups, group_counts

_MOST_VALUES = 100  # of one category or text column
_MOST_VALUES_IN_ALL = 4000
_MOST_STRAY_WORDS = 5
_FEWEST_ROWS_TO_TELL_AN_ID = 20
_PERIODS = {"time of day": 1.0, "weekday": 7.0, "season": 365.2425}
_TOO_RARE = f"left out: what varies in it is shared by fewer than {FEWEST_GROUPS} rows or groups"

_Found = tuple[Column | None, str]  # the column, if it is of use, and what was done with it


def describe(
    sample: pd.DataFrame, groups: Groups, categorical: Collection[str], *, by_rank: bool, origin: str
) -> tuple[TableInputs, dict[str, str]]:
    """How to encode such rows; and for each column, in words, what is done with it."""
    spelling = Spelling().seen_in(sample)
    most = min(_MOST_VALUES, max(4, _MOST_VALUES_IN_ALL // sample.shape[1]))
    found = {
        name: _describe(sample[name], groups, spelling, name in categorical, by_rank, most) for name in sample.columns
    }
    used = [column for column, _ in found.values() if column]
    if not used:
        reasons = "; ".join(f"{name!r} is {said}" for name, (_, said) in list(found.items())[:5])
        raise InputError(f"No column of {origin} has anything to learn from: {reasons}.")
    # That these numbers have decimal points says nothing of what a comma means in a later file.
    spelling = replace(spelling, decimal_comma=spelling.decimal_comma or None)
    return TableInputs(used, list(sample.columns), spelling), {name: said for name, (_, said) in found.items()}


def _describe(
    column: pd.Series, groups: Groups, spelling: Spelling, is_category: bool, by_rank: bool, most: int
) -> _Found:
    name = str(column.name)
    if is_category:
        return _categories(name, cells.names(column).tolist(), groups, most)
    head = cells.names(column.dropna().head(200)).tolist()
    is_date = column.dtype.kind == "M" or (column.dtype.kind == "O" and cells.look_like_dates([*filter(None, head)]))
    values = (cells.days if is_date else cells.numbers)(column, spelling)
    unread = cells.unread(column, values)
    stray = group_counts(unread.tolist(), groups[unread.index])
    distinct = np.unique(values[np.isfinite(values)])
    if len(stray) > min(_MOST_STRAY_WORDS, len(distinct) / 2) or not len(distinct):
        return _categories(name, cells.names(column).tolist(), groups, most)
    missing = float(np.isnan(values).mean())
    if len(distinct) == 1 and not missing:
        return None, "left out: constant"
    if not is_date and _numbers_rows(name, distinct, len(values)):
        return None, "left out: an ID"
    finite = np.isfinite(values)
    # A few people's amounts, among cells that are otherwise empty, would set the whole scale.
    if count_groups(groups[finite]) < min(FEWEST_GROUPS, count_groups(groups)):
        return None, _TOO_RARE
    knots = knots_of(values[finite], groups[finite], by_rank)
    if len(knots) == 1 and not missing:
        return None, _TOO_RARE
    levels = levels_of(knots, values[finite], by_rank)
    periods = _periods(distinct) if is_date else {}
    words = sorted(_commonest(stray, _MOST_STRAY_WORDS))
    rare_words = len(stray) - len(words)
    said = "date: " + ", ".join(["trend", *periods]) if is_date else "number"
    if missing:
        counted = [repr(word[:20]) for word in words] + ([f"{rare_words} rare words"] if rare_words else [])
        said += f"; {missing:.1%} missing" + (f", counting {', '.join(counted)}" if counted else "")
    kind: Literal["date", "number"] = "date" if is_date else "number"
    return Column(
        name, kind, words, knots.tolist(), levels.tolist(), missing > 0, [*periods.values()], rare_words
    ), said


def _numbers_rows(name: str, distinct: Floats, rows: int) -> bool:
    """Whole numbers that never repeat, under an ID's name."""
    unique = len(distinct) == rows >= _FEWEST_ROWS_TO_TELL_AN_ID
    return unique and bool(ID_NAME.fullmatch(name.strip())) and not (distinct % 1).any()


def _periods(days: Floats) -> dict[str, float]:
    """The cycles that the dates go through, and are fine enough to show."""
    finest = np.diff(days).min(initial=np.inf)
    return {name: period for name, period in _PERIODS.items() if finest < period < np.ptp(days)}


def _categories(name: str, names: list[str], groups: Groups, most: int) -> _Found:
    """Values are counted once for each group that has them."""
    counts = group_counts(names, groups)
    if len(counts) == 1:
        return None, "left out: constant" if names[0] else "left out: empty"
    filled = sum(counts.values()) - counts.get("", 0)
    if len(counts) > max(filled / 2, _FEWEST_ROWS_TO_TELL_AN_ID):
        if sum(" " in text for text in counts) > len(counts) / 2 and (words := _words(names, groups, most)):
            return Column(name, "text", words), f"text: its {len(words)} commonest words"
        if len(counts) > 0.9 * filled:
            return None, "left out: an ID"
    if not (kept := _commonest(counts, most)):
        return None, _TOO_RARE
    said = f"category of {len(counts)} values"
    if len(kept) < len(counts):
        said += f"; the {len(kept)} commonest are told apart"
    if "" in counts:
        said += f"; {names.count('') / len(names):.1%} missing"
    return Column(name, "category", kept), said


def _words(texts: list[str], groups: Groups, most: int) -> list[str]:
    """The commonest, but for those that are in every text."""
    found = [set(WORD.findall(text)) for text in texts]
    everywhere = set.intersection(*found)
    telling = [row - everywhere for row in found]
    holders = np.repeat(groups, [len(row) for row in telling])
    return _commonest(group_counts([word for row in telling for word in row], holders), most)


def _commonest(counts: dict[str, int], most: int) -> list[str]:
    """Of the values that enough groups share."""
    shared = [value for value, count in counts.items() if count >= FEWEST_GROUPS]
    return sorted(shared, key=lambda value: (-counts[value], value))[:most]
