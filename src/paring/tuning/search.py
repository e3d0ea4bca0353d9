"""Keeping the workers busy until the decision is to stop. Workers propose and run trials; only this writes."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from paring.errors import InputError, first_line
from paring.tuning.goal import SECONDS
from paring.tuning.history import Results, metrics_of, outcome_of, planned, record_of
from paring.tuning.proposal import Proposal, Question
from paring.tuning.space import Array, Draw, keys
from paring.tuning.store import Store
from paring.tuning.surrogate import KernelParameters
from paring.tuning.trial import Assignment, Outcome
from paring.tuning.workers import Worker

Progress = Callable[[int, str], None]

_MOST_OPENING_FAILURES = 8
_MOST_ATTEMPTS = 2  # a setting that kills its worker again is taken to be the cause
_POLL_SECONDS = 0.25
_FEWEST_CURVES = 5


@dataclass(frozen=True)
class SearchConfig:
    seed: int
    timeout: float
    per_second: bool
    logs: Path | None
    remote: bool


@dataclass(frozen=True)
class _Call:
    worker: Worker
    method: str
    trial: FrozenTrial | None = None
    deadline: float = math.inf


class Search:
    def __init__(self, store: Store, results: Results, hire: Callable[[], Worker], config: SearchConfig) -> None:
        self._store = store
        self._results = results
        self._hire = hire
        self._config = config
        self._shape: KernelParameters | None = None
        self._idle: list[Worker] = []
        self._calls: dict[Future[Any], _Call] = {}
        self._running: list[FrozenTrial] = []
        self._waiting: list[FrozenTrial] = []
        self._curves: dict[int, list[float]] = defaultdict(list)
        self._exhausted_at = -1  # how many trials had finished when no new setting was found
        self._asked_at = 0
        self._lost_in_a_row = 0

    def run(self, workers: int, progress: Progress) -> None:
        try:
            with self._store.lock:
                self._read()
            for _ in range(workers if self._has_work() else 0):
                self._call(self._hire(), "ready", None)
            while self._has_work() or self._running:
                progress(len(self._results.trials), self._status())
                while self._idle and self._dispatch():
                    pass
                self._collect()
        finally:
            for worker in [*self._idle, *(call.worker for call in self._calls.values())]:
                worker.kill()
        self._check_failures(least=1)
        if not self._results.monitor.says_stop:
            self._results.monitor.end_exhausted()

    def _read(self) -> None:
        trials = self._store.trials()
        self._running = [trial for trial in trials if trial.state == TrialState.RUNNING]
        self._waiting = [trial for trial in trials if trial.state == TrialState.WAITING]
        for trial in self._results.update(trials):
            for step, value in trial.intermediate_values.items() if trial.state == TrialState.COMPLETE else ():
                self._curves[step].append(value)

    def _wants_more(self) -> bool:
        monitor, finished = self._results.monitor, len(self._results.trials)
        return not monitor.says_stop and finished + len(self._running) < monitor.max_trials

    def _next_waiting(self) -> FrozenTrial | None:
        """An interrupted trial is owed its run whatever has been decided since; an enqueued one isn't."""
        return next((trial for trial in self._waiting if record_of(trial) or self._wants_more()), None)

    def _has_work(self) -> bool:
        exhausted = self._exhausted_at == len(self._results.trials)
        return self._next_waiting() is not None or (self._wants_more() and not exhausted)

    def _dispatch(self) -> bool:
        """Give an idle worker something to do, if there is anything. Returns whether to try the next."""
        with self._store.lock:
            self._read()
            if not self._has_work():
                return False
            waiting = self._next_waiting()
            trial = self._store.take(waiting) if waiting else None
            trial = trial or (None if self._results.space.axes else self._store.start(Proposal({})))
        if trial:
            self._begin(self._idle.pop(), trial)
        elif all(call.method != "propose" for call in self._calls.values()):
            # One at a time, so that each proposal knows of all before it.
            self._call(self._idle.pop(), "propose", self._question())
        return trial is not None

    def _question(self) -> Question:
        results, points = self._results, self._results.points
        placed = ~np.isnan(points).all(1)
        seconds = None
        if self._config.per_second:
            seconds = np.array([metrics_of(trial).get(SECONDS, np.nan) for trial in results.trials])
            seconds = np.nan_to_num(seconds, nan=np.nanmax([0, *seconds]))[placed]
        self._asked_at = len(results.trials)
        seed = self._config.seed, self._asked_at + len(self._running)
        return Question(
            self._results.space, points[placed], results.ranks()[placed], seconds, self._pending(), self._shape, seed
        )

    def _pending(self) -> Array:
        return np.array([self._place(trial) for trial in self._running]).reshape(-1, len(self._results.space.axes))

    def _place(self, trial: FrozenTrial) -> Array:
        space = self._results.space
        if setting := planned(trial):
            return space.settle(np.nan_to_num(space.point(setting), nan=0.5)[None])[0]
        return space.drawn(Draw(self._config.seed, trial.number))

    def _begin(self, worker: Worker, trial: FrozenTrial) -> None:
        medians = {
            step: float(np.median(values)) for step, values in self._curves.items() if len(values) >= _FEWEST_CURVES
        }
        log = None if self._config.remote else self._log(trial)
        fixed = trial.system_attrs.get("fixed_params", {})
        task = Assignment(trial.number, self._config.seed, self._results.goal, planned(trial), fixed, medians, log)
        self._call(worker, "run", task, trial)

    def _call(self, worker: Worker, method: str, argument: Any, trial: FrozenTrial | None = None) -> None:
        deadline = time.monotonic() + self._config.timeout if trial else math.inf
        self._calls[worker.submit(method, argument)] = _Call(worker, method, trial, deadline)

    def _collect(self) -> None:
        """Wait a moment for an answer, and deal with all that have come or are overdue."""
        soonest = min((call.deadline for call in self._calls.values()), default=math.inf)
        if self._calls:
            wait(self._calls, min(_POLL_SECONDS, max(0, soonest - time.monotonic())), FIRST_COMPLETED)
        else:
            time.sleep(_POLL_SECONDS)  # for the trials of other processes
        for future, call in list(self._calls.items()):
            if future.done() or time.monotonic() >= call.deadline:
                if future.done() and not future.exception():
                    del self._calls[future]
                    self._idle.append(call.worker)
                    self._answered(call, future.result())
                else:
                    self._lost(call, future.exception() if future.done() else None)
                    del self._calls[future]
        with self._store.lock:
            self._read()
        self._check_failures(least=_MOST_OPENING_FAILURES)

    def _answered(self, call: _Call, answer: Any) -> None:
        if call.trial:
            self._lost_in_a_row = 0
            self._finish(call.trial, answer)
        elif call.method == "propose":
            proposal, self._shape = answer
            if proposal is None:
                self._exhausted_at = self._asked_at
                return
            with self._store.lock:
                self._read()
                # Another process may have started the same setting meanwhile.
                taken = keys(np.vstack([self._results.points[self._asked_at :], self._pending()]))
                if not self._wants_more() or keys(self._results.space.point(proposal.setting)[None])[0] in taken:
                    return
                trial = self._store.start(proposal)
            self._begin(self._idle.pop(), trial)

    def _lost(self, call: _Call, error: BaseException | None) -> None:
        """Replace a worker that has died, or whose trial is overdue."""
        call.worker.kill()
        if call.trial is None:
            self._lost_in_a_row += 1
            if self._lost_in_a_row > 2:
                raise InputError(f"Workers keep dying before their trial starts: {first_line(error or Exception())}")
        elif error is None:
            self._fail(call.trial, f"It took longer than the time-out of {self._config.timeout:g} s.")
        elif (attempts := record_of(call.trial).get("attempts", 0) + 1) < _MOST_ATTEMPTS:
            with self._store.lock:
                self._store.put_back(call.trial, attempts=attempts)
        else:
            self._fail(call.trial, f"Its worker died {attempts} times, perhaps for lack of memory.")
        self._call(self._hire(), "ready", None)

    def _fail(self, trial: FrozenTrial, error: str) -> None:
        space = self._results.space
        setting = space.setting(self._place(trial)) if space.axes else {}
        params = {name: space.axes[name].value(coordinate) for name, coordinate in setting.items()}
        distributions = {name: space.axes[name].distribution for name in params}
        self._finish(trial, Outcome(TrialState.FAIL, params, distributions, error=error))

    def _finish(self, trial: FrozenTrial, outcome: Outcome) -> None:
        with self._store.lock:
            self._store.finish(trial, outcome)
        if outcome.log and (log := self._log(trial)):
            log.write_bytes(outcome.log)
        if outcome.gave_no_score and not self._results.has_score:
            raise InputError(f"{outcome.error}{self._see(trial)}")

    def _check_failures(self, least: int) -> None:
        trials = self._results.trials
        if len(trials) >= least and not self._results.has_score:
            error = InputError(
                f"All {len(trials)} trials failed. The last: "
                f"{outcome_of(trials[-1]).get('error', 'no score.')}{self._see(trials[-1])}"
            )
            error.add_note(outcome_of(trials[-1]).get("traceback", ""))
            raise error

    def _log(self, trial: FrozenTrial) -> Path | None:
        return self._config.logs and self._config.logs / f"{trial.number}.log"

    def _see(self, trial: FrozenTrial) -> str:
        return f" See {log}." if (log := self._log(trial)) and log.exists() else ""

    def _status(self) -> str:
        results = self._results
        best = f"Best {results.goal.metric}: {results.best.value:.6g}. " if results.best else ""
        decisions = results.monitor.decisions
        return f"{len(self._running)} running. {best}{decisions[-1].reason if decisions else ''}"
