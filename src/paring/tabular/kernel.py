"""A Gaussian process that learns how much each column matters. With a few hundred labels it is hard to beat."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paring.serve.tables import Features
from paring.tabular.examples import Examples, Scores
from paring.tabular.sharing import FEWEST_GROUPS, Groups

_STEPS, _RATE = 22, 0.17
_PRIOR = 1.5  # the precision of the logarithms of the columns' scales
_LEAST_NOISE = 2e-3
_JITTER = 1e-4  # keeps the weights small enough for float32
_ROWS_FOR_SCALES = 300
_MOST_CENTRES = 800
_MOST_ROWS = 20_000
_ROWS_AT_ONCE = 2048
_CENTRE_STEP = 1 / 8  # centres share rows, and exact ones would be equations that give those rows back
_LOGITS_IN_A_CLASS = 5.0  # it regresses on one-hot classes, and this makes roughly logits of that


def matern(rows: Tensor, centres: Tensor) -> Tensor:
    """(rows, centres): the Matérn 3/2 kernel of unit length."""
    squares = rows.square().sum(1, keepdim=True) + centres.square().sum(1) - 2 * rows @ centres.T
    distances = (3 * squares.clamp(min=1e-8)).sqrt()
    return (1 + distances) * (-distances).exp()


@dataclass(frozen=True)
class Kernel:
    """matern(x, centres) @ weights + x @ slopes + bias, where x is the features times `scale`."""

    scale: Tensor
    centres: Tensor
    weights: Tensor
    slopes: Tensor
    bias: Tensor

    def scores(self, features: Features) -> Scores:
        parts = (torch.from_numpy(features) * self.scale).split(_ROWS_AT_ONCE)
        return torch.cat([matern(x, self.centres) @ self.weights + x @ self.slopes + self.bias for x in parts]).numpy()


def fit_kernel(
    examples: Examples, pool: Features, pool_groups: Groups, owners: NDArray[np.intp], generator: np.random.Generator
) -> Kernel:
    """The posterior mean in the span of some centres, each the mean of a few rows of `pool`: so no row is stored."""
    examples = examples.sample(_MOST_ROWS, generator)
    targets = torch.tensor(
        np.eye(examples.classes)[examples.values] if examples.classes else examples.values[:, None]
    ).double()
    mean = targets.mean(0)
    deviation = float((targets - mean).square().mean().sqrt()) or 1.0
    features, targets = torch.from_numpy(examples.features), (targets - mean) / deviation
    order = torch.from_numpy(generator.permutation(len(examples)))
    few = order[:_ROWS_FOR_SCALES]
    scale, (curved, straight, noise) = _likeliest(features[few], targets[few].float(), torch.from_numpy(owners))

    drawn = generator.permutation(len(pool))[: 5 * _MOST_CENTRES]
    # A few large groups could fill the whole draw.
    drawn = np.union1d(drawn, np.unique(pool_groups, return_index=True)[1][:FEWEST_GROUPS])
    others, groups = torch.from_numpy(pool[drawn]), torch.from_numpy(pool_groups[drawn])
    nearest = _nearest_of_different_groups(features[order[:_MOST_CENTRES]] * scale, others * scale, groups)
    centres = (others[nearest].mean(1) / _CENTRE_STEP).round() * _CENTRE_STEP * scale
    scale, centres = scale.double(), centres.double()

    own = matern(centres, centres) + _JITTER * torch.eye(len(centres))
    gram = noise * torch.block_diag(own / curved, torch.eye(len(scale)) / straight)
    moments = torch.zeros(len(gram), targets.shape[1], dtype=torch.float64)
    for rows, wanted in zip(features.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True):
        basis = torch.cat([matern(rows * scale, centres), rows * scale], 1)
        gram += basis.T @ basis
        moments += basis.T @ wanted
    gain = _LOGITS_IN_A_CLASS if examples.classes else 1.0
    weights, slopes = (torch.linalg.solve(gram, moments) * deviation * gain).tensor_split([len(centres)])
    return Kernel(scale, centres, weights, slopes, mean * gain)


def _nearest_of_different_groups(seeds: Tensor, others: Tensor, groups: Tensor) -> Tensor:
    """(seeds, `FEWEST_GROUPS`): for each seed, the nearest of the `others` in each of the nearest groups."""
    distances, nearest = torch.cdist(seeds, others), []
    for _ in range(FEWEST_GROUPS):
        nearest.append(distances.argmin(1))
        distances.masked_fill_(groups == groups[nearest[-1], None], torch.inf)
    return torch.stack(nearest, 1)


def _likeliest(features: Tensor, targets: Tensor, owners: Tensor) -> tuple[Tensor, list[float]]:
    """By marginal likelihood: each feature's scale, and the variances of the Matérn part, the linear part and noise."""
    usual = (2 * float(features.var(0, correction=0).sum()) or 1.0) ** -0.5
    columns = torch.zeros(int(owners[-1]) + 1, requires_grad=True)
    shared = torch.tensor([0.0, 0.0, -2.0, -2.0], requires_grad=True)
    optimizer = torch.optim.Adam([columns, shared], _RATE, betas=(0.8, 0.95))
    identity = torch.eye(len(features))

    def settings() -> tuple[Tensor, Tensor]:
        return usual * (columns + shared[0]).exp()[owners], shared[1:].exp() + torch.tensor([0, 0, _LEAST_NOISE])

    with torch.enable_grad():
        for _ in range(_STEPS):
            scale, (curved, straight, noise) = settings()
            rows = features * scale
            covariance = curved * matern(rows, rows) + straight * rows @ rows.T + noise * identity
            factor, failed = torch.linalg.cholesky_ex(covariance.detach())
            if failed:  # rounding has outgrown the noise, so the fit is as close as it can be
                break
            inverse = torch.cholesky_inverse(factor)
            solved = inverse @ targets
            optimizer.zero_grad()
            # This has the gradient of the negative log likelihood, without differentiating the factorisation.
            slope = (covariance * (inverse - solved @ solved.T / targets.shape[1])).sum()
            (slope + _PRIOR * columns.square().sum()).backward()
            optimizer.step()
    scale, variances = settings()
    return scale.detach(), variances.tolist()
