"""Least squares between what a product reads and how far it misses, gathered a batch at a time."""

import torch
from torch import Tensor

_DAMPING = 0.01


class Moments:
    """Of a product's inputs, and of how far it misses the wanted outputs on them."""

    def __init__(self, inputs: Tensor, outputs: int) -> None:
        # Moments are taken about the first batch's mean, where low precision does no harm.
        self.origin = inputs.float().mean(0)
        width = len(self.origin)
        self._sums = self.origin.new_zeros(width + outputs)
        self._products = self.origin.new_zeros(width, width + outputs)
        self.count = 0.0

    def add(self, inputs: Tensor, misses: Tensor, weights: Tensor | None = None) -> None:
        """`weights` are (tokens, 1)."""
        both = torch.cat([(inputs - self.origin).to(misses.dtype), misses], 1)
        weighed = both if weights is None else both * weights.to(both.dtype)
        self._products += both[:, : len(self.origin)].T @ weighed
        self._sums += weighed.sum(0, dtype=torch.float32)
        self.count += len(inputs) if weights is None else float(weights.sum())

    def finish(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The inputs' mean and covariance; the misses' mean, and their covariance (inputs, outputs) with the inputs."""
        width, means = len(self.origin), self._sums / self.count
        covariance = (self._products / self.count).addr_(means[:width], means, alpha=-1)
        return self.origin + means[:width], covariance[:, :width], means[width:], covariance[:, width:]


def inverse_factor(covariance: Tensor, level: Tensor, count: float) -> Tensor:
    """U, upper, with U^T U the damped inverse. The fewer the samples, the less their correlations are trusted.

    Inputs that never varied get a variance in keeping with the others, or else with the inputs' `level`.
    """
    variances = covariance.diagonal().clamp(min=0)
    damping = _DAMPING + 0.5 * len(covariance) / count
    added = damping * (variances + variances.median()) + 1e-4 * variances.mean() + 1e-4 * level + 1e-20
    for factor in (1, 10, 100, 1e4):
        lower, failed = torch.linalg.cholesky_ex((covariance + torch.diag(factor * added)).flip(0, 1))
        if not failed:
            break
    return torch.linalg.solve_triangular(lower.flip(0, 1), torch.eye(len(lower), device=lower.device), upper=True)
