"""Calibrating each stage's logits to the last stage's, and estimating how likely it is to answer otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from paring.ir.cascade import CERTAIN, NO_CHOICE, calibrated, margin
from paring.serve.cascade import Exit

_MOST_LOGITS = 200_000  # that a fit reads
_RIDGE = 1e-4  # a stage that is never wrong on these rows would otherwise get an infinite slope


@dataclass(frozen=True)
class Choices:
    """A stage's logits (decisions, choices) on some rows, and the row that each decision belongs to."""

    logits: Tensor
    rows: Tensor
    count: int  # of the rows

    @classmethod
    def joined(cls, batches: Sequence[tuple[Tensor, Tensor]], count: int) -> "Choices":
        """From each batch's logits and rows. An answerer has as many choices as the batch has tokens."""
        width = max(logits.shape[1] for logits, _ in batches)
        padded = [functional.pad(logits, (0, width - logits.shape[1]), value=NO_CHOICE) for logits, _ in batches]
        return cls(torch.cat(padded), torch.cat([rows for _, rows in batches]), count)

    def least_by_row(self, values: Tensor, empty: float) -> Tensor:
        return torch.full((self.count,), empty).scatter_reduce(0, self.rows, values.float(), "amin")


@dataclass(frozen=True)
class Calibrated:
    exit: Exit
    logits: Tensor  # (decisions, choices)
    margins: NDArray[np.float32]  # (rows,)
    risks: NDArray[np.float32]  # (rows,), the estimated probability that any of a row's decisions differs


def calibrate(own: Choices, before: Calibrated | None, reference: Choices) -> Calibrated:
    """The scale and the carry with the least KL divergence from the `reference`, and the risks that follow."""
    sources = [own.logits] if before is None else [own.logits, before.logits]
    some = slice(None, None, 1 + own.logits.numel() // _MOST_LOGITS)
    possible = own.logits[some] > NO_CHOICE
    features = torch.stack([logits[some] * possible for logits in sources], 2)
    exit = Exit(*_softmax_regression(features, reference.logits[some].softmax(1), possible).tolist())
    logits = calibrated(own.logits, before.logits if before else None, exit)
    logits = logits.masked_fill(own.logits <= NO_CHOICE, NO_CHOICE)
    margins = own.least_by_row(margin(logits), CERTAIN)
    agrees = own.least_by_row(logits.argmax(1) == reference.logits.argmax(1), 1.0)
    return Calibrated(exit, logits, margins.numpy(), _risks(margins, agrees).numpy())


def _risks(margins: Tensor, agrees: Tensor) -> Tensor:
    """Logistic regression on the margin. Counting errors alone would leave most thresholds to chance."""
    features = torch.zeros(len(margins), 2, 2)
    features[:, 0, 0], features[:, 0, 1] = margins.clamp(max=30), 1
    targets = torch.stack([agrees, 1 - agrees], 1)
    weights = _softmax_regression(features, targets, torch.ones_like(targets, dtype=torch.bool))
    return (features @ weights).softmax(1)[:, 1]


@torch.enable_grad()
def _softmax_regression(features: Tensor, targets: Tensor, possible: Tensor) -> Tensor:
    """The weights (terms,) for features (cases, choices, terms) whose softmax is closest to the `targets`."""
    start = functional.one_hot(torch.tensor(0), features.shape[2]).float()
    weights = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([weights], max_iter=25, tolerance_change=1e-6, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = (features @ weights).masked_fill(~possible, NO_CHOICE)
        value = functional.cross_entropy(logits, targets) + _RIDGE * (weights - start).square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    return weights.detach()
