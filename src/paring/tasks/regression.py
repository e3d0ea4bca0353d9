"""One number for each row, whose size matters and not only its rank."""

import numpy as np

from paring.tasks.scoring import Scoring
from paring.tasks.task import Array, Metric, Scorer


def _root_mean_square(outputs: Array, truth: Array) -> Scorer:
    squares = np.square(outputs.ravel() - truth.ravel().astype(np.float64))
    return lambda rows: max(float(np.sqrt(squares[rows].mean())), 1e-30)  # a loss is a ratio of two of these


def _explained(outputs: Array, truth: Array) -> Scorer:
    error, spread = _root_mean_square(outputs, truth), truth.ravel().astype(np.float64)
    return lambda rows: 1 - error(rows) ** 2 / (float(spread[rows].var()) or 1)


class Regression(Scoring):
    name = "regression"
    output_name = "prediction"

    def columns(self, outputs: Array) -> dict[str, Array]:
        return {"prediction": outputs.ravel()}

    def metrics(self) -> list[Metric]:
        return [Metric("rmse", _root_mean_square, 2.0, relative=True), Metric("r2", _explained), *super().metrics()]

    def likeness(self) -> Metric:
        return Metric("r2-agreement", _explained)
