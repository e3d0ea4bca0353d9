"""Judging a candidate's outputs against the original's, on the same rows."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from paring.data.rows import Rows
from paring.report.measurements import Quality, Verdict
from paring.tasks.task import Array, Metric, Scorer, Task, all_finite

_Z = 1.645  # one-sided 95%
_RESAMPLES = 300
_WORST_COST = 1e9
# A class is harmed if it loses most of its rows, or significantly more than this many times the floor.
_CLASS_FLOOR_FACTOR = 5
_LEAST_CLASS_FLOOR = 10.0
_FEWEST_CLASS_ROWS = 4


def margin(standard_error: float, rows: int, counted: bool = True) -> float:
    """From a drop in points to its upper bound.

    Where rows are `counted`, added terms of about one row each make this follow the exact Poisson limit when
    few of them differ: with none, it is the familiar 3 / rows.
    """
    one_row = 100 / rows * counted
    return _Z * math.hypot(standard_error, one_row) + 1.35 * one_row


def rows_to_prove(drop: float, standard_error: float, rows: int, floor: float, counted: bool = True) -> int | None:
    """About how many rows would bring the bound within the floor; None if no sensible number would."""
    needed = float(rows)
    while drop + margin(standard_error * math.sqrt(rows / needed), round(needed), counted) > floor:
        needed *= 1.05
        if needed > 1e7:
            return None
    return int(float(f"{needed * 1.04:.2g}"))


def has_label(rows: Rows) -> NDArray[np.bool_]:
    if rows.labels is None or rows.labels.dtype != object:
        return np.full(len(rows), rows.labels is not None)
    return np.array([label is not None and str(label).strip() != "" for label in rows.labels], bool)


def with_labels(rows: Rows, task: Task) -> tuple[Rows, Array | None]:
    """The rows that have a label, and those labels. If none has, all the rows."""
    if rows.labels is None or not (present := has_label(rows)).any():
        return rows, None
    if rows.labels_are_folders and not task.knows_any(rows.labels[present]):
        return rows, None
    labelled = rows if task.empty_label_counts else rows.take(present)
    assert labelled.labels is not None
    return labelled, task.read_labels(labelled.labels, rows.origin)


@dataclass(frozen=True)
class Judge:
    """With `labels` of None, the metric is a likeness to the `original` outputs."""

    task: Task
    metric: Metric
    floor: float
    original: Array
    labels: Array | None

    def drop(self, outputs: Array) -> float:
        rows = np.arange(len(outputs))
        return self.metric.loss(self._before(rows), self._scorer(outputs)(rows))

    def __call__(self, outputs: Array) -> Quality:
        count = len(outputs)
        usable = all_finite(outputs)
        after = self._scorer(outputs) if usable else lambda _: _WORST_COST * self.metric.relative
        scores = [scorer(np.arange(count)) for scorer in (self._before, after)]
        original, compressed = map(self.metric.shown, scores)
        drop = round(self.metric.loss(*scores), 9)
        generator = np.random.default_rng(0)
        resamples = (generator.integers(count, size=count) for _ in range(_RESAMPLES))
        standard_error = float(np.nanstd([self.metric.loss(self._before(rows), after(rows)) for rows in resamples]))
        # The original itself needs no statistics.
        counted = not self.metric.relative
        bound = 0.0 if outputs is self.original else drop + margin(standard_error, count, counted)
        harmed = self._harmed_classes(outputs)
        verdict: Verdict = "proven" if bound <= self.floor else "likely"
        if harmed or not usable or not drop <= self.floor:
            verdict = "missed"
        needed = rows_to_prove(drop, standard_error, count, self.floor, counted) if verdict == "likely" else None
        unit = "percent" if self.metric.relative else "points"
        closeness = self.task.closeness(outputs, self.original) if usable else {}
        return Quality(
            self.metric.name,
            original,
            compressed,
            drop,
            bound,
            self.floor,
            verdict,
            count,
            needed,
            harmed,
            unit,
            closeness,
        )

    @cached_property
    def _before(self) -> Scorer:
        return self._scorer(self.original)

    def _scorer(self, outputs: Array) -> Scorer:
        return self.metric.scorer(outputs, self.original if self.labels is None else self.labels)

    def _harmed_classes(self, outputs: Array) -> list[str]:
        if not self.task.classes:
            return []
        labels = self.task.as_labels(self.original) if self.labels is None else self.labels
        before, after = (self.task.class_hits(given, labels) for given in (self.original, outputs))
        allowed = max(_LEAST_CLASS_FLOOR, _CLASS_FLOOR_FACTOR * self.floor) / 100
        harmed = []
        for name, hits in before.items():
            right = int(hits.sum())
            lost = right - int(after[name].sum())
            if allowed >= 1 or lost <= 0:
                continue
            vanishing = right >= _FEWEST_CLASS_ROWS and lost > max(0.5, allowed) * right
            if vanishing or bdtrc(lost - 1, len(hits), allowed) < 0.05 / len(before):
                harmed.append(name)
        return harmed
