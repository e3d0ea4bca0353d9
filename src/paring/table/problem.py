"""The rows to learn from, read once into features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from paring.data import columns
from paring.data.tables import Table, sample_rows
from paring.errors import InputError
from paring.runtime.tables import Features, TableInputs
from paring.table.schema import describe
from paring.table.targets import Targets, sample_labelled

_MOST_DESCRIBED_CELLS = 1_000_000
_FEWEST_DESCRIBED_ROWS = 5000
# Each holds for the labelled rows, and again for the others.
_MOST_ROWS = 200_000
_MOST_FEATURES = 100_000_000  # 400 MB


@dataclass(frozen=True)
class Reading:
    """What the user says of the columns, by name or position; or else how a pretrained encoder reads them."""

    categorical: Sequence[str | int] = ()
    ignore: Sequence[str | int] = ()
    by_rank: bool = True
    inputs: TableInputs | None = None


@dataclass(frozen=True)
class Problem:
    origin: str
    inputs: TableInputs
    columns: dict[str, str]  # what is done with each
    pool: Features  # the labelled rows come first
    targets: Targets | None
    notes: list[str] = field(default_factory=list)

    @property
    def labelled(self) -> Features:
        return self.pool[: 0 if self.targets is None else len(self.targets.values)]

    @property
    def unlabelled(self) -> Features:
        return self.pool[len(self.labelled) :]


def read_problem(table: Table, targets: Targets | None, extra: Table | None, reading: Reading, seed: int) -> Problem:
    """`targets` are for the rows of `table`. Its rows without one, and those of `extra`, are unlabelled."""
    tables = [table, *([extra] if extra else [])]
    first = next(table.chunks())
    ignored = _named(first, reading.ignore, "--ignore", table.origin)
    kept = [name for name in first.columns if name not in ignored and name != (targets and targets.column)]
    if not kept:
        raise InputError(f"{table.origin} has no column left to learn from.")
    order = [name for name in first.columns if name != (targets and targets.column)]
    sizes = [0] * len(tables)

    def chunks() -> Iterator[pd.DataFrame]:
        for number, part in enumerate(tables):
            for chunk in part.chunks():
                sizes[number] += len(chunk)
                yield part.select(chunk, kept, order) if number else chunk[kept]

    sample = sample_rows(chunks(), max(_FEWEST_DESCRIBED_ROWS, _MOST_DESCRIBED_CELLS // len(kept)))
    if len(sample) < 2:
        raise InputError(f"Learning needs at least 2 rows; {table.origin} has 1 sample.")
    if reading.inputs:
        inputs, said = reading.inputs, {it.name: f"{it.kind}, as in the encoder" for it in reading.inputs.columns}
        inputs = replace(inputs, order=order) if table.named and inputs.named else inputs
    else:
        categorical = _named(first, reading.categorical, "--categorical", table.origin)
        categorical += [name for name in kept if isinstance(first[name].dtype, pd.CategoricalDtype)]
        inputs, said = describe(sample, categorical, by_rank=reading.by_rank, origin=table.origin)
        inputs, said = replace(inputs, order=order), {name: said.get(name, "left out: as asked") for name in order}
    if targets:
        if len(targets.present) != sizes[0]:
            raise InputError(
                f"Each row needs a target, or a missing one; got {len(targets.present)} for {sizes[0]} rows."
            )
        inputs = replace(inputs, target=targets.column or targets.name, target_is_number=not targets.classes)
    return _encode(Problem(table.origin, inputs, said, np.empty((0, 0), np.float32), targets), tables, sizes, seed)


def _encode(problem: Problem, tables: list[Table], sizes: list[int], seed: int) -> Problem:
    """Fill the pool, with a random sample of the rows if there are too many."""
    targets, most, notes = problem.targets, min(_MOST_ROWS, _MOST_FEATURES // problem.inputs.width), []
    generator = np.random.default_rng(seed)
    present = np.zeros(sum(sizes), bool)
    present[: sizes[0]] = targets.present if targets else False
    labelled, unlabelled = np.flatnonzero(present), np.flatnonzero(~present)
    if targets and len(labelled) > most:
        notes.append(f"A random {most:,} of the {len(labelled):,} labelled rows were used.")
        chosen = sample_labelled(targets.values, len(targets.classes), most, generator)
        labelled, targets = labelled[chosen], replace(targets, values=targets.values[chosen])
    if len(unlabelled) > most:
        notes.append(f"A random {most:,} of the {len(unlabelled):,} unlabelled rows were used.")
        unlabelled = np.sort(generator.choice(unlabelled, most, replace=False))
    place = np.full(len(present), -1)
    place[np.concatenate([labelled, unlabelled])] = np.arange(len(labelled) + len(unlabelled))
    pool = np.empty((len(labelled) + len(unlabelled), problem.inputs.width), np.float32)
    for table, places in zip(tables, np.split(place, np.cumsum(sizes)[:-1]), strict=True):
        for features, rows, _ in problem.inputs.encode(table, places >= 0):
            pool[places[rows.index]] = features
    return replace(problem, pool=pool, targets=targets, notes=[*(targets.notes if targets else ()), *notes])


def _named(first: pd.DataFrame, asked: Any, option: str, origin: str) -> list[str]:
    """Columns by name or position."""
    found = []
    keys: Sequence[Any] = [asked] if isinstance(asked, str | int) else asked
    for key in keys:
        by_position = not isinstance(key, str) and -first.shape[1] <= key < first.shape[1]
        found.append(str(first.columns[key]) if by_position else columns.require(first, str(key), option, origin))
    return found
