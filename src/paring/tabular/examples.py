"""Labelled rows, and their folds."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paring.serve.tables import Features
from paring.tabular.corruption import RowNumbers, row_keys
from paring.tabular.sharing import FEWEST_GROUPS, Groups, count_groups, renumbered
from paring.tabular.targets import sample_labelled

Scores = NDArray[np.float64]  # (rows, classes) logits, or (rows, 1) values

FOLDS = 5
_FEWEST_HELD_OUT = 10
ENOUGH_HELD_OUT = 1000
_LARGEST_FOLD = 5000
_MOST_REPEATS = 5  # a row that comes more often isn't a duplicate but a common case, which new rows will hold too


@dataclass(frozen=True)
class Examples:
    features: Features
    values: NDArray[Any]  # class numbers or amounts
    classes: int  # 0 for regression
    groups: Groups

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_grouped(self) -> bool:
        return count_groups(self.groups) < len(self)

    def take(self, rows: RowNumbers) -> "Examples":
        return replace(self, features=self.features[rows], values=self.values[rows], groups=self.groups[rows])

    def without(self, rows: RowNumbers) -> "Examples":
        return self.take(np.delete(np.arange(len(self)), rows))

    def sample(self, most: int, generator: np.random.Generator) -> "Examples":
        return self if len(self) <= most else self.take(sample_labelled(self.values, self.classes, most, generator))


def folds(examples: Examples, generator: np.random.Generator) -> list[RowNumbers]:
    """The held-out rows of as many folds as it takes to score a model well; none if there are too few.

    Folds are stratified by the target. A group shares a fold, and every class is left in every training part.
    """
    labels, groups = renumbered(examples.values), _with_duplicates(examples)
    # A group is stratified by its rarest class.
    by_rarity = np.argsort(np.bincount(labels)[labels], kind="stable")
    group_labels = labels[by_rarity[np.unique(groups[by_rarity], return_index=True)[1]]]
    held = generator.permutation(len(group_labels))
    if examples.classes:
        sole_holders = [found[0] for found in _holders(groups, labels) if len(found) == 1]
        held = held[~np.isin(held, sole_holders)]
    if len(held) < FEWEST_GROUPS or np.isin(groups, held).sum() < _FEWEST_HELD_OUT:
        return []
    count = min(max(FOLDS, -(-len(examples) // _LARGEST_FOLD)), len(held))
    fold = np.full(len(group_labels), -1)
    fold[held[np.argsort(group_labels[held], kind="stable")]] = np.arange(len(held)) % count
    for found in _holders(groups, labels) if examples.classes else ():
        if len(set(fold[found])) == 1:
            fold[found[0]] = -1
    needed = min(FOLDS, -(-ENOUGH_HELD_OUT * count // len(group_labels)))
    parts = [np.flatnonzero(fold[groups] == number) for number in generator.permutation(count)[:needed]]
    return [rows for rows in parts if len(rows)]


def held_out_groups(groups: Groups, share: float, generator: np.random.Generator) -> NDArray[np.bool_]:
    """The rows of a random `share` of the groups, and of at least one."""
    distinct = generator.permutation(np.unique(groups))
    return np.isin(groups, distinct[: max(1, int(share * len(distinct)))])


def _with_duplicates(examples: Examples) -> Groups:
    """The groups, and one more for each set of rows that are in no group but have the same features and label."""
    groups = renumbered(examples.groups)
    duplicates = renumbered(renumbered(row_keys(examples.features)) * len(examples) + renumbered(examples.values))
    joins = (np.bincount(groups)[groups] == 1) & (np.bincount(duplicates)[duplicates] <= _MOST_REPEATS)
    return renumbered(np.where(joins, len(examples) + duplicates, groups))


def _holders(groups: Groups, labels: NDArray[np.intp]) -> list[Groups]:
    """For each class, the groups that have it."""
    return [np.unique(groups[labels == label]) for label in range(labels.max() + 1)]
