"""The raw rows of a table, to the features that a model takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from paring.data import cells, columns
from paring.data.header import FileOptions
from paring.data.preview import preview
from paring.data.rows import Rows
from paring.data.tables import Table, unnamed
from paring.serve.columns import Column
from paring.serve.encoding import ArrayEncoder, ArrayInput, Encoded, Encoder
from paring.serve.session import Feed

FEATURES = "features"
Features = NDArray[np.float32]

_MOST_READ_ROWS = 100_000  # to judge or compress a model on


@dataclass(frozen=True)
class TableInputs:
    columns: list[Column]
    order: list[str]  # all columns of the training table, unused ones too: what an array's are taken to be
    spelling: cells.Spelling
    target: str | None = None
    target_is_number: bool = False
    group: str | None = None  # the column whose equal values marked rows that belong together

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def named(self) -> bool:
        return self.order != unnamed(len(self.order))

    def owners(self) -> NDArray[np.intp]:
        """For each feature, the number of its column."""
        return np.repeat(np.arange(len(self.columns)), [column.width for column in self.columns])

    def encode(
        self, table: Table, wanted: NDArray[np.bool_] | None = None
    ) -> Iterator[tuple[Features, pd.DataFrame, cells.Spelling]]:
        """For each chunk, the features of its `wanted` rows, those rows, and how they spell."""
        spelling, needed = self.spelling, [column.name for column in self.columns]
        for chunk in table.chunks():
            spelling = spelling.seen_in(chunk)
            rows = chunk if wanted is None else chunk[wanted[chunk.index]]
            if len(rows):
                chosen = table.select(rows, needed, self.order)
                parts = [column.features(chosen[column.name], spelling, table.origin) for column in self.columns]
                yield np.concatenate(parts, 1), rows, spelling

    def features(self, table: Table, wanted: NDArray[np.bool_] | None = None) -> Iterator[Features]:
        return (features for features, _, _ in self.encode(table, wanted))


class TableEncoder(Encoder):
    inputs: TableInputs

    def __init__(self, inputs: TableInputs) -> None:
        self.inputs = inputs
        self.arrays = ArrayEncoder({FEATURES: ArrayInput("float32", [inputs.width], None)})

    def made_up(self) -> Feed:
        return self.arrays.made_up()

    def __call__(self, rows: Rows) -> Encoded:
        return self.arrays(rows)

    def feeds(self, data: Any) -> Iterator[dict[str, Features]]:
        """Batches for the model, so that memory doesn't follow the table."""
        return ({FEATURES: features} for features in self.inputs.features(Table.of(data)))

    def read(
        self,
        data: Any,
        *,
        label_column: str | None = None,
        encoding: str | None = None,
        no_header: bool = False,
        labelled: bool = True,
        **_: Any,
    ) -> Rows:
        """As `read_rows` does for other models. Of a long table, a sample that prefers labelled rows."""
        table = Table.of(data, options=FileOptions(encoding, no_header).expecting(self.inputs.order, label_column))
        first = next(table.chunks())
        label = columns.require(first, label_column, "--label-column", table.origin) if label_column else None
        label = (label or columns.find(first, self.inputs.target or "")) if labelled else None
        if label:
            preview(table.origin, first, {"labels": [label]})
        has_label = np.concatenate(
            [cells.names(chunk[label]) != "" if label else np.zeros(len(chunk), bool) for chunk in table.chunks()]
        )
        wanted = np.zeros(len(has_label), bool)
        wanted[np.argsort(np.random.default_rng(0).random(len(wanted)) - has_label)[:_MOST_READ_ROWS]] = True
        group = columns.find(first, self.inputs.group) if self.inputs.group else None
        features, labels, groups = [], [], []
        for part, rows, spelling in self.inputs.encode(table, wanted):
            features.append(part)
            labels.append(self._labels(rows[label], spelling) if label else np.full(len(rows), None))
            groups.append(cells.names(rows[group]) if group else np.full(len(rows), ""))
        return Rows(
            {FEATURES: np.concatenate(features)},
            np.concatenate(labels) if has_label.any() else None,
            table.origin,
            groups=np.concatenate(groups) if group else None,
        )

    def _labels(self, typed: pd.Series, spelling: cells.Spelling) -> NDArray[Any]:
        labels = typed.to_numpy(object)
        if self.inputs.target_is_number:
            values = cells.numbers(typed, spelling)
            labels = np.where(np.isnan(values), labels, values)
        return np.where(cells.names(typed) == "", np.array(None), labels)
