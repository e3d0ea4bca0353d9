"""Weights rounded so that each product's output comes as close to its float twin's as it can.

Products are fitted in the order in which they run. Each sees the inputs that the integer network really
gives it, and so also makes up for the errors before it.
"""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor

from paring.graph.blocks import Block
from paring.graph.integers import IntegerProduct
from paring.graph.layers import Product, times_inputs
from paring.graph.markers import input_of
from paring.quantization.calibrate import least_scale, with_spread
from paring.quantization.walk import Pair, Sample
from paring.quantization.weights import compensated, least_error
from paring.train.devices import mixed_precision

_PLACES_FOR_EACH_INPUT = 32  # a feature map has far more places than a fit needs
_DAMPING = 0.01


class _Moments:
    """Of a product's inputs, and of how far its float weight would miss the twin's outputs on them."""

    def __init__(self, inputs: Tensor, outputs: int) -> None:
        # Moments are taken about the first batch's mean, where low precision does no harm.
        self._origin = inputs.float().mean(0)
        width = len(self._origin)
        self._sums = self._origin.new_zeros(width + outputs)
        self._products = self._origin.new_zeros(width, width + outputs)
        self.count = 0

    def add(self, inputs: Tensor, misses: Tensor) -> None:
        both = torch.cat([(inputs - self._origin).to(misses.dtype), misses], 1)
        self._products += both[:, : len(self._origin)].T @ both
        self._sums += both.sum(0, dtype=torch.float32)
        self.count += len(inputs)

    def finish(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The inputs' mean and covariance; the misses' mean, and their covariance (inputs, outputs) with the inputs."""
        width, means = len(self._origin), self._sums / self.count
        covariance = (self._products / self.count).addr_(means[:width], means, alpha=-1)
        return self._origin + means[:width], covariance[:, :width], means[width:], covariance[:, width:]


@torch.no_grad()
def compensate(pair: Pair, block: Block, samples: list[Sample], plain: Collection[str]) -> None:
    """Fit the codes, scales and biases of this block's products anew, in place.

    Those in `plain` are embedding tables too, so their weights must stay near their own values.
    """
    for path in block.products:
        integer, twin = pair.network.get_submodule(path), pair.twin.get_submodule(path)
        if isinstance(integer, IntegerProduct) and isinstance(twin, Product):
            moments = (
                _observe(pair, block, samples, integer, twin) if twin.form.groups == 1 and path not in plain else None
            )
            _refit(integer, twin, moments)


def _observe(pair: Pair, block: Block, samples: list[Sample], integer: IntegerProduct, twin: Product) -> _Moments:
    moments, generator, weight = None, torch.Generator().manual_seed(0), twin.weight.flatten(1)
    with mixed_precision(weight.device):
        for sample in samples:
            wanted = input_of(twin, partial(block, pair.twin, sample.batch, sample.twin_stream))
            given = integer.rounded(input_of(integer, partial(block, pair.network, sample.batch, sample.stream)))
            views = [twin.form.patches(it, twin.weight) for it in (given, wanted - given)]
            places = views[0].shape[: 1 - twin.weight.ndim]
            if twin.weight.ndim > 2:
                count = max(256, _PLACES_FOR_EACH_INPUT * min(weight.shape[1], 1024) // len(samples))
                chosen = torch.unravel_index(torch.randperm(places.numel(), generator=generator)[:count], places)
                views = [view[chosen] for view in views]
            inputs, gaps = (view.reshape(-1, weight.shape[1]) for view in views)
            moments = moments or _Moments(inputs, len(weight))
            moments.add(inputs, gaps @ weight.T)
    assert moments
    return moments


def _refit(integer: IntegerProduct, twin: Product, moments: _Moments | None) -> None:
    """Without moments, as for a convolution in groups, only the range is fitted."""
    precision, weight = integer.precision, with_spread(twin, integer.input).flatten(1)
    least = least_scale(twin.bias, integer.input, integer.output)
    if moments is None:
        grid = least_error(weight, precision, least, torch.ones_like(weight[0]))
        codes = grid.nearest(weight)
    else:
        mean, covariance, miss, cross = moments.finish()
        spread = torch.ones_like(twin.weight[:1])
        if integer.input and integer.input.spread is not None:
            spread = times_inputs(spread, integer.input.spread, 1)
        spread = spread.flatten()
        covariance, cross = covariance / torch.outer(spread, spread), cross / spread[:, None]
        order = covariance.diagonal().argsort(descending=True)
        cholesky = _inverse_factor(covariance[order][:, order], (mean / spread).square().mean(), moments.count)
        weight = weight + (cholesky.T @ (cholesky @ cross[order]))[order.argsort()].T
        grid, codes = compensated(weight, precision, least, cholesky, order)
    integer.weight, integer.zero = codes.reshape(twin.weight.shape).to(torch.uint8), grid.zero
    integer.log_scale.copy_(grid.log_scale)
    if moments:
        integer.bias.copy_(twin.bias + miss + (twin.weight - integer.float_weight()).flatten(1) @ mean)
    else:
        integer.bias.copy_(twin.bias)


def _inverse_factor(covariance: Tensor, level: Tensor, count: int) -> Tensor:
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
