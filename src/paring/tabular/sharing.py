"""How many people share a value. A model that is shipped holds no value that only a few of them have.

A person is a group of rows that belong together, or a row that is in no group.
"""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

FEWEST_GROUPS = 5

Groups = NDArray[np.intp]  # for each row, the number of its group


def renumbered(groups: NDArray[Any]) -> Groups:
    """From 0, without gaps."""
    return np.unique(groups, return_inverse=True)[1]


def count_groups(groups: Groups) -> int:
    return len(np.unique(groups))


def group_counts(values: list[str], groups: Groups) -> dict[str, int]:
    """For each value, the number of groups that have it."""
    pairs = pd.DataFrame({"value": pd.Series(values, dtype=object), "group": groups}).drop_duplicates()
    return {str(value): int(count) for value, count in pairs["value"].value_counts().items()}


def lowest_shared(values: NDArray[np.float64], groups: Groups) -> float:
    """The least number that `FEWEST_GROUPS` groups have a value at or below; infinity if there are too few groups."""
    lowest = np.full(max(groups.max() + 1, FEWEST_GROUPS), np.inf)
    np.minimum.at(lowest, groups, values)
    return float(np.partition(lowest, FEWEST_GROUPS - 1)[FEWEST_GROUPS - 1])
