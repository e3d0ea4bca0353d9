"""What tuning itself costs for each trial, and how it scales with workers. Run it on a quiet machine.

python benchmarks/overhead.py
"""

import tempfile
import time
from collections.abc import Callable

import numpy as np
import optuna
from tables import DOCS, table, write_section

import paring

COUNTS = (200, 2000)
WINDOW = 50
WORKERS, SLEEPING_TRIALS, SLEEP = 8, 200, 1.0


def bumpy(trial: optuna.Trial) -> float:
    point = np.array([trial.suggest_float(f"x{index}", -2, 2) for index in range(8)])
    return float(1 + point @ point + np.sin(9 * point).sum() ** 2 + len(trial.suggest_categorical("c", ["a", "bb"])))


def sleeping(trial: optuna.Trial) -> float:
    time.sleep(SLEEP)
    return bumpy(trial)


def milliseconds(run: Callable[[Callable[[optuna.Trial], float]], object]) -> list[str]:
    """The mean time from one trial's start to the next, over the last trials before each count."""
    starts = []
    run(lambda trial: starts.append(time.perf_counter()) or bumpy(trial))
    return [f"{(starts[count - 1] - starts[count - 1 - WINDOW]) * 1000 / WINDOW:.0f}" for count in COUNTS]


def main() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    most = COUNTS[-1]
    with tempfile.TemporaryDirectory() as folder:
        ways = {
            "`paring.tune`, on disk": lambda it: paring.tune(it, most, min_gain=0, output=folder),
            "Optuna's default sampler, in memory": lambda it: optuna.create_study().optimize(it, most),
        }
        lines = [[name, *milliseconds(run)] for name, run in ways.items()]
    start = time.perf_counter()
    paring.tune(sleeping, SLEEPING_TRIALS, min_gain=0, workers=WORKERS)
    seconds = time.perf_counter() - start
    scaling = (
        f"{WORKERS} workers run {SLEEPING_TRIALS} trials that each sleep {SLEEP:g} s in {seconds:.1f} s, start-up "
        f"included. That is {SLEEPING_TRIALS * SLEEP / seconds:.1f}x as fast as one worker with no overhead at all."
    )
    columns = ["Milliseconds for each trial", *(f"At {count:,} trials" for count in COUNTS)]
    write_section(DOCS / "tuning-benchmarks.md", "overhead", f"{table(columns, lines)}\n\n{scaling}")


if __name__ == "__main__":
    main()
