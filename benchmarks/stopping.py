"""Replays recorded studies through the stop rule, beside patience, a fixed budget and the rule of their paper.

python benchmarks/stopping.py
"""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import duckdb
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from optuna.distributions import FloatDistribution
from tables import DOCS, data_folder, table, write_section

from paring.tuning.rule import Monitor, decide
from paring.tuning.settings import MIN_GAIN
from paring.tuning.space import Space

TRIALS = 200
SAVINGS = np.array([0.3, 0.5, 0.7])
MODELS = {"XGBoost": ("xgboost", "XGB"), "Forest": ("random_forest", "RF")}
GAINS = [MIN_GAIN, *np.geomspace(1e-3, 5, 90)]
# A few runs make up most of a loss, so a curve is read as its mean over nearby savings.
NEARBY = np.linspace(-0.03, 0.03, 7)


@dataclass(frozen=True)
class Replay:
    model: str
    held_out: bool
    losses: np.ndarray  # (2, trials): of stopping after each trial, on validation and on test
    stops: dict[str, np.ndarray]  # for each rule, the last trial's index under each of its settings


def replay(model: str, held_out: bool, run: pd.DataFrame, papers: np.ndarray) -> Replay:
    points = run.filter(like="hp_").to_numpy(float)
    space, monitor, evidence = Space(), Monitor(TRIALS, MIN_GAIN, 1), []
    space.learn_axes(dict.fromkeys(run.filter(like="hp_"), FloatDistribution(0, 1)))
    for count, score in enumerate(run.valid, 1):
        monitor.add(score, False, space, points[:count])
        evidence.append(monitor.decisions[-1].evidence)
    valid, places = run.valid.to_numpy(float), np.arange(TRIALS)
    chosen = np.array([valid[: place + 1].argmin() for place in places])
    errors = run[["valid", "test"]].to_numpy(float)[chosen].T
    losses = (errors - errors[:, -1:]) / np.maximum(errors, errors[:, -1:]).clip(min=1e-12)

    def first(stops: object) -> int:
        return next((place for place, stop in enumerate(stops) if stop), TRIALS - 1)

    stops = {
        "Paring": np.array([first(decide(it, gain).stop for it in evidence) for gain in GAINS]),
        "Patience": np.array([first(places - chosen >= patience) for patience in range(5, TRIALS, 2)]),
        "Fixed budget": places[10:],
        "Makarova et al.": papers,
    }
    return Replay(model, held_out, losses, stops)


def replays() -> list[Replay]:
    folder = data_folder() / "hpo" / "makarova2022"
    published = pd.read_csv(folder / "paper_stopping_results.csv.gz").query("method.str.startswith('Ours')")
    papers = published.sort_values("method").groupby(["algo", "dataset", "seed"]).stop_iter
    jobs = []
    for model, (file, algo) in MODELS.items():
        runs = duckdb.read_parquet(str(folder / f"bo_cv_{file}.parquet")).df().sort_values("trial")
        for column in runs.filter(like="hp_"):  # the files don't give the ranges, but all runs together cover them
            runs[column] = (runs[column] - runs[column].min()) / np.ptp(runs[column])
        tasks = sorted(runs.task.unique())
        for (task, seed), run in runs.groupby(["task", "seed"]):
            stops = papers.get_group((algo, task.rpartition("_dpp")[0], seed)).to_numpy(int)
            jobs.append((model, tasks.index(task) % 2 == 1, run, stops))
    with ProcessPoolExecutor() as pool:
        return list(pool.map(replay, *zip(*jobs, strict=True), chunksize=10))


def curve(runs: list[Replay], rule: str) -> np.ndarray:
    """(settings, 3): the share saved, and the mean loss on validation and on test."""
    return np.mean([[1 - (run.stops[rule] + 1) / TRIALS, *run.losses[:, run.stops[rule]]] for run in runs], 0).T


def losses_at(runs: list[Replay], rule: str, savings: np.ndarray) -> np.ndarray:
    """(savings, 2)"""
    saved, *losses = np.array(sorted(map(tuple, curve(runs, rule)))).T
    return np.stack([np.interp(savings[:, None] + NEARBY, saved, loss).mean(1) for loss in losses], 1)


def line(name: str, runs: list[Replay]) -> list[str]:
    saved, *default = curve(runs, "Paring")[0]
    savings = np.array([*SAVINGS, saved])
    rival = np.minimum(losses_at(runs, "Patience", savings), losses_at(runs, "Fixed budget", savings))
    ratios = np.vstack([losses_at(runs, "Paring", SAVINGS), default]) / rival
    cells = [f"{valid:.2f} / {test:.2f}" for valid, test in ratios]
    return [name, *cells[:3], f"{saved:.0%}", f"{default[0]:.1%} / {default[1]:.1%}", cells[3]]


def plot(runs: list[Replay]) -> None:
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    for model, row in zip(MODELS, figure.subplots(2, 2, sharex=True, sharey=True), strict=True):
        for rule in runs[0].stops:
            points = 100 * curve([run for run in runs if run.model == model], rule)
            saved, *losses = points[points[:, 0].argsort()].T
            for axes, loss, split in zip(row, losses, ("validation", "test"), strict=True):
                axes.plot(saved, loss, "o" if len(saved) < 5 else "-", label=rule)
                axes.set(title=f"{model}, {split}", xlim=(0, 85), ylim=(-0.2, 7))
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel("Trials saved, %")
    figure.supylabel("Error lost, %")
    figure.savefig(DOCS / "stopping.png", dpi=90)


def main() -> None:
    runs = replays()
    lines = [
        line(f"{name}, {half}", [run for run in runs if run.model in models and run.held_out == held_out])
        for held_out, half in ((True, "held out"), (False, "development"))
        for name, models in (("Both", MODELS), *((model, [model]) for model in MODELS))
    ]
    columns = ["Tasks", *(f"At {saving:.0%} saved" for saving in SAVINGS), "Default: saved", "Lost", "Ratio"]
    write_section(DOCS / "tuning-benchmarks.md", "stopping", table(columns, lines))
    plot(runs)


if __name__ == "__main__":
    main()
