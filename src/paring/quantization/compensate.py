"""Weights rounded so that each product's output comes as close to its float twin's as it can.

Products are fitted in the order in which they run. Each sees the inputs that the integer network really
gives it, and so also makes up for the errors before it.
"""

from collections.abc import Collection
from functools import partial

import torch

from paring.ir.blocks import Block
from paring.ir.layers import Product, times_inputs
from paring.ir.quantized import IntegerProduct
from paring.ir.recording import input_of
from paring.quantization.calibrate import least_scale, with_spread
from paring.quantization.weights import compensated, least_error
from paring.train.devices import mixed_precision
from paring.train.layerwise import Pair, Sample
from paring.train.least_squares import Moments, inverse_factor

_PLACES_FOR_EACH_INPUT = 32  # a feature map has far more places than a fit needs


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


def _observe(pair: Pair, block: Block, samples: list[Sample], integer: IntegerProduct, twin: Product) -> Moments:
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
            moments = moments or Moments(inputs, len(weight))
            moments.add(inputs, gaps @ weight.T)
    assert moments
    return moments


def _refit(integer: IntegerProduct, twin: Product, moments: Moments | None) -> None:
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
        cholesky = inverse_factor(covariance[order][:, order], (mean / spread).square().mean(), moments.count)
        weight = weight + (cholesky.T @ (cholesky @ cross[order]))[order.argsort()].T
        grid, codes = compensated(weight, precision, least, cholesky, order)
    integer.weight, integer.zero = codes.reshape(twin.weight.shape).to(torch.uint8), grid.zero
    integer.log_scale.copy_(grid.log_scale)
    if moments:
        integer.bias.copy_(twin.bias + miss + (twin.weight - integer.float_weight()).flatten(1) @ mean)
    else:
        integer.bias.copy_(twin.bias)
