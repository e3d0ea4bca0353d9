"""One vector for each row, judged by which other rows lie nearest to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from paring.tasks.task import Array, Head, Metric, Scorer, Task, mean_of

if TYPE_CHECKING:
    from torch import Tensor

_NEIGHBOURS = 10


def nearest(vectors: Array, count: int) -> Array:
    """(rows, count): each row's nearest other rows by cosine, in no order."""
    unit = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    found = []
    for start in range(0, len(unit), 512):
        distances = -(unit[start : start + 512] @ unit.T)
        np.fill_diagonal(distances[:, start:], np.inf)
        found.append(distances.argpartition(count - 1, axis=1)[:, :count].copy())
    return np.concatenate(found)


def _overlap(outputs: Array, original: Array) -> Scorer:
    count = min(_NEIGHBOURS, len(outputs) // 2)
    shared = nearest(outputs, count)[:, :, None] == nearest(original, count)[:, None, :]
    return mean_of(shared.sum((1, 2)) / count)


class Embedding(Task):
    name = "embedding"
    heads: ClassVar[Sequence[Head]] = (
        Head("embedder", "AutoModel", "^$"),  # any encoder, if its files or the user say so
        Head("text-tower", "AutoModel", "TextModelWithProjection$|^Siglip.*TextModel$"),
    )
    output_name = "sentence_embedding"
    has_label_loss = False

    def predict(self, outputs: Array) -> Array:
        return outputs

    def columns(self, outputs: Array) -> dict[str, Array]:
        return {f"embedding_{index}": column for index, column in enumerate(outputs.T)}

    def read_labels(self, labels: Array, origin: str) -> Array:
        return np.unique([str(label).strip().casefold() for label in labels], return_inverse=True)[1]

    def metrics(self) -> list[Metric]:
        return [Metric("neighbour-accuracy", lambda out, labels: mean_of(labels[nearest(out, 1)[:, 0]] == labels))]

    def agreement(self) -> Metric:
        return Metric("neighbour-overlap", _overlap, 15.0, reach=1.4)

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return (student - teacher).square().mean()
