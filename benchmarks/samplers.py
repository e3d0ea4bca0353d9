"""How soon `paring.tune` and Optuna's GP sampler reach what Optuna's default sampler does in 200 trials.

    python benchmarks/samplers.py [SAMPLER:SEEDS ...]

Each run is a line in benchmarks/results/samplers, so it resumes. Delete a sampler's file there to run it again.
"""

import json
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import optuna
from objectives import objectives
from tables import DOCS, table, write_section
from threadpoolctl import threadpool_limits

import paring

RESULTS = Path(__file__).parent / "results" / "samplers"
TRIALS = {"default": 200, "paring": 100, "gp": 100}
SEEDS = 10


def _run(sampler: str, task: str, seed: int) -> list[float]:
    objective = objectives()[task]()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if sampler == "gp":
        import torch

        torch.set_num_threads(1)
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        if sampler == "paring":
            study = paring.tune(objective, TRIALS[sampler], min_gain=0, seed=seed).study
        else:
            kind = optuna.samplers.GPSampler if sampler == "gp" else type(optuna.create_study().sampler)
            study = optuna.create_study(sampler=kind(seed=seed))
            study.optimize(objective, TRIALS[sampler])
    return [np.inf if it.value is None else it.value for it in study.trials]


def store(sampler: str, task: str, seed: int, scores: list[float]) -> dict:
    """Only the trials that improved on all before them."""
    best = np.minimum.accumulate([np.inf, *scores])
    run = {
        "task": task,
        "seed": seed,
        "gains": [[int(at), best[at + 1]] for at in np.flatnonzero(best[1:] < best[:-1])],
    }
    RESULTS.mkdir(parents=True, exist_ok=True)
    with (RESULTS / f"{sampler}.jsonl").open("a") as file:
        file.write(json.dumps(run) + "\n")
    return run


def best_so_far(sampler: str, task: str, seed: int) -> np.ndarray:
    file = RESULTS / f"{sampler}.jsonl"
    runs = map(json.loads, file.read_text().splitlines() if file.exists() else [])
    run = next((it for it in runs if (it["task"], it["seed"]) == (task, seed)), None)
    best = np.full(TRIALS[sampler], np.inf)
    for trial, score in (run or store(sampler, task, seed, _run(sampler, task, seed)))["gains"]:
        best[trial:] = score
    return best


def main(arguments: list[str]) -> None:
    seeds = dict.fromkeys(TRIALS, SEEDS) | {name: int(count) for name, count in (it.split(":") for it in arguments)}
    tasks = list(objectives())
    jobs = [(sampler, task, seed) for sampler in TRIALS for seed in range(seeds[sampler]) for task in tasks]
    with ProcessPoolExecutor() as pool:
        runs = dict(zip(jobs, pool.map(best_so_far, *zip(*jobs, strict=True)), strict=True))
    samplers = [sampler for sampler in TRIALS if seeds[sampler]]
    needed = np.zeros((len(tasks), len(samplers)))
    for row, task in enumerate(tasks):
        medians = [np.median([runs[it, task, seed] for seed in range(seeds[it])], 0) for it in samplers]
        reached = [np.flatnonzero(median <= medians[0][-1]) for median in medians]
        needed[row] = [trials[0] + 1 if len(trials) else np.inf for trials in reached]
    lines = [
        [name, *(f"{count:.0f}" if count < np.inf else "over 100" for count in counts)]
        for name, counts in zip([*tasks, "**Median**"], [*needed, np.median(needed, 0)], strict=True)
    ]
    lines.append(["**Within 100 trials**", *(f"{count} of {len(tasks)}" for count in (needed <= 100).sum(0))])
    names = {"default": "Optuna's default", "paring": "Paring", "gp": "Optuna's GP"}
    columns = ["Task", *(f"{names[it]}, {seeds[it]} seeds" for it in samplers)]
    write_section(DOCS / "tuning-benchmarks.md", "samplers", table(columns, lines))


if __name__ == "__main__":
    main(sys.argv[1:])
