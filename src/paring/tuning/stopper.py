"""The stop rule as a callback for any Optuna study."""

import threading
from weakref import WeakKeyDictionary

from optuna import Study
from optuna.trial import FrozenTrial

from paring.errors import InputError
from paring.tuning.goal import SCORE, Goal
from paring.tuning.history import Results
from paring.tuning.rule import Decision, Monitor
from paring.tuning.settings import MAX_TRIALS, MIN_GAIN


class Stopper:
    """Stops `study.optimize` once more trials are unlikely to be worth their share of `max_trials`.

    `min_gain` is the share of the score for which the whole budget is worth running, and `target` a score that
    is good enough. `decisions` holds each decision with its reason. Give every process its own stopper.
    """

    def __init__(
        self, max_trials: int = MAX_TRIALS, *, min_gain: float = MIN_GAIN, target: float | None = None
    ) -> None:
        self._latest = Monitor(max_trials, min_gain, 1)
        self._target = target
        self._results: WeakKeyDictionary[Study, Results] = WeakKeyDictionary()
        self._lock = threading.Lock()

    @property
    def decisions(self) -> list[Decision]:
        return self._latest.decisions

    def __call__(self, study: Study, trial: FrozenTrial) -> None:
        if len(study.directions) > 1:
            raise InputError("Stopper takes a study with one objective. Make the others constraints.")
        with self._lock:
            if study not in self._results:
                direction = study.direction.name.lower()
                sign = "<=" if direction == "minimize" else ">="
                targets = [] if self._target is None else [f"{SCORE}{sign}{self._target}"]
                monitor = Monitor(self._latest.max_trials, self._latest.min_gain, 1)
                self._results[study] = Results(Goal.of(SCORE, direction, (), targets), monitor)
            results = self._results[study]
            results.update(study.get_trials(deepcopy=False))
            self._latest = results.monitor
            if results.monitor.says_stop:
                study.set_user_attr("stopped", self.decisions[-1].reason)
                study.stop()
