"""One number for each row: a relevance, a similarity, a rating."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from paring.errors import InputError
from paring.tasks.task import Array, Metric, Scorer, Task, Weighted

if TYPE_CHECKING:
    from torch import Tensor


def _rank_correlation(outputs: Array, truth: Array) -> Scorer:
    from scipy.stats import rankdata

    both = np.stack([outputs.ravel(), truth.ravel()])

    def scorer(rows: Array) -> float:
        ranks = rankdata(both[:, rows], axis=1)
        return float(np.corrcoef(ranks)[0, 1]) if ranks.std(1).all() else float(np.array_equal(*ranks))

    return scorer


def _root_mean_square(outputs: Array, truth: Array) -> Scorer:
    squares = np.square(outputs.ravel() - truth.ravel().astype(np.float64))
    # Never zero, since a loss is a ratio of two of these.
    return Weighted(lambda rows: max(float(np.sqrt(squares[rows].mean())), 1e-30), 1 / len(squares))


def _explained(outputs: Array, truth: Array) -> Scorer:
    error, wanted = _root_mean_square(outputs, truth), truth.ravel().astype(np.float64)
    return lambda rows: 1 - error(rows) ** 2 / (float(wanted[rows].var()) or 1)


RANK_CORRELATION = Metric("rank-correlation", _rank_correlation)
RMSE = Metric("rmse", _root_mean_square, 2.0, relative=True)
R2 = Metric("r2", _explained)


@dataclass(frozen=True)
class Scoring(Task):
    name = "scoring"
    sigmoid: bool = field(default=False, compare=False)  # the model's output is the logit of its score

    def predict(self, outputs: Array) -> Array:
        return np.exp(-np.logaddexp(0, -outputs.ravel())) if self.sigmoid else outputs.ravel()

    def columns(self, outputs: Array) -> dict[str, Array]:
        return {"score": self.predict(outputs)}

    def read_labels(self, labels: Array, origin: str) -> Array:
        try:
            return np.array([float(label.replace(",", ".") if isinstance(label, str) else label) for label in labels])
        except (TypeError, ValueError) as error:
            raise InputError(f"The labels in {origin} must be numbers, as the model gives scores: {error}.") from error

    def metrics(self) -> list[Metric]:
        return [RANK_CORRELATION, self._of_scores(R2), self._of_scores(RMSE)]

    def _of_scores(self, metric: Metric) -> Metric:
        if not self.sigmoid:
            return metric
        return replace(metric, scorer=lambda outputs, labels: metric.scorer(self.predict(outputs), labels))

    def default_metric(self, original: Array, labels: Array) -> Metric:
        """Scores that predict the labels themselves, better than their mean does, are judged by their error."""
        r2 = self._of_scores(R2)
        return r2 if r2.scorer(original, labels)(np.arange(len(labels))) > 0 else RANK_CORRELATION

    def agreement(self) -> Metric:
        return Metric("rank-agreement", _rank_correlation, 2.0)

    def fidelity(self) -> Metric:
        """Ranks alone would miss a change of scale."""
        return Metric("r2-agreement", _explained, 5.0)

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return (student - teacher).square().mean()

    def label_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        scores = outputs.sigmoid() if self.sigmoid else outputs
        return self.divergence(scores.flatten(), labels.to(outputs))
