"""Any number of classes for each row."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from paring.tasks.classification import area_under_curve, class_average, class_numbers, f1
from paring.tasks.task import Array, Metric, Scorer, Task, ratio_of

if TYPE_CHECKING:
    from torch import Tensor


def _micro_f1(predicted: Array, actual: Array) -> Scorer:
    hits, named = (predicted & actual).sum(1), predicted.sum(1) + actual.sum(1)
    return ratio_of(2 * hits, named)


class MultiLabel(Task):
    name = "multi-label"
    decisions = "labels"
    empty_label_counts = True

    def predict(self, outputs: Array) -> Array:
        lists = ([name for name, logit in zip(self.classes, row, strict=True) if logit > 0] for row in outputs)
        return np.fromiter(lists, object, len(outputs))

    def as_labels(self, outputs: Array) -> Array:
        return outputs > 0

    def columns(self, outputs: Array) -> dict[str, Array]:
        probabilities = (1 + np.tanh(outputs / 2)) / 2
        labels = np.array(["|".join(names) for names in self.predict(outputs)], object)
        return {"labels": labels} | {f"score_{name}": probabilities[:, i] for i, name in enumerate(self.classes)}

    def read_labels(self, labels: Array, origin: str) -> Array:
        lists = [_items(label) for label in labels]
        marks = {"0", "1", "0.0", "1.0", "False", "True"}
        if all(len(items) == len(self.classes) and set(items) <= marks for items in lists):
            return np.array([[item[0] in "1T" for item in items] for items in lists])
        actual = np.zeros((len(lists), len(self.classes)), bool)
        rows = [row for row, items in enumerate(lists) for _ in items]
        actual[rows, class_numbers([item for items in lists for item in items], self.classes, origin)] = True
        return actual

    def metrics(self) -> list[Metric]:
        return [
            Metric("f1", lambda outputs, labels: _micro_f1(outputs > 0, labels)),
            Metric("macro-f1", lambda outputs, labels: class_average(outputs > 0, labels, f1)),
            Metric(
                "recall",
                lambda out, labels: class_average(out > 0, labels, lambda hits, _, all_: hits / all_),
            ),
            Metric("auc", area_under_curve),
        ]

    def agreement(self) -> Metric:
        return Metric("agreement", lambda outputs, original: _micro_f1(outputs > 0, original > 0), 4.0)

    def class_hits(self, outputs: Array, labels: Array) -> dict[str, Array]:
        return {name: outputs[labels[:, number], number] > 0 for number, name in enumerate(self.classes)}

    def confusion(self, outputs: Array, labels: Array) -> Array:
        return labels.T.astype(np.float32) @ (outputs > 0)

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        zero = teacher.new_zeros(())
        return (teacher.sigmoid() * (teacher - student) + student.logaddexp(zero) - teacher.logaddexp(zero)).mean()

    def label_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs.logaddexp(outputs.new_zeros(())) - outputs * labels).mean()


def _items(label: Any) -> list[str]:
    """A row's labels from a list, or from text such as `a|b` or `['a', 'b']`."""
    if label is None:
        return []
    parts = re.split(r"[|,;]", str(label)) if np.ndim(label) == 0 else map(str, label)
    return [name for part in parts if (name := part.strip(" []'\""))]
