"""Which group each row of the given tables is in: as the user says, or as is found."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from paring.data import cells, columns
from paring.data.tables import Table
from paring.errors import InputError
from paring.tabular.groups import GroupColumn, groups_by_name
from paring.tabular.sharing import FEWEST_GROUPS, Groups, count_groups

# No cell reads as this, since names have no capitals. Rows of unknown people could all be one person's.
_UNKNOWN = "Unknown"


@dataclass(frozen=True)
class Membership:
    groups: Groups  # of all rows, table after table
    note: str


def by_column(column: GroupColumn, tables: list[Table], order: list[str]) -> Membership:
    """A table without names has its columns in `order`."""
    names = []
    for number, table in enumerate(tables):
        for chunk in table.chunks():
            if not number:
                names.append(cells.names(chunk[column.name]))
            elif table.named and columns.find(chunk, column.name) is None:
                names.append(np.full(len(chunk), _UNKNOWN, object))
            else:
                names.append(cells.names(table.select(chunk, [column.name], order)[column.name]))
    groups = _checked(groups_by_name(np.concatenate(names)), f"the column {column.name!r}")
    reason = column.reason or "given"
    note = f"Rows with the same {column.name!r} belong together, as {reason}. {_kept_together(groups)}"
    if column.reason:
        note += " To group the rows otherwise, give --group COLUMN or --no-group."
    return Membership(groups, note)


def by_values(given: Any, sizes: list[int]) -> Membership:
    """`given` has a value for each row of the first table, or of all tables."""
    values: NDArray[Any] = np.asarray(given, object)
    if values.ndim != 1 or len(values) not in (sizes[0], sum(sizes)):
        raise InputError(f"groups needs one value for each of the {sizes[0]} rows; got the shape {values.shape}.")
    names = np.concatenate([cells.names(pd.Series(values)), np.full(sum(sizes) - len(values), _UNKNOWN, object)])
    groups = _checked(groups_by_name(names), "groups")
    return Membership(groups, f"Rows belong together as given. {_kept_together(groups)}")


def _checked(groups: Groups, source: str) -> Groups:
    if (count := count_groups(groups)) < FEWEST_GROUPS:
        raise InputError(
            f"Holding groups out takes at least {FEWEST_GROUPS} of them, and {source} has {count}. "
            "Group by something finer, such as the customer."
        )
    return groups


def _kept_together(groups: Groups) -> str:
    return f"Each of the {count_groups(groups):,} groups stays on one side of every split."
