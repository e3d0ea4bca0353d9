"""Labelled rows, and their folds."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paring.runtime.tables import Features
from paring.table.corruption import RowNumbers, row_keys
from paring.table.targets import sample_labelled

Scores = NDArray[np.float64]  # (rows, classes) logits, or (rows, 1) values

_FOLDS = 5
_FEWEST_HELD_OUT = 10
_ENOUGH_HELD_OUT = 1000
_LARGEST_FOLD = 5000
_MOST_REPEATS = 5  # a row that comes more often isn't a duplicate but a common case, which new rows will hold too


@dataclass(frozen=True)
class Examples:
    features: Features
    values: NDArray[Any]  # class numbers or amounts
    classes: int  # 0 for regression

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: RowNumbers) -> "Examples":
        return replace(self, features=self.features[rows], values=self.values[rows])

    def without(self, rows: RowNumbers) -> "Examples":
        return self.take(np.delete(np.arange(len(self)), rows))

    def sample(self, most: int, generator: np.random.Generator) -> "Examples":
        return self if len(self) <= most else self.take(sample_labelled(self.values, self.classes, most, generator))


def folds(examples: Examples, generator: np.random.Generator) -> list[RowNumbers]:
    """The held-out rows of as many folds as it takes to score a model well; none if there are too few.

    Folds are stratified by the target. Duplicates share a fold, and every class is left in every training part.
    """
    keys = np.unique(row_keys(examples.features), return_inverse=True)[1]
    labels = np.unique(examples.values, return_inverse=True)[1]
    _, first, family, sizes = np.unique(
        keys * len(examples) + labels, return_index=True, return_inverse=True, return_counts=True
    )
    head = np.where(sizes[family] <= _MOST_REPEATS, first[family], np.arange(len(examples)))
    heads = generator.permutation(np.unique(head))
    if examples.classes:
        heads = heads[np.bincount(labels[heads])[labels[heads]] > 1]
    if len(heads) < _FEWEST_HELD_OUT:
        return []
    count = max(_FOLDS, -(-len(examples) // _LARGEST_FOLD))
    fold = np.full(len(examples), -1)
    fold[heads[np.argsort(labels[heads], kind="stable")]] = np.arange(len(heads)) % count
    needed = min(count, -(-_ENOUGH_HELD_OUT * count // len(examples)))
    return [np.flatnonzero(fold[head] == number) for number in generator.permutation(count)[:needed]]
