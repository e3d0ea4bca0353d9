"""Whether -1 is a label, or marks the rows that have none as it does in `sklearn.semi_supervised`."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from paring.errors import InputError

_CLEAR_SHARE = 0.8  # of the rows; no class of a three-point scale is this common


def minus_ones(values: NDArray[Any]) -> NDArray[np.bool_]:
    return pd.Series(values).isin([-1]).to_numpy()


def minus_one_is_unlabelled(values: NDArray[Any], *, classes: bool, fix: str) -> bool:
    """`values` are all rows' targets. Where -1 could mean either, it is refused with the `fix`."""
    marked = minus_ones(values)
    # Where some rows have no target, that is how the unlabelled ones are marked.
    if not marked.any() or pd.isna(values).any():
        return False
    others = set(pd.unique(values[~marked]).tolist())
    # One other class can't be learned alone, and other negative numbers make a scale that -1 is part of.
    if len(others) < 2 or any(not isinstance(value, str) and value < 0 for value in others):
        return False
    share = float(marked.mean())
    if not classes and share <= 0.5:
        return False
    if share < _CLEAR_SHARE and (others == {0, 1} or not classes):
        meaning = "a class" if classes else "an amount"
        raise InputError(f"The target is -1 in {share:.0%} of the rows, which could be {meaning} or no label. {fix}")
    return True
