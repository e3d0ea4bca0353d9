"""Telling whether a study's trials came from the objective that now wants to go on from them."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from optuna.trial import TrialState

from paring.errors import InputError
from paring.tuning.goal import SECONDS, Goal
from paring.tuning.history import metrics_of, record_of
from paring.tuning.store import Store
from paring.tuning.trial import Assignment, Objective
from paring.tuning.workers import Worker

_DEPTH = 7  # of the references that are followed
_MOST_ITEMS = 200  # of a container; more is data, not a search space


def check_objective(
    store: Store, objective: Objective, goal: Goal, hire: Callable[[], Worker], timeout: float | None
) -> None:
    """Refuses an objective with other parameters than the study's.

    Only running it reveals them. So if its code has changed, it repeats the study's quickest trial, off the record.
    """
    code = hashlib.sha256(repr(list(_fingerprint(objective, _DEPTH))).encode()).hexdigest()
    with store.lock:
        known, trials = store.objective_code, store.study.get_trials(deepcopy=False)
    finished = [trial for trial in trials if trial.state == TrialState.COMPLETE and record_of(trial)]
    if code != known and finished:
        earlier = min(finished, key=lambda trial: metrics_of(trial).get(SECONDS, 0))
        task = Assignment(len(trials), 0, goal, {}, earlier.params, {}, None, expected=earlier.distributions)
        worker = hire()
        try:
            future = worker.submit("run", task)
            if not wait([future], timeout).done or future.exception():
                return
        finally:
            worker.kill()
        outcome = future.result()
        difference = outcome.unexpected
        if outcome.state == TrialState.COMPLETE and (unused := sorted(earlier.params.keys() - outcome.params.keys())):
            difference = f"doesn't ask for {unused[0]}"
        if difference:
            raise InputError(
                f"The study was begun with another objective: this one {difference}, so their scores can't be "
                "compared. Change that back, or start a new study."
            )
        if outcome.state != TrialState.COMPLETE:
            return
    with store.lock:
        store.record_objective(code)


def _fingerprint(value: Any, depth: int) -> Iterator[Any]:
    """A function's code, and the constants that it can reach."""
    if isinstance(value, str | int | float | bytes):
        yield value
    elif depth > 0:
        for part in _parts(value):
            yield from _fingerprint(part, depth - 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, *(value.__closure__ or ()), *_own_globals(value)]
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, CellType):
        return [] if value == CellType() else [value.cell_contents]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__func__, getattr(value.__self__, "__dict__", None)]
    if isinstance(value, tuple):
        return list(value[:_MOST_ITEMS])
    # A running objective may keep counts in a list or a dict, so only what looks like a search space is taken.
    if isinstance(value, list):
        return [item for item in value[:_MOST_ITEMS] if isinstance(item, str)]
    if isinstance(value, dict):
        named = [(key, item) for key, item in islice(value.items(), _MOST_ITEMS) if isinstance(key, str)]
        return [key if isinstance(item, int | float) else (key, item) for key, item in named]
    return [value.__call__] if callable(value) and isinstance(value.__call__, MethodType) else []


def _own_globals(function: FunctionType) -> list[Any]:
    """Those that it names, except functions and classes from other modules."""
    codes = [function.__code__, *(item for item in function.__code__.co_consts if isinstance(item, CodeType))]
    used = [function.__globals__.get(name) for code in codes for name in code.co_names]
    return [item for item in used if getattr(item, "__module__", function.__module__) == function.__module__]
