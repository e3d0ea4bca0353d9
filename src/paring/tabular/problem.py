"""The rows to learn from, read once into features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from paring.data import columns
from paring.data.tables import Table, sample_rows
from paring.errors import InputError
from paring.serve.tables import Features, TableInputs
from paring.tabular.corruption import row_keys
from paring.tabular.groups import GroupColumn, find_group_column, groups_of_copies, names_people
from paring.tabular.membership import Membership, by_column, by_values
from paring.tabular.schema import describe
from paring.tabular.sharing import FEWEST_GROUPS, Groups, count_groups, group_counts, renumbered
from paring.tabular.targets import Targets, sample_labelled

MOST_DESCRIBED_CELLS = 1_000_000
FEWEST_DESCRIBED_ROWS = 5000
# Each holds for the labelled rows, and again for the others.
MOST_ROWS = 200_000
_MOST_FEATURES = 100_000_000  # 400 MB
_ROW_NUMBER = -1  # the label of a column of the sample; the table's own have names


@dataclass(frozen=True)
class Reading:
    """What the user says of the columns, by name or position; or else how a pretrained encoder reads them."""

    categorical: Sequence[str | int] = ()
    ignore: Sequence[str | int] = ()
    by_rank: bool = True
    inputs: TableInputs | None = None
    group: str | int | bool | None = None  # None looks for a column, and False doesn't
    groups: Any = None  # or a value for each row


@dataclass(frozen=True)
class Problem:
    origin: str
    inputs: TableInputs
    columns: dict[str, str]  # what is done with each
    pool: Features  # the labelled rows come first
    groups: Groups  # of the pool's rows
    targets: Targets | None
    notes: list[str] = field(default_factory=list)
    is_personal: bool = False  # whether its scales rest on too few people to be saved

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
    given = _given_group(first, targets, reading, table.origin)
    sample, sizes = _sample(tables, [name for name in kept if name != given], order)
    if len(sample) < 2:
        raise InputError(f"Learning needs at least 2 rows; {table.origin} has 1 sample.")
    if targets and len(targets.present) != sizes[0]:
        raise InputError(f"Each row needs a target, or a missing one; got {len(targets.present)} for {sizes[0]} rows.")
    column = GroupColumn(given) if given else None
    if not given and reading.group is not False and reading.groups is None:
        column = _found_group(sample[sample.index < sizes[0]], targets, sizes[0])
    membership = by_column(column, tables, order) if column else None
    if reading.groups is not None:
        membership = by_values(reading.groups, sizes)
    groups = membership.groups[sample.index] if membership else groups_of_copies(sample[kept])
    if reading.inputs:
        inputs, said = (
            reading.inputs,
            {column.name: f"{column.kind}, as in the encoder" for column in reading.inputs.columns},
        )
        inputs = replace(inputs, order=order) if table.named and inputs.named else inputs
    else:
        categorical = _named(first, reading.categorical, "--categorical", table.origin)
        categorical += [name for name in kept if isinstance(first[name].dtype, pd.CategoricalDtype)]
        said = dict.fromkeys(order, "left out: as asked")
        if membership:
            said |= (identifiers := _identifiers(sample[kept], column))
            kept = [name for name in kept if name not in identifiers]
        if not kept:
            raise InputError(f"{table.origin} has no column to learn from but those that name its groups.")
        described = sample[kept].reset_index(drop=True)
        inputs, found = describe(described, groups, categorical, by_rank=reading.by_rank, origin=table.origin)
        inputs, said = replace(inputs, order=order), said | found
    if targets:
        inputs = replace(inputs, target=targets.column or targets.name, target_is_number=not targets.classes)
    inputs = replace(inputs, group=column.name if column else None)
    is_personal = not reading.inputs and count_groups(groups) < FEWEST_GROUPS
    problem = Problem(table.origin, inputs, said, np.empty((0, 0), np.float32), groups, targets, [], is_personal)
    return _encode(problem, tables, sizes, membership, seed)


def _sample(tables: list[Table], kept: list[str], order: list[str]) -> tuple[pd.DataFrame, list[int]]:
    """Random rows under their numbers, and each table's length. Later tables give only their `kept` columns."""
    sizes = [0] * len(tables)

    def chunks() -> Iterator[pd.DataFrame]:
        for number, table in enumerate(tables):
            for chunk in table.chunks():
                rows = table.select(chunk, kept, order) if number else chunk[order]
                yield pd.concat(
                    [rows, pd.Series(rows.index + sum(sizes[:number]), rows.index, name=_ROW_NUMBER)], axis=1
                )
                sizes[number] += len(chunk)

    sample = sample_rows(chunks(), max(FEWEST_DESCRIBED_ROWS, MOST_DESCRIBED_CELLS // len(order)))
    return sample.set_index(_ROW_NUMBER), sizes


def _given_group(first: pd.DataFrame, targets: Targets | None, reading: Reading, origin: str) -> str | None:
    if reading.group is None or isinstance(reading.group, bool):
        return None
    if reading.groups is not None:
        raise InputError(f"Groups come from a column or from values; got both {reading.group!r} and groups.")
    (name,) = _named(first, [reading.group], "--group", origin)
    if targets and name == targets.column:
        raise InputError(f"The target {name!r} can't name the groups. Give --group a column such as the customer.")
    return name


def _found_group(sample: pd.DataFrame, targets: Targets | None, rows: int) -> GroupColumn | None:
    """`sample` is of the first table, which has so many `rows`."""
    if sample.empty:
        return None
    labels = np.full(rows, np.nan)
    if targets:
        labels[targets.present] = targets.values
    return find_group_column(sample, labels[sample.index], len(sample) / rows)


def _identifiers(sample: pd.DataFrame, group: GroupColumn | None) -> dict[str, str]:
    """The columns to leave out of a grouped table, and why. A person may be in many groups, as a customer in shops."""
    found = {name: "left out: it names people" for name in sample.columns if names_people(sample[name])}
    return found | ({group.name: "left out: it names the groups"} if group and group.is_id else {})


def _encode(
    problem: Problem, tables: list[Table], sizes: list[int], membership: Membership | None, seed: int
) -> Problem:
    """Fill the pool, with a random sample of the rows if there are too many."""
    targets, most = problem.targets, min(MOST_ROWS, _MOST_FEATURES // problem.inputs.width)
    notes = [membership.note] if membership else []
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
    used = np.concatenate([labelled, unlabelled])
    place = np.full(len(present), -1)
    place[used] = np.arange(len(used))
    pool = np.empty((len(used), problem.inputs.width), np.float32)
    for table, places in zip(tables, np.split(place, np.cumsum(sizes)[:-1]), strict=True):
        for features, rows, _ in problem.inputs.encode(table, places >= 0):
            pool[places[rows.index]] = features
    if membership:
        groups = membership.groups[used]
    else:
        has_copies = count_groups(problem.groups) < len(problem.groups)
        groups = renumbered(row_keys(pool)) if has_copies else np.arange(len(pool))
    # A regressor stores the mean of its labels.
    few_amounts = targets and not targets.classes and count_groups(groups[: len(labelled)]) < FEWEST_GROUPS
    notes = [*(targets.notes if targets else ()), *notes]
    if targets and targets.classes:
        holders = group_counts(targets.values.tolist(), groups[: len(labelled)]).values()
        if rare := sum(count < FEWEST_GROUPS for count in holders):
            notes.append(
                f"Fewer than {FEWEST_GROUPS} rows or groups have {rare} of the classes. The model still names them all."
            )
    is_personal = problem.is_personal or bool(few_amounts)
    return replace(problem, pool=pool, groups=groups, targets=targets, notes=notes, is_personal=is_personal)


def _named(first: pd.DataFrame, asked: Any, option: str, origin: str) -> list[str]:
    """Columns by name or position."""
    found = []
    keys: Sequence[Any] = [asked] if isinstance(asked, str | int) else asked
    for key in keys:
        by_position = not isinstance(key, str) and -first.shape[1] <= key < first.shape[1]
        found.append(str(first.columns[key]) if by_position else columns.require(first, str(key), option, origin))
    return found
