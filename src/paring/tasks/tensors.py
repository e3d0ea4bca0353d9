"""Any tensors at all, judged by how closely they follow the original's."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from paring.tasks.task import Array, Metric, Scorer, Task

if TYPE_CHECKING:
    from torch import Tensor


class Tensors(Task):
    name = "tensors"
    has_label_loss = False

    def _pieces(self, joined: Any) -> list[Any]:
        assert self.outputs
        return self.outputs.apart(joined)

    def predict(self, outputs: Array) -> Any:
        return self.as_given(outputs)

    def columns(self, outputs: Array) -> dict[str, Array]:
        assert self.outputs
        return {
            f"{name}_{index}": column
            for name, piece in zip(self.outputs.names, self._pieces(outputs), strict=True)
            for index, column in enumerate(piece.reshape(len(piece), -1).T)
        }

    def read_labels(self, labels: Array, origin: str) -> Array:
        return labels

    def metrics(self) -> list[Metric]:
        return []

    def agreement(self) -> Metric:
        def worst_output(outputs: Array, original: Array) -> Scorer:
            def by_row(values: Array) -> Array:
                return np.stack([np.square(piece).reshape(len(piece), -1).sum(1) for piece in self._pieces(values)], 1)

            errors, spreads = by_row(outputs - original), by_row(original - original.mean(0))
            return lambda rows: 1 - float((errors[rows].sum(0) / (spreads[rows].sum(0) + 1e-12)).max())

        return Metric("explained-variance", worst_output)

    def own_metric(self, function: Callable[[Any, Any], float], labelled: bool) -> Metric:
        def scorer(outputs: Array, truth: Array) -> Scorer:
            wanted = (lambda truths: truths) if labelled else self.as_given
            return lambda rows: float(function(wanted(truth[rows]), self.as_given(outputs[rows])))

        return Metric(getattr(function, "__name__", "custom metric"), scorer)

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Each output counts alike, whatever its size and scale."""
        errors = [
            (given - wanted).square().mean() / ((wanted.var(correction=0) + 1e-4 * wanted.square().mean()) + 1e-12)
            for given, wanted in zip(self._pieces(student), self._pieces(teacher), strict=True)
        ]
        return sum(errors[1:], errors[0]) / len(errors)
