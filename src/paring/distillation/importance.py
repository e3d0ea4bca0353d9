"""How much each head and neuron matters, once the others have been refitted to stand in for it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from paring.graph.capture import Batch
from paring.graph.network import Network
from paring.graph.stack import Packing, Sublayer
from paring.train.devices import mixed_precision

# Added to the correlations' diagonal. It keeps dead or duplicate units from breaking the factorisation,
# and a refit on few tokens from straying far from the trained weights.
_DAMPING = 0.03


@dataclass(frozen=True)
class Activity:
    """What a sublayer's units did on a batch, a line for each token."""

    inputs: Tensor  # (tokens, width), what its first product read
    values: Tensor  # (tokens, inner), what its units gave
    output: Tensor  # (tokens, width), what its last product made of them
    rows: Tensor  # (tokens,) the row that each belongs to; tokens past its end are filler
    packing: Packing
    narrow: bool


@contextmanager
def record(network: Network) -> Iterator[dict[Sublayer, Activity]]:
    """While this is open, the dict holds the latest activity of each sublayer that has units."""
    activity: dict[Sublayer, Activity] = {}
    seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    first_only = dict(network.sublayers())

    def mark_product(product: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        seen[product] = inputs[0], output

    def mark(layer: Sublayer, inputs: tuple[Tensor, Packing, bool], _: Tensor) -> None:
        _, packing, narrow = inputs
        count, length = packing.mask.shape
        rows = (
            torch.arange(count).to(packing.tokens) if first_only[layer] else packing.tokens[: packing.count] // length
        )
        activity[layer] = Activity(seen[layer.expand][0], *seen[layer.project], rows, packing, narrow)

    with ExitStack() as markers:
        for layer in first_only:
            if layer.units:
                markers.enter_context(layer.expand.register_forward_hook(mark_product))
                markers.enter_context(layer.project.register_forward_hook(mark_product))
                markers.enter_context(layer.register_forward_hook(mark))
        yield activity


class Statistics:
    """The moments of a sublayer's unit outputs, and each unit's effect on the model's output."""

    def __init__(self, first: Tensor, units: int) -> None:
        # Moments are taken about the first batch's mean, where low precision does no harm.
        self._origin = first.float().mean(0)
        self._sum = torch.zeros_like(self._origin)
        self._products = self._origin.new_zeros(len(self._origin), len(self._origin))
        self.tokens = 0
        self.effect = self._origin.new_zeros(units)

    def add(self, values: Tensor) -> Tensor:
        """Count these (tokens, inner) values, and return them roughly centred."""
        centred = values.float() - self._origin
        with mixed_precision(values.device):
            self._products += centred.T @ centred
        self._sum += centred.sum(0)
        self.tokens += len(values)
        return centred

    def mean(self) -> Tensor:
        return self._origin + self._sum / self.tokens

    def covariance(self) -> Tensor:
        shift = self._sum / self.tokens
        return self._products / self.tokens - torch.outer(shift, shift)


def random_direction(outputs: Tensor, generator: torch.Generator) -> Tensor:
    """Random signs. One backward pass along them estimates the squared effects on all outputs at once."""
    direction = torch.randn(outputs.shape, generator=generator).sign().to(outputs)
    if outputs.shape[1:] == (2,):
        direction[:, 1] = -direction[:, 0]  # of two logits, only the difference matters
    return direction


def observe(network: Network, batches: Iterable[Batch], generator: torch.Generator) -> dict[Sublayer, Statistics]:
    """Statistics for every sublayer that has units.

    A unit's effect is the squared change in the output if it were held at its mean, to first order.
    """
    statistics: dict[Sublayer, Statistics] = {}
    with record(network) as activity:
        for batch in batches:
            with torch.enable_grad(), mixed_precision(network.device):
                outputs = network(**batch)
            direction = random_direction(outputs, generator)
            gradients = torch.autograd.grad(outputs, [item.values for item in activity.values()], direction)
            effects = {}
            for (layer, item), gradient in zip(activity.items(), gradients, strict=True):
                values = item.values.detach()[: len(item.rows)]
                if layer not in statistics:
                    statistics[layer] = Statistics(values, layer.units)
                effects[layer] = _effects(statistics[layer].add(values), gradient[: len(values)], item, layer.units)
            # A few rows near the decision boundary would otherwise decide everything.
            weights = torch.cat(list(effects.values()), 1).sum(1).clamp(min=1e-20) ** -0.5
            for layer, effect in effects.items():
                statistics[layer].effect += weights @ effect
    return statistics


def _effects(centred: Tensor, gradient: Tensor, item: Activity, units: int) -> Tensor:
    """(rows, units), from the units' outputs and the gradient for them, both (tokens, inner).

    The first term is the change where a unit really fires. The second is that of the same variance landing
    on any token, as a refit's error does. It guards the few units with huge outputs on special tokens: the
    norm after them saturates, so that their own gradient is next to zero, yet the model fails without them.
    """

    def by_row(values: Tensor) -> Tensor:
        rows = values.new_zeros(len(item.packing.mask), values.shape[1]).index_add_(0, item.rows, values)
        return rows.view(len(rows), units, -1).sum(2)

    return by_row(centred * gradient).square() + by_row(gradient.square() * centred.square().mean(0))


class Refit:
    """Least squares for a sublayer's last product, as its units are taken away."""

    def __init__(self, layer: Sublayer, statistics: Statistics) -> None:
        covariance = statistics.covariance()
        variance = covariance.diagonal()
        self._spread = variance.clamp(min=float(variance.mean()) * 1e-4 + 1e-12).sqrt()
        self._correlation = covariance / torch.outer(self._spread, self._spread)
        damping = _DAMPING + 0.1 * len(variance) / statistics.tokens
        for factor in (1, 4, 16, 1e3):  # low precision can leave nearly equal units a little indefinite
            self._correlation.diagonal().fill_(1 + damping * factor)
            self._factor, failed = torch.linalg.cholesky_ex(self._correlation)
            if not failed:
                break
        self._size = layer.mixer.size
        self._mean = statistics.mean()
        self._weight = (layer.project.weight.detach() * self._spread).T.contiguous()  # (inner, width)
        self._bias = layer.project.bias.detach() + layer.project.weight.detach() @ self._mean
        self._sensitivity = statistics.effect / self._energy(self._weight, self._blocks(self._correlation)).clamp(
            min=1e-20
        )

    def ranking(self, step: int) -> tuple[Tensor, Tensor]:
        """The units from the least to the most needed, and the harm of losing each after those before it.

        Units go in groups, of a multiple of `step`. After each the rest are refitted, so that of two
        units that do the same job, one is kept (optimal brain surgeon).
        """
        inverse = torch.cholesky_inverse(self._factor).contiguous()
        weight = self._weight
        units = torch.arange(len(self._sensitivity), device=weight.device)
        order, harms = [], []

        def in_turn(chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """The harm of losing each chosen unit after those before it, and the factors that give it."""
            gone = self.columns(chosen)
            factor = torch.linalg.cholesky(_part(inverse, gone, gone))
            moved = torch.linalg.solve_triangular(factor, weight[gone], upper=False)
            return self._sensitivity[units[chosen]] * moved.reshape(len(chosen), -1).square().sum(1), factor, moved

        while len(units):
            alone = self._sensitivity[units] * self._energy(weight, torch.linalg.inv(self._blocks(inverse)))
            count = max(1, len(units) // (4 * step)) * step
            # Each of two twins looks spare when taken alone. In turn, the second doesn't.
            weak, strong = alone.argsort().tensor_split([2 * count])
            going, spared = weak[in_turn(weak)[0].argsort()].tensor_split([count])
            staying = torch.cat([spared, strong])
            harm, factor, moved = in_turn(going)
            order.append(units[going])
            harms.append(harm)
            kept = self.columns(staying)
            across = torch.linalg.solve_triangular(factor, _part(inverse, self.columns(going), kept), upper=False)
            weight = weight[kept].addmm_(across.T, moved, alpha=-1)
            inverse = _part(inverse, kept, kept).addmm_(across.T, across, alpha=-1)
            units = units[staying]
        return torch.cat(order), torch.cat(harms).clamp(min=0)

    def without(self, going: Tensor, staying: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias with which the `staying` units best do the work of all."""
        gone, kept = self.columns(going), self.columns(staying)
        factor = torch.linalg.cholesky(_part(self._correlation, kept, kept))
        takeover = torch.cholesky_solve(_part(self._correlation, kept, gone) @ self._weight[gone], factor)
        weight = (self._weight[kept] + takeover).T / self._spread[kept]
        return weight, self._bias - weight @ self._mean[kept]

    def columns(self, units: Tensor) -> Tensor:
        return (units[:, None] * self._size + torch.arange(self._size, device=units.device)).flatten()

    def _blocks(self, matrix: Tensor) -> Tensor:
        """(units, size, size): each unit's own block of a square matrix."""
        units = len(matrix) // self._size
        return matrix.reshape(units, self._size, units, self._size).diagonal(dim1=0, dim2=2).permute(2, 0, 1)

    def _energy(self, weight: Tensor, blocks: Tensor) -> Tensor:
        """For each unit, the variance that its weights make from inputs with these covariances."""
        columns = weight.reshape(len(blocks), self._size, -1)
        return ((blocks @ columns) * columns).sum((1, 2))


def _part(matrix: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return matrix[rows].gather(1, columns.expand(len(rows), -1))
