"""Calibrating and weighing models by their scores on held-out rows."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax, softmax

from paring.tabular.examples import Examples, Scores
from paring.tabular.sharing import count_groups

_PULL_TO_EQUAL = 0.5  # the precision of the prior on the logarithms of the shares
_LEAST_SHARE = 0.02  # a model with less isn't worth its place in the file

Weights = NDArray[np.float64]


def row_losses(scores: Scores, held: Examples) -> NDArray[np.float64]:
    """Log loss, or squared error."""
    if held.classes:
        return -log_softmax(scores, 1)[np.arange(len(held)), held.values]
    return np.square(scores[:, 0] - held.values)


def sharpness(scores: Scores, held: Examples) -> float:
    """The factor that calibrates logits: one over their temperature.

    A few hundred rows hold only a few mistakes, and a sample that lacks one by luck would make the model too sure. So
    the labels are smoothed by Laplace's rule of succession, as in Platt scaling: they count one mistake more.
    """
    if not held.classes:
        return 1.0
    doubt = 1 / (count_groups(held.groups) + 2)
    targets = np.where(np.eye(held.classes, dtype=bool)[held.values], 1 - doubt, doubt / (held.classes - 1))

    def cost(logarithm: float) -> float:
        cross_entropy = -(targets * log_softmax(scores * np.exp(logarithm), 1)).sum()
        return float(cross_entropy + logarithm**2 / 2)

    return float(np.exp(minimize_scalar(cost, bounds=(-5, 3), method="bounded", options={"xatol": 0.01}).x))


def calibrated_loss(scores: Scores, held: Examples) -> float:
    return float(row_losses(scores * sharpness(scores, held), held).mean())


def shares_of(scores: Scores, held: Examples) -> Weights:
    """Shares in the best weighted mean of calibrated scores (models, rows, outputs). The first is never dropped."""

    def cost(logarithms: Weights) -> float:
        losses = row_losses(
            np.tensordot(softmax(logarithms[1:]), scores, 1) * np.exp(logarithms[0] * (held.classes > 0)), held
        )
        misfit = losses.sum() if held.classes else len(held) / 2 * np.log(losses.mean() + 1e-300)
        return float(misfit + logarithms[0] ** 2 / 2 + _PULL_TO_EQUAL / 2 * np.square(logarithms[1:]).sum())

    found = minimize(cost, np.zeros(len(scores) + 1), method="L-BFGS-B", bounds=[(-6, 6)] * (len(scores) + 1), tol=1e-5)
    shares = softmax(found.x[1:])
    shares[1:][shares[1:] < _LEAST_SHARE] = 0
    return shares / shares.sum()


def blend(scores: Scores, held: Examples) -> tuple[Weights, Weights]:
    """For scores (models, rows, outputs): the models' shares, and the factors whose weighted sum is calibrated."""
    factors = np.array([sharpness(own, held) for own in scores])
    if len(scores) == 1:
        return np.ones(1), factors
    shares = shares_of(scores * factors[:, None, None], held)
    return shares, shares * factors * sharpness(np.tensordot(shares * factors, scores, 1), held)
