"""A target column, as class numbers or as values."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from paring.data import cells, columns
from paring.data.tables import Table
from paring.errors import InputError
from paring.tabular.unlabelled import minus_one_is_unlabelled

MOST_CLASSES = 200
TASKS = ("classification", "regression")
_MOST_NUMBERED_CLASSES = 20  # more whole numbers than this are amounts, unless the user says otherwise


@dataclass(frozen=True)
class Targets:
    present: NDArray[np.bool_]  # for each row of the table
    values: NDArray[Any]  # for each labelled row, its class's number or its value
    classes: tuple[str, ...]  # none for regression
    name: str | None = None
    column: str | None = None  # if it is one of the table's own
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        what = f"The target {self.name!r}" if self.name else "The target"
        if not len(self.values):
            raise InputError(f"{what} is missing in every row. Label some rows, or pretrain an encoder without labels.")
        if len(self.classes) == 1:
            raise InputError(f"{what} has only one class, {self.classes[0]!r}. Label rows of at least two.")
        if len(self.classes) > MOST_CLASSES:
            raise InputError(f"{what} has {len(self.classes):,} classes, and the limit is {MOST_CLASSES}.")
        if not (np.abs(self.values) < 1e30).all():
            raise InputError(f"{what} holds infinity or a number past 1e30. Correct it, or leave it missing.")

    @property
    def task(self) -> str:
        return TASKS[not self.classes]


def sample_labelled(values: NDArray[Any], classes: int, most: int, generator: np.random.Generator) -> NDArray[np.intp]:
    """The numbers of at most `most` random rows, in order, with some of every class."""
    order = generator.permutation(len(values))
    if classes and len(values) > most:
        firsts = pd.Series(values[order]).groupby(values[order]).cumcount().to_numpy() < max(1, most // classes // 20)
        order = order[np.argsort(~firsts, kind="stable")]
    return np.sort(order[:most])


def read_targets(table: Table, name: str, task: str | None) -> Targets:
    """From cells as they were typed. Labels that differ only in case or spacing are one class."""
    if task not in (None, *TASKS):
        raise InputError(f"--task must be one of {', '.join(TASKS)}; got {task!r}.")
    spelling, parts, column = cells.Spelling(), [], name
    for chunk in table.chunks():
        column = columns.require(chunk, name, "--target", table.origin)
        spelling = spelling.seen_in(chunk)
        parts.append(chunk[column].copy())
    typed = pd.concat(parts)
    names = cells.names(typed)
    marks = sorted(set(map(str, typed[(names == "") & typed.notna()].unique())) - {""})
    notes = [f"Rows whose target is {' or '.join(map(repr, marks[:5]))} count as unlabelled."] if marks else []
    if task != "classification":
        values = cells.numbers(typed, spelling)
        words, distinct = cells.unread(typed, values), np.unique(values[~np.isnan(values)])
        amounts = len(distinct) > _MOST_NUMBERED_CLASSES or bool((distinct[np.isfinite(distinct)] % 1).any())
        if task is None and not len(words):
            _refuse_minus_one_for_no_label(values, classes=not amounts)
        if task or (amounts and words.nunique() < len(distinct)):
            if len(words):
                raise InputError(
                    f"The target {column!r} holds numbers, but row {words.index[0] + 1} of {table.origin} has "
                    f"{words.iloc[0][:40]!r}. Correct it, or give --task classification."
                )
            return Targets(~np.isnan(values), values[~np.isnan(values)], (), column, column, notes)
        if len(distinct) > 2 and not len(words):
            notes.append(f"The target's {len(distinct)} numbers are taken as classes; --task regression takes amounts.")
    present = names != ""
    numbers, distinct = pd.factorize(names[present], sort=True)
    spellings = Counter(zip(numbers.tolist(), (str(cell).strip() for cell in typed[present].tolist()), strict=True))
    usual = {number: label for (number, label), _ in reversed(spellings.most_common())}
    return Targets(present, numbers, tuple(usual[number] for number in range(len(distinct))), column, column, notes)


def _refuse_minus_one_for_no_label(values: NDArray[Any], classes: bool) -> None:
    fix = "Leave the cells of unlabelled rows empty, or give --task if -1 is a label."
    if (values == -1).mean() > 0.5 and minus_one_is_unlabelled(values, classes=classes, fix=fix):
        raise InputError(f"The target is -1 in most rows, as if they had no label. {fix}")
