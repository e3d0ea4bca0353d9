"""One number for each row: a relevance, a similarity, a rating."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from paring.errors import InputError
from paring.tasks.task import Array, Metric, Scorer, Task

if TYPE_CHECKING:
    from torch import Tensor


def _rank_correlation(outputs: Array, truth: Array) -> Scorer:
    from scipy.stats import rankdata

    both = np.stack([outputs.ravel(), truth.ravel()])

    def scorer(rows: Array) -> float:
        ranks = rankdata(both[:, rows], axis=1)
        return float(np.corrcoef(ranks)[0, 1]) if ranks.std(1).all() else float(np.array_equal(*ranks))

    return scorer


class Scoring(Task):
    name = "scoring"

    def predict(self, outputs: Array) -> Array:
        return outputs.ravel()

    def columns(self, outputs: Array) -> dict[str, Array]:
        return {"score": outputs.ravel()}

    def read_labels(self, labels: Array, origin: str) -> Array:
        try:
            return np.array([float(label.replace(",", ".") if isinstance(label, str) else label) for label in labels])
        except (TypeError, ValueError) as error:
            raise InputError(f"The labels in {origin} must be numbers, as the model gives scores: {error}.") from error

    def metrics(self) -> list[Metric]:
        return [Metric("rank-correlation", _rank_correlation)]

    def likeness(self) -> Metric:
        return Metric("rank-agreement", _rank_correlation, 2.0)

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return (student - teacher).square().mean()

    def label_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.divergence(outputs.flatten(), labels.to(outputs))
