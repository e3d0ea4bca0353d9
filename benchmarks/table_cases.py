"""The benchmark's tables, and how each is split and deprived of labels."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from tables import data_folder

CASES = {
    "200": "200 labels",
    "quarter": "25% of labels",
    "all": "All labels",
    "noisy": "30% of labels wrong",
}


@dataclass(frozen=True)
class Split:
    labelled: pd.DataFrame
    labels: np.ndarray
    unlabelled: pd.DataFrame
    test: pd.DataFrame
    truth: np.ndarray
    regression: bool

    def error(self, predictions: np.ndarray) -> float:
        """In percent: of the rows, or RMSE as a share of the target's standard deviation."""
        predictions = np.ravel(predictions)
        if self.regression:
            return float(100 * np.sqrt(np.mean((predictions - self.truth) ** 2)) / self.truth.std())
        return float(100 * np.mean(predictions != self.truth))


@cache
def index() -> pd.DataFrame:
    """Every other table, from the first, is in the half that the defaults were developed on."""
    tables = pd.read_csv(data_folder() / "tabular" / "index.csv", index_col="name", keep_default_na=False)
    return tables.assign(development=np.arange(len(tables)) % 2 == 0)


@cache
def read(name: str) -> tuple[pd.DataFrame, np.ndarray]:
    entry = index().loc[name]
    categories = dict.fromkeys(filter(None, entry.categorical_columns.split("|")), "category")
    path = data_folder() / "tabular" / f"{name}.csv.gz"
    rows = pd.read_csv(path, dtype=categories, keep_default_na=False, na_values=[""])
    target = rows.pop(entry.target)
    return rows, target.to_numpy(float) if entry.task == "regression" else pd.factorize(target, sort=True)[0]


def split(name: str, case: str, seed: int) -> Split:
    """A random 80% to train on and 20% to test. A wrong label is any of the other classes."""
    rows, target = read(name)
    generator = np.random.default_rng(seed)
    train, test = np.split(generator.permutation(len(rows)), [round(0.8 * len(rows))])
    labelled, unlabelled = np.split(train, [{"200": 200, "quarter": len(train) // 4}.get(case, len(train))])
    labels = target[labelled]
    if case == "noisy":
        classes, wrong = target.max() + 1, generator.permutation(len(labels))[: round(0.3 * len(labels))]
        labels[wrong] = (labels[wrong] + generator.integers(1, classes, len(wrong))) % classes
    regression = index().task[name] == "regression"
    return Split(rows.iloc[labelled], labels, rows.iloc[unlabelled], rows.iloc[test], target[test], regression)
