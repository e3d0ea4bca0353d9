"""The error of Paring's table models and their rivals. Each fit is a line of results, and is never run twice.

python benchmarks/table_accuracy.py [--cases 200 quarter] [--models paring catboost] [--seeds 0] [--tables adult]
"""

import argparse
import copy
import csv
import time
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import table_rivals
from table_cases import CASES, index, split
from tables import DOCS, table, write_section

import paring
from paring.tabular.model import Model

RESULTS = Path(__file__).parent / "results" / "tables" / "fits.csv"
PAGE = DOCS / "tables-benchmarks.md"
MODELS = {"paring": "Paring", "catboost": "CatBoost", "xgboost": "XGBoost", "tabm": "TabM"}
NETWORKS = {"network": "Network alone", "scratch": "From scratch"}
# Accuracy with 25% of labels, as Bahri et al. (2022) give it.
PAPER = {
    "letter": 89.7,
    "spambase": 93.6,
    "splice": 93.1,
    "optdigits": 96.6,
    "adult": 85.0,
    "phoneme": 84.8,
    "credit-g": 71.7,
}


@lru_cache(maxsize=1)
def encoder(name: str, seed: int) -> paring.ScarfEncoder:
    """Pretraining reads no labels, and every case has the same training rows, so one encoder serves them all."""
    return paring.ScarfEncoder(random_state=seed).fit(split(name, "all", seed).labelled)


@lru_cache(maxsize=1)
def fitted(model: str, name: str, case: str, seed: int) -> paring.ScarfClassifier | paring.ScarfRegressor:
    part = split(name, case, seed)
    options = {"scratch": {"pretrain_steps": 0, "blend": False}, "paper": {"preset": "paper"}}.get(model)
    estimator = (paring.ScarfRegressor if part.regression else paring.ScarfClassifier)(
        compare=False, random_state=seed, **options or {"encoder": encoder(name, seed)}
    )
    return estimator.fit(part.labelled, part.labels, X_unlabeled=part.unlabelled)


def predictions(model: str, name: str, case: str, seed: int) -> np.ndarray:
    part = split(name, case, seed)
    if model in ("catboost", "xgboost", "tabm"):
        return getattr(table_rivals, model)(part, seed)
    if model != "network":
        return fitted(model, name, case, seed).predict(part.test)
    # The blend's network is the one that `blend=False` would train again.
    alone = copy.copy(fitted("paring", name, case, seed))
    alone.fitted_ = replace(alone.fitted_, model=Model(alone.fitted_.model.network))
    return alone.predict(part.test)


def belongs(model: str, name: str, case: str) -> bool:
    if model == "paper":
        return case == "quarter" and name in PAPER
    return case == "200" or (model in MODELS and index().task[name] == "classification")


def results() -> pd.DataFrame:
    return pd.read_csv(RESULTS, dtype={"case": str})


def run(cases: list[str], models: list[str], seeds: list[int], names: list[str]) -> None:
    done = set(results()[["case", "table", "seed", "model"]].itertuples(index=False, name=None))
    for seed, name, case, model in ((s, n, c, m) for s in seeds for n in names for c in cases for m in models):
        if belongs(model, name, case) and (case, name, seed, model) not in done:
            part, start = split(name, case, seed), time.monotonic()
            error = part.error(predictions(model, name, case, seed))
            with RESULTS.open("a") as file:
                line = [case, name, seed, model, f"{error:.2f}", f"{time.monotonic() - start:.1f}"]
                csv.writer(file, lineterminator="\n").writerow(line)


def errors(case: str, model: str, names: pd.Index) -> pd.DataFrame:
    """(tables, seeds): the seeds that the model has on every one of these tables."""
    fits = results().query("case == @case and model == @model")
    return fits.pivot(index="table", columns="seed", values="error").reindex(names).dropna(axis=1)


def halves(task: str) -> dict[str, pd.Index]:
    tables = index()[index().task == task]
    return {
        "all": tables.index,
        "held out": tables.index[~tables.development],
        "development": tables.index[tables.development],
    }


def versus(ours: pd.DataFrame, theirs: pd.DataFrame) -> list[str]:
    """The ratio of mean errors and the tables won, on the seeds that both have."""
    if not len(seeds := ours.columns.intersection(theirs.columns)):
        return ["", ""]
    first, second = (fits[seeds].mean(axis=1) for fits in (ours, theirs))
    return [f"{first.mean() / second.mean():.3f}", f"{(first < second).sum()} of {len(first)}"]


def mean(fits: pd.DataFrame, seeds: int) -> str:
    """With its number of seeds, where that isn't the line's."""
    return (
        "not run" if fits.empty else f"{fits.to_numpy().mean():.2f}" + f" ({fits.shape[1]})" * (fits.shape[1] != seeds)
    )


def comparison(rows: list[tuple[str, str]], models: dict[str, str]) -> str:
    lines = []
    for case, task in rows:
        label = f"{CASES[case]}{', regression' * (task == 'regression')}"
        for half, names in halves(task).items():
            fits = [errors(case, model, names) for model in models]
            if seeds := fits[0].shape[1]:
                lines.append([label, half, str(seeds), *(mean(it, seeds) for it in fits), *versus(*fits[:2])])
                label = ""
    return table(["Case", "Tables", "Seeds", *models.values(), "Ratio", "Lower on"], lines)


def summarise() -> None:
    few = [("200", "classification"), ("200", "regression")]
    others = [(case, "classification") for case in CASES if case != "200"]
    write_section(PAGE, "rivals", comparison(few + others, MODELS))
    write_section(PAGE, "pretraining", comparison(few, NETWORKS))
    ours = 100 - results().query("model == 'paper'").groupby("table").error.mean().reindex(PAPER)
    lines = [
        [name, *(f"{it:.1f}" for it in (*row, np.mean(row)))]
        for name, row in (("Paper", [*PAPER.values()]), ("Preset", ours))
    ]
    write_section(PAGE, "paper", table(["", *PAPER, "Mean"], lines))
    each = results().query("case == '200'").pivot_table("error", "table", "model")
    each = each.reindex(index=index().index, columns=[*MODELS, *NETWORKS])
    lines = [
        [name + "*" * int(index().development[name]), *(f"{it:.1f}" for it in row)] for name, row in each.iterrows()
    ]
    write_section(PAGE, "each", table(["Table", *MODELS.values(), *NETWORKS.values()], lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--models", nargs="*", choices=(known := [*MODELS, *NETWORKS, "paper"]), default=known)
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--tables", nargs="*", default=list(index().index))
    arguments = parser.parse_args()
    run(arguments.cases, arguments.models, arguments.seeds, arguments.tables)
    summarise()
