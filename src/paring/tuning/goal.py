"""What counts as success: one metric, under limits on others, and the targets at which to stop."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from paring.errors import InputError

SCORE = "score"  # the name of a bare number
SECONDS = "seconds"  # a trial's wall time, unless it reports its own
NUMBER = r"(?ai:[-+]?(?>(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?))"
SPLITS = frozenset(["train", "training", "val", "valid", "validation", "dev", "eval", "evaluation", "test", "testing"])
_CONDITION = re.compile(rf"\s*(?P<metric>[^<>=]*?)\s*(?P<sign>[<>])=\s*(?P<bound>{NUMBER})\s*")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_LOSSES = re.compile(r"\w*loss|errors?|err|r?ms(l?e|pe)|mae|s?mape|nll|perplexity|ppl|[wc]er|cost|regret|latency")
_TIMES = frozenset(["seconds", "time", "runtime", "duration", "ms"])
_SUMMARIES = frozenset(["best", "final", "last", "min", "mean", "avg", "median", "total", "p"])  # p as in p95
_QUALIFIERS = SPLITS | _SUMMARIES | {"rate", "epoch", "step", "wall", "inference"}
_REVERSALS = frozenset(["neg", "negative", "negated", "minus", "inv", "inverse", "per", "at", "under", "vs", "without"])

Metrics = Mapping[str, float]


class NoScoreError(InputError):
    """A trial ran to its end, or couldn't start, and so says nothing about its setting."""


def is_loss(name: str) -> bool:
    """Whether lower is plainly better, as for val_loss, trainRMSE or latency_ms; not for neg_log_loss or rows/ms."""
    words = [word.lower() for word in _WORD.findall(name)]
    telling = [word for word in words if word not in _QUALIFIERS]
    if not telling or _REVERSALS.intersection(words) or re.match(r"\d*\s*[-/]", name):
        return False
    untimed = [word for word in telling if word not in _TIMES]
    return not untimed or bool(_LOSSES.fullmatch(untimed[-1]))


@dataclass(frozen=True)
class Condition:
    metric: str
    at_most: bool
    bound: float

    @classmethod
    def parse(cls, text: str) -> "Condition":
        found = _CONDITION.fullmatch(str(text))
        if not found or not found["metric"] or not math.isfinite(float(found["bound"])):
            raise InputError(f"A limit or target is a metric, <= or >=, and a number, as in latency<=5; got {text!r}.")
        return cls(found["metric"], found["sign"] == "<", float(found["bound"]))

    def __str__(self) -> str:
        return f"{self.metric}{'<=' if self.at_most else '>='}{self.bound!r}"

    def excess(self, metrics: Metrics) -> float:
        """How far it is missed, as a share of the bound; 0 if it holds."""
        value = metrics.get(self.metric, math.nan)
        over = value - self.bound if self.at_most else self.bound - value
        return math.inf if math.isnan(over) else max(0.0, over) / (abs(self.bound) or 1)


@dataclass(frozen=True)
class Goal:
    metric: str
    direction: Literal["minimize", "maximize"]
    limits: tuple[Condition, ...]
    targets: tuple[Condition, ...]
    direction_is_given: bool = True

    @classmethod
    def of(
        cls, metric: str, direction: str | None, limits: str | Iterable[str], targets: str | Iterable[str]
    ) -> "Goal":
        if direction not in ("minimize", "maximize", None):
            raise InputError(f"--direction is minimize or maximize; got {direction!r}.")
        limit, target = (
            tuple(map(Condition.parse, [conditions] if isinstance(conditions, str) else conditions))
            for conditions in (limits, targets)
        )
        goal = cls(metric, "maximize" if direction == "maximize" else "minimize", limit, target, direction is not None)
        goal.check_direction(metric)
        return goal

    def check_direction(self, name: str) -> None:
        """Minimising is the default, but it would silently find the worst accuracy."""
        if not self.direction_is_given and name != SCORE and not is_loss(name):
            raise NoScoreError(f"A higher {name} may be better. Give --direction: maximize or minimize.")

    @property
    def needed(self) -> list[str]:
        """The metrics that every trial must give."""
        return list(dict.fromkeys([self.metric, *(condition.metric for condition in self.limits + self.targets)]))

    def loss(self, value: float) -> float:
        """The metric's value such that lower is better."""
        return value if self.direction == "minimize" else -value

    def is_reached(self, metrics: Metrics) -> bool:
        return bool(self.targets) and not any(condition.excess(metrics) for condition in self.limits + self.targets)
