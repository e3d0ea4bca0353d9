"""SCARF's second view of a row: some of its columns, replaced by values that those columns hold elsewhere."""

import numpy as np
from numpy.typing import NDArray

from paring.serve.tables import Features

RowNumbers = NDArray[np.intp]


def corrupted_count(rate: float, columns: int) -> int:
    """At least one column, unless the rate is 0; and never all."""
    return min(max(int(rate * columns + 1e-9), int(rate > 0)), columns - 1)


def random_subsets(rows: int, columns: int, count: int, generator: np.random.Generator) -> NDArray[np.bool_]:
    """(rows, columns): in each row, a uniformly random `count` of the columns."""
    lots = generator.random((rows, columns))
    return lots < np.partition(lots, count, axis=1)[:, count, None]


class Marginals:
    """Each column's values in a pool of rows.

    A value is drawn as a row that holds it, and takes all of that column's features along. That equals
    replacing the raw cell and encoding it afterwards, without encoding anything twice.
    """

    def __init__(self, pool: Features, owners: NDArray[np.intp], replacement: str, threshold: int) -> None:
        self.pool = np.ascontiguousarray(pool)
        self._owners = owners
        self._columns = int(owners[-1]) + 1
        self._holders: RowNumbers | None = None
        if replacement == "uniform":
            holders = [_holders(pool[:, owners == column], threshold) for column in range(self._columns)]
            self._holders = np.concatenate(holders)
            self._counts = np.array([len(rows) for rows in holders])
            self._starts = self._counts.cumsum() - self._counts

    def corrupt(self, batch: Features, rate: float, generator: np.random.Generator) -> Features:
        """(rows, features): a copy in which each row has its own random columns replaced."""
        if not (count := corrupted_count(rate, self._columns)):
            return batch
        replaced = random_subsets(len(batch), self._columns, count, generator)
        # Row 0 for the cells that stay keeps their needless look-ups in the cache.
        starts = self._draw(len(batch), generator) * replaced * self.pool.shape[1]
        drawn = self.pool.take(starts.take(self._owners, 1) + np.arange(len(self._owners)))
        return np.where(replaced.take(self._owners, 1), drawn, batch)

    def _draw(self, rows: int, generator: np.random.Generator) -> RowNumbers:
        if self._holders is None:
            return generator.integers(len(self.pool), size=(rows, self._columns))
        return self._holders[self._starts + generator.integers(self._counts, size=(rows, self._columns))]


def row_keys(features: Features) -> NDArray[np.void]:
    """Each row as one value that can be sorted and compared."""
    return np.ascontiguousarray(features).view(f"V{features.shape[1] * features.itemsize}").ravel()


def _holders(column: Features, threshold: int) -> RowNumbers:
    """A row for each value that occurs `threshold` times; if none does, for each of the commonest."""
    _, first, counts = np.unique(row_keys(column), return_index=True, return_counts=True)
    return first[counts >= min(threshold, counts.max())]
