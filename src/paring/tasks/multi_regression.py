"""Several numbers for each row, such as a text's ratings on several scales."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from paring.errors import InputError
from paring.tasks.scoring import R2
from paring.tasks.task import Array, Metric, Scorer, Task

if TYPE_CHECKING:
    from torch import Tensor


def _mean_explained(outputs: Array, truth: Array) -> Scorer:
    """Each output counts alike, whatever its scale."""
    scorers = list(map(R2.scorer, outputs.T, truth.T))
    return lambda rows: float(np.mean([scorer(rows) for scorer in scorers]))


class MultiRegression(Task):
    name = "multi-regression"

    def predict(self, outputs: Array) -> Array:
        return outputs

    def columns(self, outputs: Array) -> dict[str, Array]:
        return {f"prediction_{name}": column for name, column in zip(self.classes, outputs.T, strict=True)}

    def read_labels(self, labels: Array, origin: str) -> Array:
        """Each is a list, or numbers with commas, bars, semicolons or spaces between them."""
        lists = [re.findall(r"[^\s,;|()\[\]]+", label) if isinstance(label, str) else label for label in labels]
        try:
            return np.array(lists, float).reshape(len(labels), len(self.classes))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"Each label in {origin} must be {len(self.classes)} numbers, one for each of the model's outputs."
            ) from error

    def metrics(self) -> list[Metric]:
        return [Metric("r2", _mean_explained)]

    def agreement(self) -> Metric:
        return Metric("r2-agreement", _mean_explained)

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return (student - teacher).square().mean()

    def label_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.divergence(outputs, labels.to(outputs))
