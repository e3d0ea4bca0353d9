"""Running one trial. It touches no storage, so it runs alike in this process, in another, or on another machine."""

import json
import math
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optuna import TrialPruned
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FixedTrial, TrialState

from paring.errors import first_line
from paring.tuning.goal import SCORE, SECONDS, Goal, NoScoreError
from paring.tuning.proposal import Proposal, Question, propose
from paring.tuning.space import Axis, Draw, Setting
from paring.tuning.surrogate import KernelParameters

Objective = Callable[[Any], Any]

_SENT_LOG_BYTES = 4_000_000


@dataclass(frozen=True)
class Assignment:
    number: int
    seed: int
    goal: Goal
    setting: Setting  # what it lacks is drawn
    fixed: Mapping[str, Any]  # values that the user enqueued
    medians: Mapping[int, float]  # of finished trials' intermediate values, by step
    log: Path | None  # None if the study's folder is out of reach
    expected: Mapping[str, BaseDistribution] | None = None  # if it repeats a trial, all that it may ask for


@dataclass
class Outcome:
    state: TrialState
    params: dict[str, Any] = field(default_factory=dict)
    distributions: dict[str, BaseDistribution] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    steps: dict[int, float] = field(default_factory=dict)
    user_attrs: dict[str, Any] = field(default_factory=dict)
    constraints: dict[str, float] = field(default_factory=dict)
    error: str = ""
    traceback: str = ""
    gave_no_score: bool = False
    log: bytes = b""
    unexpected: str = ""  # how it differs from the trial that it repeats


class Trial(FixedTrial):
    """What an objective is given. It answers as Optuna's trial does, with the median rule for pruning."""

    def __init__(self, task: Assignment, log: Path) -> None:
        self._chosen = dict(task.fixed)
        super().__init__(self._chosen, task.number)
        self._task = task
        self._draw = Draw(task.seed, task.number)
        self.steps: dict[int, float] = {}
        self.log = log
        self.unexpected = ""

    def suggest_float(
        self, name: str, low: float, high: float, *, step: float | None = None, log: bool = False
    ) -> float:
        self._choose(name, FloatDistribution(low, high, step=step, log=log))
        return super().suggest_float(name, low, high, step=step, log=log)

    def suggest_int(self, name: str, low: int, high: int, *, step: int = 1, log: bool = False) -> int:
        self._choose(name, IntDistribution(low, high, step=step, log=log))
        return super().suggest_int(name, low, high, step=step, log=log)

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        self._choose(name, CategoricalDistribution(choices))
        return super().suggest_categorical(name, choices)

    def report(self, value: float, step: int) -> None:
        self.steps.setdefault(step, float(value))

    def should_prune(self) -> bool:
        median = self._task.medians.get(max(self.steps, default=-1))
        loss = self._task.goal.loss
        return median is not None and not any(loss(value) <= loss(median) for value in self.steps.values())

    def _choose(self, name: str, distribution: BaseDistribution) -> None:
        expected = self._task.expected
        if expected is not None and _described(expected.get(name)) != _described(distribution):
            self.unexpected = f"gives {name} another range" if name in expected else f"asks for {name}"
            raise NoScoreError(self.unexpected)
        if name not in self._chosen:
            axis, planned = Axis.of(distribution), self._task.setting.get(name)
            self._chosen[name] = axis.value(self._draw.coordinate(name, axis) if planned is None else planned)


def _described(distribution: BaseDistribution | None) -> str | None:
    """The same before and after it is stored."""
    return None if distribution is None else json.dumps(vars(distribution), default=str)


class Runner:
    """What lives in each worker."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective

    def ready(self, _: None) -> None:
        """Answers once the worker has started."""

    def propose(self, question: Question) -> tuple[Proposal | None, KernelParameters | None]:
        return propose(question)

    def run(self, task: Assignment) -> Outcome:
        if task.log:
            return self._run(task, task.log)
        with tempfile.TemporaryDirectory(prefix="paring-") as folder:
            log = Path(folder) / "log"
            outcome = self._run(task, log)
            if log.exists():
                with log.open("rb") as file:
                    file.seek(max(0, log.stat().st_size - _SENT_LOG_BYTES))
                    outcome.log = file.read()
            return outcome

    def _run(self, task: Assignment, log: Path) -> Outcome:
        trial = Trial(task, log)
        outcome = Outcome(TrialState.FAIL, trial.params, trial.distributions, {}, trial.steps, trial.user_attrs)
        start = time.perf_counter()
        try:
            returned = self._objective(trial)
            outcome.metrics = _metrics(returned, time.perf_counter() - start, task.goal)
        except TrialPruned:
            outcome.state = TrialState.PRUNED
        except Exception as error:
            own = isinstance(error, NoScoreError | ChildProcessError)
            outcome.error = str(error) if own else f"{type(error).__name__}: {first_line(error)}"
            outcome.traceback = "" if own else traceback.format_exc()
            outcome.gave_no_score = isinstance(error, NoScoreError)
        else:
            outcome.constraints = trial.constraints
            if bad := [name for name in task.goal.needed if not math.isfinite(outcome.metrics[name])]:
                outcome.error = f"Its {bad[0]} was {outcome.metrics[bad[0]]}."
            else:
                outcome.state = TrialState.COMPLETE
        outcome.unexpected = trial.unexpected
        return outcome


def _metrics(returned: Any, seconds: float, goal: Goal) -> dict[str, float]:
    try:
        named = returned if isinstance(returned, Mapping) else {SCORE: returned}
        metrics = {str(name): float(value) for name, value in named.items()}
    except (TypeError, ValueError):
        raise NoScoreError(f"The objective must return a number, or a dict of numbers; got {returned!r:.80}.") from None
    if len(metrics) == 1 and goal.metric == SCORE:
        goal.check_direction(*metrics)
        (metrics[SCORE],) = metrics.values()
    metrics.setdefault(SECONDS, seconds)
    if missing := [name for name in goal.needed if name not in metrics]:
        raise NoScoreError(f"The trial gave no {missing[0]}, only {', '.join(metrics)}. Name one with --metric.")
    return metrics
