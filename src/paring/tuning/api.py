"""`paring.tune`."""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from optuna.storages import BaseStorage

from paring.errors import InputError
from paring.options import seconds_of
from paring.tuning.command import Command
from paring.tuning.goal import SCORE, Goal
from paring.tuning.history import Results
from paring.tuning.identity import check_objective
from paring.tuning.result import REPORT_FILE, Tuning
from paring.tuning.rule import Monitor
from paring.tuning.search import Progress, Search, SearchConfig
from paring.tuning.settings import MAX_TRIALS, MIN_GAIN
from paring.tuning.store import open_store
from paring.tuning.trial import Objective
from paring.tuning.workers import InlineWorker, local_workers, ray_workers


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the `result` so far, which a study in memory would otherwise lose."""

    def __init__(self, result: Tuning) -> None:
        super().__init__()
        self.result = result


def tune(
    objective: Objective,
    max_trials: int = MAX_TRIALS,
    *,
    direction: str | None = None,
    metric: str = SCORE,
    limits: str | Iterable[str] = (),
    targets: str | Iterable[str] = (),
    min_gain: float = MIN_GAIN,
    per_second: bool = False,
    workers: int | None = None,
    timeout: str | float | None = None,
    ray: str | None = None,
    ray_gpus: float = 0,
    output: str | os.PathLike[str] | None = None,
    storage: str | BaseStorage | None = None,
    study_name: str = "paring",
    seed: int = 0,
    progress: Progress | None = None,
) -> Tuning:
    """Search for the best setting of `objective(trial)`, until more trials are unlikely to be worth running.

    The objective suggests values as in Optuna, and returns a number or a dict of metrics. The study lives in
    `storage`, or else in the folder `output`, or else in memory; one that has trials already goes on from them.
    `progress` is called with the number of finished trials and a line. The other options are those of `paring tune`.
    """
    goal = Goal.of(metric, direction, limits, targets)
    if not callable(objective):
        raise InputError(f"The objective must be a function of a trial; got {objective!r:.80}.")
    if (workers is not None and workers < 1) or seed < 0:
        raise InputError(f"--workers must be at least 1, and --seed at least 0; got {workers} and {seed}.")
    folder = None if output is None else Path(output)
    is_command = isinstance(objective, Command)
    program: Mapping[str, Any] = objective.identity() if isinstance(objective, Command) else {}
    logs = folder.absolute() / "logs" if folder and is_command else None
    seconds = math.inf if timeout is None else seconds_of(timeout, "--timeout")
    with ExitStack() as stack:
        if ray is not None:
            hire, room = stack.enter_context(ray_workers(objective, ray, ray_gpus))
        elif (workers or 1) == 1 and timeout is None and not is_command:
            hire, room = partial(InlineWorker, objective), 1
        else:
            hire, room = local_workers(objective), 1
        results = Results(goal, Monitor(max_trials, min_gain, workers or room))
        store = stack.enter_context(open_store(folder, storage, study_name, goal, program))
        if not is_command and (folder or storage):
            check_objective(store, objective, goal, hire, None if timeout is None else seconds)
        if place := logs or folder:
            place.mkdir(parents=True, exist_ok=True)
        result = Tuning(store.study, results)
        search = Search(store, results, hire, SearchConfig(seed, seconds, per_second, logs, ray is not None))
        try:
            search.run(min(workers or room, max_trials), progress or (lambda *_: None))
        except KeyboardInterrupt:
            raise Interrupted(result) from None
    if folder:
        result.save_report(folder / REPORT_FILE)
    return result
