"""The path of thresholds for one choice of stages: each point is a little faster and riskier than the last."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paring.ir.cascade import CERTAIN

NEVER, ALWAYS = 2 * CERTAIN, 0.0  # the thresholds of a stage that answers no row, and every row
_LEVELS = 80  # of each stage's threshold


@dataclass(frozen=True)
class Point:
    """Estimates, on the validation rows."""

    thresholds: tuple[float, ...]  # of all stages but the last
    risk: float  # the share of the rows that are answered otherwise than by the reference
    mean_ms: float
    p95_ms: float
    shares: tuple[float, ...]  # of the rows, that each stage answers


def answering_stages(margins: Sequence[NDArray[np.float32]], thresholds: Sequence[float]) -> NDArray[np.intp]:
    """For each row, the first stage that is sure of it; or else the one after those that have thresholds."""
    sure = [own >= threshold for own, threshold in zip(margins, thresholds, strict=False)]
    return np.stack([*sure, np.ones_like(sure[0])]).argmax(0)


def threshold_path(
    margins: NDArray[np.float32], risks: NDArray[np.float32], milliseconds: NDArray[np.float64]
) -> Iterator[Point]:
    """All three are (stages, rows). Each step lowers the threshold that adds least risk for the time that it saves.

    No threshold ever rises, so a row that one point answers early is answered at least as early by the next.
    """
    stages, rows = len(margins), np.arange(margins.shape[1])
    spent = milliseconds.cumsum(0)
    levels = [[*np.unique(np.quantile(own, np.linspace(0, 1, _LEVELS)[1:-1]))[::-1], ALWAYS] for own in margins[:-1]]
    thresholds, answering = [NEVER] * (stages - 1), np.full(len(rows), stages - 1)

    def next_step(stage: int) -> tuple[float, int, float] | None:
        for level in levels[stage]:
            moved = np.flatnonzero((margins[stage] >= level) & (answering > stage))
            if len(moved):
                added = (risks[stage, moved] - risks[answering[moved], moved]).sum()
                saved = (spent[answering[moved], moved] - spent[stage, moved]).sum()
                return float(added / saved), stage, float(level)
        return None

    while steps := [step for stage in range(stages - 1) if (step := next_step(stage))]:
        _, stage, thresholds[stage] = min(steps)
        levels[stage] = [level for level in levels[stage] if level < thresholds[stage]]
        answering[(margins[stage] >= thresholds[stage]) & (answering > stage)] = stage
        times, shares = spent[answering, rows], np.bincount(answering, minlength=stages) / len(rows)
        risk = float(risks[answering, rows].mean())
        yield Point(tuple(thresholds), risk, float(times.mean()), float(np.percentile(times, 95)), tuple(shares))


def time_at(points: Sequence[Point], risk: float, slowest: float) -> float:
    """The least mean time within this risk; `slowest` if no point is."""
    return min((point.mean_ms for point in points if point.risk <= risk), default=slowest)
