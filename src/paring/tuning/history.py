"""A study's finished trials, as the surrogate and the stop rule need them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from paring.tuning.goal import SCORE, Goal, Metrics
from paring.tuning.rule import Monitor
from paring.tuning.space import Array, Axis, Setting, Space

RECORD = "paring"  # the system attribute with a trial's proposal, owner and outcome, or a study's set-up


def record_of(trial: FrozenTrial) -> dict[str, Any]:
    return trial.system_attrs.get(RECORD, {})


def proposal_of(trial: FrozenTrial) -> dict[str, Any]:
    return record_of(trial).get("proposal", {})


def planned(trial: FrozenTrial) -> Setting:
    return proposal_of(trial).get("setting", {})


def outcome_of(trial: FrozenTrial) -> dict[str, Any]:
    """Its metrics, error and traceback, if Paring ran it. The first release kept them in user attributes alone."""
    record = record_of(trial)
    return record.get("outcome", trial.user_attrs) if record else {}


def errors_of(trials: Iterable[FrozenTrial]) -> list[str]:
    """Why each of those that failed did."""
    failed = (outcome_of(trial) for trial in trials if trial.state == TrialState.FAIL)
    return [str(outcome["error"]) for outcome in failed if "error" in outcome]


def metrics_of(trial: FrozenTrial) -> Metrics:
    metrics = outcome_of(trial).get("metrics")
    if metrics and isinstance(metrics, dict):
        return metrics
    return {SCORE: math.nan if trial.value is None else trial.value}


def standing(trial: FrozenTrial, goal: Goal) -> tuple[int, float]:
    """Sorts trials: those within the limits by score, the others by their excess, then pruned and failed ones."""
    if trial.state == TrialState.PRUNED:
        return 2, 0.0
    if trial.state != TrialState.COMPLETE or trial.value is None or not math.isfinite(trial.value):
        return 3, 0.0
    excess = sum(max(0.0, value) for value in trial.constraints.values())
    return (1, excess) if excess else (0, goal.loss(trial.value))


def setting_of(trial: FrozenTrial) -> Setting:
    """One that ended early may not have asked for all that was planned, and that must not be planned again."""
    asked = {name: Axis.of(trial.distributions[name]).coordinate(value) for name, value in trial.params.items()}
    return asked if trial.state == TrialState.COMPLETE else planned(trial) | asked


class Results:
    """Finished trials in the order in which they ended, with their places in the space. It keeps a monitor told."""

    def __init__(self, goal: Goal, monitor: Monitor) -> None:
        self.goal = goal
        self.monitor = monitor
        self.trials: list[FrozenTrial] = []
        self.standings: list[tuple[int, float]] = []
        self.space = Space()
        self.points = np.empty((0, 0))
        self._seen: set[int] = set()

    @property
    def best(self) -> FrozenTrial | None:
        """None if no trial has a score within the limits."""
        scores = self.monitor.scores
        return self.trials[scores.argmin()] if np.isfinite(scores).any() else None

    @property
    def has_score(self) -> bool:
        return any(kind < 3 for kind, _ in self.standings)

    def update(self, trials: Iterable[FrozenTrial]) -> list[FrozenTrial]:
        """Returns those that are new."""
        new = [trial for trial in trials if trial.number not in self._seen and trial.state.is_finished()]
        new.sort(key=lambda trial: (trial.datetime_complete, trial.number))
        for trial in new:
            kind, loss = standing(trial, self.goal)
            self._seen.add(trial.number)
            self.trials.append(trial)
            self.standings.append((kind, loss))
            meets = kind == 0 and self.goal.is_reached({**metrics_of(trial), self.goal.metric: trial.values[0]})
            self._place(trial)
            self.monitor.add(loss if kind == 0 else math.inf, meets, self.space, self.points)
        return new

    def _place(self, trial: FrozenTrial) -> None:
        self.space.learn_axes(trial.distributions)
        added = np.full((len(self.points), len(self.space.axes) - self.points.shape[1]), np.nan)
        self.points = np.vstack([np.hstack([self.points, added]), self.space.point(setting_of(trial))])
        if np.isnan(self.points).any():
            self.space.learn_switches(self.points[[kind < 2 for kind, _ in self.standings]])

    def ranks(self) -> Array:
        places = {standing: float(place) for place, standing in enumerate(sorted(set(self.standings)))}
        return np.array([places[standing] for standing in self.standings])
