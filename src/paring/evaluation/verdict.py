"""Judging a candidate's outputs against the original's, on the same rows."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from paring.data.rows import Rows
from paring.evaluation.counts import Disagreements, PairedCounts
from paring.evaluation.jackknife import Estimate, replicates
from paring.report.measurements import Agreement, Quality, Verdict
from paring.tasks.task import Array, Mean, Metric, Scorer, Task, Weighted, all_finite

CONFIDENCES: dict[Verdict, float] = {"proven": 0.95, "likely": 0.8}
_WORST_COST = 1e9
_ROUNDING_POINTS = 0.01
_MOST_SENSIBLE_ROWS = 1e7
# A class is harmed if it loses most of its rows, or significantly more than this many times the floor.
_CLASS_FLOOR_FACTOR = 5
_LEAST_CLASS_FLOOR = 10.0
_FEWEST_CLASS_ROWS = 4

Evidence = Disagreements | PairedCounts | Estimate


@lru_cache(maxsize=4096)
def rows_needed(evidence: Evidence, rows: int, floor: float, verdict: Verdict) -> int | None:
    """About how many rows like these would give that verdict; None if no sensible number would."""
    scale = 1.05
    while evidence.bound(CONFIDENCES[verdict], scale) > floor / 100:
        scale *= 1.05 if scale < 100 else 2
        if scale * rows > _MOST_SENSIBLE_ROWS:
            return None
    scale *= 1.04  # the exact test can need a few rows more
    step = 10 ** max(0, int(math.log10(scale * rows)) - 1)
    return math.ceil(scale * rows / step) * step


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
    """With `labels` of None, the metric is a agreement with the `original` outputs.

    If there is a `doubt`, a sentence on why these rows can't tell a good candidate from a bad one, none holds.
    """

    task: Task
    metric: Metric
    floor: float
    original: Array
    labels: Array | None
    doubt: str | None = None

    def drop(self, outputs: Array) -> float:
        return self.metric.loss(self.original_score, self._scorer(outputs)(self._rows))

    def __call__(self, outputs: Array, *, lossless: bool = False) -> Quality:
        """A `lossless` candidate computes the original's function, so it is proven if its score is the same."""
        usable = all_finite(outputs)
        after = self._scorer(outputs) if usable else lambda _: _WORST_COST * self.metric.relative
        score = after(self._rows)
        drop = round(self.metric.loss(self.original_score, score), 9)
        evidence = self._evidence(after)
        harmed = self._harmed_classes(outputs)
        agreement = self._agreement(outputs) if usable else None

        exact = outputs is self.original or (lossless and usable and abs(drop) <= _ROUNDING_POINTS)
        verdict: Verdict
        if exact:
            verdict = "proven"
        elif harmed or not usable or not drop <= self.floor or (agreement and not agreement.holds):
            verdict = "missed"
        else:
            verdict = "inconclusive" if self.doubt else self._surest_verdict(evidence)
        needed = None
        if verdict in ("likely", "inconclusive") and not self.doubt:
            needed = rows_needed(evidence, len(outputs), self.floor, "proven")
        bound = 0.0 if exact else evidence.bound(CONFIDENCES["proven"])
        return Quality(
            metric=self.metric.name,
            original=self.metric.shown(self.original_score),
            compressed=self.metric.shown(score),
            drop=drop,
            bound=min(round(100 * bound, 9), _WORST_COST),
            floor=self.floor,
            verdict=verdict,
            rows=len(outputs),
            rows_to_prove=needed,
            harmed_classes=harmed,
            unit="percent" if self.metric.relative else "points",
            closeness=self.task.closeness(outputs, self.original) if usable else {},
            agreement=agreement,
            doubt=None if exact else self.doubt,
        )

    def rows_lacking(self, verdict: Verdict) -> float | None:
        """About how many rows a perfect copy of the original would need for that verdict; None if these will do."""
        evidence = self._evidence(self._before)
        if evidence.bound(CONFIDENCES[verdict]) <= self.floor / 100:
            return None
        return rows_needed(evidence, len(self.original), self.floor, verdict) or math.inf

    @cached_property
    def original_score(self) -> float:
        return self._before(self._rows)

    @cached_property
    def _rows(self) -> Array:
        return np.arange(len(self.original))

    @cached_property
    def _before(self) -> Scorer:
        return self._scorer(self.original)

    @cached_property
    def _replicates_before(self) -> Array:
        return replicates(self._before, len(self._rows))

    def _scorer(self, outputs: Array) -> Scorer:
        return self.metric.scorer(outputs, self.original if self.labels is None else self.labels)

    def _surest_verdict(self, evidence: Evidence) -> Verdict:
        for verdict, confidence in CONFIDENCES.items():
            if evidence.bound(confidence) <= self.floor / 100:
                return verdict
        return "inconclusive"

    def _evidence(self, after: Scorer) -> Evidence:
        before, count = self._before, len(self._rows)
        if isinstance(before, Mean) and isinstance(after, Mean) and before.counts_rows and after.counts_rows:
            lost = int((before.per_row > after.per_row).sum())
            gained = int((before.per_row < after.per_row).sum())
            if self.labels is None:
                return Disagreements(lost, count)
            return PairedCounts(lost, gained, count, self.floor / 100)
        if isinstance(before, Weighted):
            row_weight = before.row_weight
        elif self.metric.relative:
            row_weight = 0.0  # perplexity sums many predictions a row, and all of them change a little
        else:
            row_weight = 1 / count
        replicates_after = self._replicates_before if after is before else replicates(after, count)
        losses = np.array(list(map(self.metric.loss, self._replicates_before, replicates_after)))
        return Estimate.of(self.metric.loss(self.original_score, after(self._rows)) / 100, losses / 100, row_weight)

    def _agreement(self, outputs: Array) -> Agreement | None:
        """This catches a candidate that answers differently, though its score happens to match."""
        fidelity = self.task.fidelity()
        if fidelity.relative or fidelity.name == self.metric.name:
            return None
        scorer = fidelity.scorer(outputs, self.original)
        value = scorer(self._rows)
        # A sound candidate differs on up to as many rows as the original gets wrong.
        allowed = self._original_error + fidelity.floor * max(1, self.floor / self.metric.floor) / 100
        least = max(0.0, 1 - allowed)
        holds = allowed >= 1 or value >= least
        if not holds:
            # Chance alone must not fail it, so the upper bound is what counts.
            estimate = Estimate.of(value, replicates(scorer, len(outputs)), 0.0)
            holds = estimate.bound(CONFIDENCES["proven"]) >= least
        return Agreement(fidelity.name, 100 * value, 100 * least, holds)

    @cached_property
    def _original_error(self) -> float:
        if self.labels is None:
            return 0.0
        usual = next((metric for metric in self.task.metrics() if not metric.relative), self.metric)
        return 1 - usual.scorer(self.original, self.labels)(self._rows)

    @cached_property
    def _class_labels(self) -> Array:
        return self.task.as_labels(self.original) if self.labels is None else self.labels

    @cached_property
    def _class_hits_before(self) -> dict[str, NDArray[np.bool_]]:
        return self.task.class_hits(self.original, self._class_labels) if self.task.classes else {}

    def _harmed_classes(self, outputs: Array) -> list[str]:
        before = self._class_hits_before
        allowed = max(_LEAST_CLASS_FLOOR, _CLASS_FLOOR_FACTOR * self.floor) / 100
        if not before or allowed >= 1:
            return []
        after = self.task.class_hits(outputs, self._class_labels)
        harmed = []
        for name, hits in before.items():
            right = int(hits.sum())
            lost = right - int(after[name].sum())
            if lost <= 0:
                continue
            vanishing = right >= _FEWEST_CLASS_ROWS and lost > max(0.5, allowed) * right
            if vanishing or bdtrc(lost - 1, len(hits), allowed) < 0.05 / len(before):
                harmed.append(name)
        return harmed
