"""Damped least squares: the moments of a layer's inputs, gathered a batch at a time, and what is solved with them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from paring.train.devices import mixed_precision


class Moments:
    """Of inputs (tokens, inputs), and of the targets (tokens, outputs) that they should predict."""

    def __init__(self, inputs: Tensor, outputs: int = 0) -> None:
        # Moments are taken about the first batch's mean, where low precision does no harm.
        self.origin = inputs.float().mean(0)
        width = len(self.origin)
        self._sums = self.origin.new_zeros(width + outputs)
        self._products = self.origin.new_zeros(width, width + outputs)
        self.count = 0.0

    def add(self, inputs: Tensor, targets: Tensor | None = None, weights: Tensor | None = None) -> None:
        """`weights` are (tokens, 1)."""
        both = inputs - self.origin
        both = both if targets is None else torch.cat([both.to(targets.dtype), targets], 1)
        weighed = both if weights is None else both * weights.to(both.dtype)
        with mixed_precision(both.device):
            self._products += both[:, : len(self.origin)].T @ weighed
        self._sums += weighed.sum(0, dtype=torch.float32)
        self.count += len(inputs) if weights is None else float(weights.sum())

    def finish(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The inputs' mean and covariance; the targets' mean, and their covariance (inputs, outputs) with those."""
        width, means = len(self.origin), self._sums / self.count
        covariance = (self._products / self.count).addr_(means[:width], means, alpha=-1)
        return self.origin + means[:width], covariance[:, :width], means[width:], covariance[:, width:]


@dataclass(frozen=True)
class Damping:
    """The ridge that is added to a covariance's diagonal. The fewer the samples, the less they are trusted."""

    fixed: float = 0.01  # of each input's variance and the typical one
    per_sample: float = 0.5  # the same, times inputs / samples
    of_the_mean: float = 1e-4  # of the inputs' squared mean, for those that haven't varied so far

    def ridge(self, covariance: Tensor, mean: Tensor, samples: float) -> Tensor:
        variances = covariance.diagonal().clamp(min=0)
        share = self.fixed + self.per_sample * len(covariance) / samples
        least = 1e-4 * variances.mean() + self.of_the_mean * mean.square().mean() + 1e-20
        return share * (variances + variances.median()) + least


def damped_cholesky(covariance: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
    """H = covariance + diag(ridge), and L with L L^T = H. Low precision can call for a larger ridge."""
    for factor in (1, 4, 16, 100, 1e4):
        damped = covariance + torch.diag(factor * ridge)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            break
    return damped, lower


def inverse_factor(covariance: Tensor, ridge: Tensor) -> Tensor:
    """U, upper, with U^T U = H^-1."""
    lower = damped_cholesky(covariance.flip(0, 1), ridge.flip(0))[1]
    return torch.linalg.solve_triangular(lower.flip(0, 1), torch.eye(len(lower), device=lower.device), upper=True)


def solve(moments: Moments, damping: Damping) -> tuple[Tensor, Tensor]:
    """W = H^-1 Cov(inputs, targets), as a weight (outputs, inputs); and the bias that goes with it."""
    mean, covariance, target_mean, cross = moments.finish()
    weight = torch.cholesky_solve(cross, damped_cholesky(covariance, damping.ridge(covariance, mean, moments.count))[1])
    return weight.T, target_mean - mean @ weight


def fit(inputs: Tensor, targets: Tensor, damping: Damping) -> tuple[Tensor, Tensor]:
    """As `solve`, for one batch."""
    moments, mean = Moments(inputs, targets.shape[1]), targets.mean(0)
    moments.add(inputs, targets - mean)
    weight, bias = solve(moments, damping)
    return weight, bias + mean
