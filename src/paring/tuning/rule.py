"""The decision after each batch. It follows from the results alone, so all who read a study reach the same one."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from paring.errors import InputError
from paring.tuning.forecast import HORIZON, Forecast, accuracy, forecast, search_accuracy
from paring.tuning.space import Array, Space

# Both lean towards going on. A search is given up as stalled only if forecasts and trials are both very poor;
# one that merely marks time has an accuracy of nearly a half.
LEAST_ACCURACY = 0.05
LEAST_SEARCH_ACCURACY = 0.1
_REFRESH_EVERY = 5  # trials, and after each new best
_WARM_UP = 20, 100  # trials, within which it is a tenth of the budget

Cause = Literal[
    "target", "budget", "exhausted", "too early", "improved", "gain ahead", "no gain ahead", "searching", "stalled"
]
_STOPPING = ("target", "budget", "exhausted", "no gain ahead", "stalled")


@dataclass(frozen=True, kw_only=True)
class Evidence:
    trials: int
    targets_met: bool
    improved: bool  # in the last batch
    gain: float | None  # the share of the score that a whole budget would gain at the forecast rate
    accuracy: float  # of the forecasts
    search_accuracy: float


@dataclass(frozen=True)
class Decision:
    cause: Cause
    reason: str
    evidence: Evidence

    @property
    def stop(self) -> bool:
        return self.cause in _STOPPING


def decide(evidence: Evidence, min_gain: float) -> Decision:
    def because(cause: Cause, reason: str) -> Decision:
        return Decision(cause, reason, evidence)

    if evidence.targets_met:
        return because("target", "The targets are met.")
    if evidence.gain is None:
        return because("too early", "There are too few results for a forecast.")
    if evidence.improved:
        return because("improved", "The last batch improved the best score.")
    if evidence.accuracy >= LEAST_ACCURACY:
        estimate = f"At the forecast rate, a whole budget of further trials would gain {evidence.gain:.1%}"
        if evidence.gain >= min_gain:
            return because("gain ahead", f"{estimate}.")
        return because("no gain ahead", f"{estimate}, which is less than the {min_gain:.1%} that it must.")
    record = f"{evidence.search_accuracy:.0%} of recent trials beat earlier ones"
    if evidence.search_accuracy >= LEAST_SEARCH_ACCURACY:
        return because("searching", f"The forecasts have been unreliable, and {record}.")
    return because("stalled", f"The forecasts have been unreliable, and only {record}.")


class Monitor:
    """Follows a study's scores, in the order in which trials end. With a `min_gain` of 0, forecasts stop nothing."""

    def __init__(self, max_trials: int, min_gain: float, batch_size: int) -> None:
        if max_trials < 1 or not 0 <= min_gain < math.inf:
            raise InputError(
                f"--max-trials must be at least 1, and --min-gain at least 0; got {max_trials} and {min_gain}."
            )
        self.max_trials = max_trials
        self.min_gain = min_gain
        self.batch_size = batch_size
        self.scores = np.empty(0)
        self.forecasts: list[Forecast | None] = []
        self.decisions: list[Decision] = []
        self._targets_met = False

    @property
    def says_stop(self) -> bool:
        return bool(self.decisions) and self.decisions[-1].stop

    def add(self, score: float, meets_targets: bool, space: Space, points: Array) -> None:
        """`score` is lower for better. Any that isn't finite counts as a failed trial. `points` ends with its own."""
        self.scores = np.append(self.scores, score if math.isfinite(score) else math.inf)
        latest = self.forecasts[-1] if self.forecasts else None
        if not latest or len(self.scores) % _REFRESH_EVERY == 0 or self.scores.argmin() == len(self.forecasts):
            latest = forecast(self.scores, space, points, latest)
        self.forecasts.append(latest)
        self._targets_met |= meets_targets
        spent = len(self.scores) >= self.max_trials
        if meets_targets or spent or len(self.scores) % self.batch_size == 0:
            decision = decide(self.evidence(), self.min_gain)
            if spent and decision.cause != "target":
                decision = Decision("budget", f"All {self.max_trials} trials have been run.", decision.evidence)
            elif decision.cause == "stalled" and not self.min_gain:
                decision = Decision("searching", "Stopping early is turned off.", decision.evidence)
            self.decisions.append(decision)

    def end_exhausted(self) -> None:
        self.decisions.append(Decision("exhausted", "Every possible setting has been tried.", self.evidence()))

    def evidence(self) -> Evidence:
        count = len(self.scores)
        latest = self.forecasts[-1] if count >= np.clip(self.max_trials / 10, *_WARM_UP) else None
        return Evidence(
            trials=count,
            targets_met=self._targets_met,
            improved=bool(self.scores.argmin() >= count - self.batch_size),
            gain=latest.gain * self.max_trials / HORIZON if latest else None,
            accuracy=accuracy(self.scores, self.forecasts),
            search_accuracy=search_accuracy(self.scores),
        )
