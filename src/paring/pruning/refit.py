"""Least squares for a layer whose inputs are taken away, and which of them it can best do without."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from paring.pruning.importance import Statistics
from paring.train.least_squares import damped_cholesky

# Added to the correlations' diagonal. It keeps dead or duplicate units from breaking the factorisation,
# and a refit on few tokens from straying far from the trained weights.
_DAMPING = 0.03


class Refit:
    """For a weight (outputs, inputs). Its inputs come in equal units, one for each of the statistics' effects."""

    def __init__(self, weight: Tensor, statistics: Statistics) -> None:
        variance = statistics.covariance.diagonal()
        self._deviation = variance.clamp(min=float(variance.mean()) * 1e-4 + 1e-12).sqrt()
        correlation = statistics.covariance / torch.outer(self._deviation, self._deviation)
        ridge = torch.full_like(variance, _DAMPING + 0.1 * len(variance) / statistics.tokens)
        self._correlation, self._factor = damped_cholesky(correlation.fill_diagonal_(1), ridge)
        self._size = len(variance) // len(statistics.effect)
        self._statistics = statistics
        self._weight = (weight.detach() * self._deviation).T.contiguous()  # (inputs, outputs)

    def without(self, going: Tensor, staying: Tensor) -> tuple[Tensor, Tensor]:
        """The weight with which the `staying` units best do the work of all, and what to add to the bias."""
        gone, kept = _columns(going, self._size), _columns(staying, self._size)
        factor = torch.linalg.cholesky(_part(self._correlation, kept, kept))
        takeover = torch.cholesky_solve(_part(self._correlation, kept, gone) @ self._weight[gone], factor)
        weight, mean = (self._weight[kept] + takeover).T / self._deviation[kept], self._statistics.mean
        return weight, (mean / self._deviation) @ self._weight - weight @ mean[kept]

    def start(self) -> "_Remainder":
        energy = _energy(self._weight, _blocks(self._correlation, self._size)).clamp(min=1e-20)
        inverse = torch.cholesky_inverse(self._factor).contiguous()
        return _Remainder(self._weight, inverse, self._statistics.effect / energy, self._size)


@dataclass(frozen=True)
class _Remainder:
    """The units that are left, refitted, with the inverse of their correlations (optimal brain surgeon)."""

    weight: Tensor
    inverse: Tensor
    sensitivity: Tensor  # the harm, for each unit of variance that a unit's loss leaves unexplained
    size: int

    def alone(self) -> Tensor:
        """The loss from dropping each unit by itself."""
        return self.sensitivity * _energy(self.weight, torch.linalg.inv(_blocks(self.inverse, self.size)))

    def in_turn(self, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The loss from dropping each chosen unit after those before it, and the factors that give it."""
        gone = _columns(chosen, self.size)
        factor = torch.linalg.cholesky(_part(self.inverse, gone, gone))
        moved = torch.linalg.solve_triangular(factor, self.weight[gone], upper=False)
        return self.sensitivity[chosen] * moved.reshape(len(chosen), -1).square().sum(1), factor, moved

    def without(self, going: Tensor, staying: Tensor) -> tuple[Tensor, "_Remainder"]:
        saliency, factor, moved = self.in_turn(going)
        gone, kept = _columns(going, self.size), _columns(staying, self.size)
        across = torch.linalg.solve_triangular(factor, _part(self.inverse, gone, kept), upper=False)
        weight = self.weight[kept].addmm_(across.T, moved, alpha=-1)
        inverse = _part(self.inverse, kept, kept).addmm_(across.T, across, alpha=-1)
        return saliency, _Remainder(weight, inverse, self.sensitivity[staying], self.size)


def ranking(refits: Sequence[Refit], step: int) -> tuple[Tensor, Tensor]:
    """The units that all these layers read, from the least needed, and the loss from dropping each after those before.

    Units go in groups, of a multiple of `step`. After each the rest are refitted, so that of two units that do
    the same job, one is kept.
    """
    remainders = [refit.start() for refit in refits]
    units = torch.arange(len(remainders[0].sensitivity), device=remainders[0].weight.device)
    order, saliencies = [], []
    while len(units):
        count = max(1, len(units) // (4 * step)) * step
        # Each of two twins looks spare when taken alone. In turn, the second doesn't.
        weak, strong = (
            torch.stack([remainder.alone() for remainder in remainders]).sum(0).argsort().tensor_split([2 * count])
        )
        in_turn = torch.stack([remainder.in_turn(weak)[0] for remainder in remainders]).sum(0)
        going, spared = weak[in_turn.argsort()].tensor_split([count])
        staying = torch.cat([spared, strong])
        after = [remainder.without(going, staying) for remainder in remainders]
        order.append(units[going])
        saliencies.append(torch.stack([saliency for saliency, _ in after]).sum(0))
        remainders, units = [remainder for _, remainder in after], units[staying]
    return torch.cat(order), torch.cat(saliencies).clamp(min=0)


def _columns(units: Tensor, size: int) -> Tensor:
    return (units[:, None] * size + torch.arange(size, device=units.device)).flatten()


def _blocks(matrix: Tensor, size: int) -> Tensor:
    """(units, size, size): each unit's own block of a square matrix."""
    units = len(matrix) // size
    return matrix.reshape(units, size, units, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1)


def _energy(weight: Tensor, blocks: Tensor) -> Tensor:
    """For each unit, the variance that its weights make from inputs with these covariances."""
    columns = weight.reshape(len(blocks), blocks.shape[1], -1)
    return ((blocks @ columns) * columns).sum((1, 2))


def _part(matrix: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return matrix[rows].gather(1, columns.expand(len(rows), -1))
