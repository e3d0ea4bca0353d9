"""One number for each row, whose size matters and not only its rank."""

from dataclasses import replace

from paring.tasks.scoring import R2, RANK_CORRELATION, RMSE, Scoring
from paring.tasks.task import Array, Metric


class Regression(Scoring):
    name = "regression"
    output_name = "prediction"

    def columns(self, outputs: Array) -> dict[str, Array]:
        return {"prediction": outputs.ravel()}

    def metrics(self) -> list[Metric]:
        return [RMSE, R2, RANK_CORRELATION]

    def default_metric(self, original: Array, labels: Array) -> Metric:
        return RMSE

    def agreement(self) -> Metric:
        return replace(self.fidelity(), floor=1.0)
