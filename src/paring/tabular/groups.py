"""Finding the rows that belong together, such as one customer's orders."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from paring.data import cells
from paring.tabular.sharing import FEWEST_GROUPS, Groups, renumbered

Codes = NDArray[np.intp]  # a number for each distinct value of a column, and -1 where the cell is empty

ID_NAME = re.compile(r"(?i:(?:.*[\W_])?(?:id|index|key|row)|unnamed.*|column 1)|.*[a-z](?:Id|ID)")
_PERSON = "customer|client|user|patient|participant|respondent|person|employee|student"
_PERSON_IF_NUMBERED = "subject|member|household|cust"  # a column `subject` may hold "history", too
_BELONGING = "account|card|device|session|phone|full"
_SUFFIX = r"[\W_]*(?:id|uuid|no|nr|nbr|num|number|key|name|ref)"
_PERSON_NAME = re.compile(rf"(?i){_PERSON}|.*(?:{_PERSON}|{_PERSON_IF_NUMBERED}|{_BELONGING}){_SUFFIX}")
_NUMBERED = re.compile(r"\S*\d\S*")
_FULL_NAME = re.compile(r"\D+ \D+")
_EMAIL = re.compile(r"[^@\s]+@[^@\s]+\.\w+")

_FEWEST_VALUES = 10  # of a column that names groups; with fewer, its values are categories
_SMALL_GROUP = 12  # rows
_MOST_PAIRS = 300
_FEWEST_CHANCE_DIFFERENCES = 8
_FEWEST_ROWS_TO_TELL_COPIES = 10


@dataclass(frozen=True)
class GroupColumn:
    name: str
    reason: str | None = None  # why it was taken for one, unless the user gave it
    is_id: bool = True  # or else it holds amounts, which are still of use to the model


def find_group_column(sample: pd.DataFrame, labels: NDArray[Any], sampled_share: float) -> GroupColumn | None:
    """The column whose equal values mark one person's rows, if there is one.

    `labels` are the rows' targets as floats, NaN where there is none. `sampled_share` is of the table's rows.
    """
    codes = np.stack([_codes(sample[name]) for name in sample.columns], 1)
    repeating = (position for position in range(sample.shape[1]) if _pairs(codes[:, position]).size)
    if people := [position for position in repeating if names_people(sample.iloc[:, position])]:
        return GroupColumn(sample.columns[people[_outermost(codes[:, people])]], "it names people")
    # Copies of a row agree in every column, so they say nothing about any one of them.
    distinct = np.sort(np.unique(codes, axis=0, return_index=True)[1])
    evidence = _Evidence(sample.iloc[distinct], codes[distinct], labels[distinct], sampled_share)
    found = [column for position in range(sample.shape[1]) if (column := evidence.for_column(position))]
    return min(found, key=lambda column: (not column.is_id, sample[column.name].nunique()), default=None)


def groups_by_name(names: NDArray[Any]) -> Groups:
    """A row with an empty name is alone."""
    return renumbered(np.where(names == "", -1 - np.arange(len(names)), pd.factorize(names)[0]))


def groups_of_copies(rows: pd.DataFrame) -> Groups:
    """Equal rows are one group, unless the columns have so few values that different people would be equal too."""
    codes = np.stack([_codes(rows[name]) for name in rows.columns], 1)
    distinct, copies = np.unique(codes, axis=0, return_inverse=True)
    # For each column, the probability that two different rows agree in it.
    agreements = [np.square(np.bincount(column + 1) / len(distinct)).sum() for column in distinct.T]
    by_chance = len(distinct) < _FEWEST_ROWS_TO_TELL_COPIES or len(distinct) * np.prod(agreements) > 0.1
    return np.arange(len(rows)) if by_chance else copies.ravel()


def _codes(column: pd.Series) -> Codes:
    # A cell of JSON may be a list, which can't be hashed.
    return pd.factorize(column.map(str, na_action="ignore") if column.dtype == object else column)[0]


def _pairs(codes: Codes) -> NDArray[np.intp]:
    """(2, pairs): the first and the last row of each value that repeats."""
    values, first, counts = np.unique(codes, return_index=True, return_counts=True)
    last = len(codes) - 1 - np.unique(codes[::-1], return_index=True)[1]
    return np.stack([first, last])[:, (counts > 1) & (values >= 0)][:, :_MOST_PAIRS]


def _outermost(codes: Codes) -> int:
    """Of several columns the finest; or one that its groups lie within, as sessions lie within users."""
    best, *coarser = np.argsort(-codes.max(0), kind="stable").tolist()
    for other in coarser:
        first, last = codes[_pairs(codes[:, best]), other]
        if (first == last).mean() > 0.9 and codes[:, other].max() < 0.9 * codes[:, best].max():
            best = other
    return int(best)


def names_people(column: pd.Series) -> bool:
    """By its name, such as `customer_id`, or by its cells, such as e-mail addresses."""
    name = str(column.name).strip().casefold()
    if _PERSON_NAME.fullmatch(name):
        return column.nunique() >= _FEWEST_VALUES
    if re.fullmatch(_PERSON_IF_NUMBERED, name):
        return _mostly(column, _NUMBERED, 2 * _FEWEST_VALUES)
    if name == "name" and _mostly(column, _FULL_NAME, 2 * _FEWEST_VALUES):
        return True
    return column.dtype.kind == "O" and _mostly(column, _EMAIL, FEWEST_GROUPS)


def _mostly(column: pd.Series, pattern: re.Pattern[str], fewest: int) -> bool:
    """Whether it has at least the `fewest` different values, and nearly all fit the pattern."""
    names = [text for text in cells.names(pd.Series(column.dropna().astype(str).unique()[:200])) if text]
    return len(names) >= fewest and sum(bool(pattern.fullmatch(text)) for text in names) > 0.8 * len(names)


def _stay_the_same(values: NDArray[Any], pairs: NDArray[np.intp]) -> NDArray[np.bool_]:
    """For each column of `values`: whether the two rows of a pair differ a tenth as often as other rows do."""
    first, second = values[pairs]
    by_chance = (first != second[np.random.default_rng(0).permutation(len(second))]).sum(0)
    return (by_chance >= _FEWEST_CHANCE_DIFFERENCES) & ((first != second).sum(0) <= by_chance / 10)


def _follows(amounts: cells.Floats, values: NDArray[Any]) -> bool:
    """Whether close amounts have close values, as when one is computed from the other."""
    ranks = pd.Series(values[np.argsort(amounts)]).rank().dropna().to_numpy()
    return len(ranks) > 2 and np.square(np.diff(ranks)).mean() < ranks.var()


@dataclass(frozen=True)
class _Evidence:
    """Whether a column's values stand for people, though neither its name nor its cells say so."""

    rows: pd.DataFrame
    codes: Codes  # (rows, columns)
    labels: NDArray[Any]
    sampled_share: float

    def for_column(self, position: int) -> GroupColumn | None:
        codes, name = self.codes[:, position], self.rows.columns[position]
        if (pairs := _pairs(codes)).shape[1] < _FEWEST_VALUES:
            return None
        stays = np.flatnonzero(_stay_the_same(self.codes, pairs)).tolist()
        fixed = [other for other in stays if other != position]
        label_pairs = _pairs(np.where(np.isnan(self.labels), -1, codes))
        target_is_fixed = bool(_stay_the_same(self.labels, label_pairs))
        if not fixed and not target_is_fixed:
            return None
        has_id_name = bool(ID_NAME.fullmatch(name.strip()))
        amounts = self._amounts(position, pairs[0])
        is_id = has_id_name or bool(np.isnan(amounts).all())
        if not is_id:
            # Amounts also repeat by chance, and in a few near copies of rows.
            if self._share_repeated(codes) < 0.5:
                return None
            fixed = [other for other in fixed if not _follows(amounts, self._amounts(other, pairs[0]))]
            label_amounts = self._amounts(position, label_pairs[0])
            target_is_fixed = target_is_fixed and not _follows(label_amounts, self.labels[label_pairs[0]])
        # A trait is like a salary or a birthday: an amount that most groups have their own value of.
        traits = [other for other in fixed if pd.Series(self._amounts(other, pairs[0])).nunique() > len(pairs[0]) / 2]
        # Large groups are taken for categories, such as cities, unless more than one thing speaks against that.
        size = np.median(self._sizes(codes))
        is_small = size <= _SMALL_GROUP
        if not is_small and pairs.shape[1] < 2 * _FEWEST_VALUES:
            return None
        if target_is_fixed and (size < FEWEST_GROUPS or has_id_name or traits or (is_small and len(fixed) > 1)):
            return GroupColumn(name, "they have the same target", is_id)
        if traits and (is_small or has_id_name):
            return GroupColumn(name, f"they have the same {self.rows.columns[traits[0]]!r} too", is_id)
        return None

    def _share_repeated(self, codes: Codes) -> float:
        """An estimate of the share of the table's rows whose value another row has too."""
        return float((self._sizes(codes) > 1).mean()) / self.sampled_share

    def _sizes(self, codes: Codes) -> cells.Floats:
        """For each row with a value, an estimate of its group's size in the whole table."""
        filled = codes[codes >= 0]
        return 1 + (np.bincount(filled)[filled] - 1) / self.sampled_share

    def _amounts(self, position: int, rows: NDArray[np.intp]) -> cells.Floats:
        """Numbers or days, and NaN for words. Only their order counts, so any reading of a comma will do."""
        column, spelling = self.rows.iloc[rows, position], cells.Spelling(decimal_comma=False, day_first=False)
        numbers = cells.numbers(column, spelling)
        return cells.days(column, spelling) if np.isnan(numbers).all() else numbers
