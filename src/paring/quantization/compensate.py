"""Weights rounded so that each layer's output comes as close to its float counterpart's as it can.

Layers are fitted in the order in which they run. Each sees the inputs that the integer network really
gives it, and so also makes up for the errors before it.
"""

from collections.abc import Collection
from functools import partial

import torch

from paring.ir.blocks import Block
from paring.ir.layers import Layer, times_inputs
from paring.ir.quantized import QuantizedLayer
from paring.ir.recording import first_call
from paring.quantization.calibrate import least_scale, with_channel_scale
from paring.quantization.weights import compensated, least_error
from paring.train.devices import mixed_precision
from paring.train.layerwise import Pair, Sample
from paring.train.least_squares import Damping, Moments, inverse_factor

_POSITIONS_FOR_EACH_INPUT = 32  # a feature map has far more positions than a fit needs


@torch.no_grad()
def compensate(pair: Pair, block: Block, samples: list[Sample], plain: Collection[str]) -> None:
    """Fit the integers, scales and biases of this block's layers anew, in place.

    Those in `plain` are embedding tables too, so their weights must stay near their own values.
    """
    for path in block.layers:
        integer, float_model = pair.network.get_submodule(path), pair.float_model.get_submodule(path)
        if isinstance(integer, QuantizedLayer) and isinstance(float_model, Layer):
            moments = (
                _observe(pair, block, samples, integer, float_model)
                if float_model.form.groups == 1 and path not in plain
                else None
            )
            _refit(integer, float_model, moments)


def _observe(pair: Pair, block: Block, samples: list[Sample], integer: QuantizedLayer, float_model: Layer) -> Moments:
    moments, generator, weight = None, torch.Generator().manual_seed(0), float_model.weight.flatten(1)
    with mixed_precision(weight.device):
        for sample in samples:
            wanted = first_call(float_model, partial(block, pair.float_model, sample.batch, sample.float_stream)).input
            given = integer.rounded(
                first_call(integer, partial(block, pair.network, sample.batch, sample.stream)).input
            )
            views = [float_model.form.patches(values, float_model.weight) for values in (given, wanted - given)]
            positions = views[0].shape[: 1 - float_model.weight.ndim]
            if float_model.weight.ndim > 2:
                count = max(256, _POSITIONS_FOR_EACH_INPUT * min(weight.shape[1], 1024) // len(samples))
                chosen = torch.unravel_index(torch.randperm(positions.numel(), generator=generator)[:count], positions)
                views = [view[chosen] for view in views]
            inputs, gaps = (view.reshape(-1, weight.shape[1]) for view in views)
            moments = moments or Moments(inputs, len(weight))
            moments.add(inputs, gaps @ weight.T)
    assert moments
    return moments


def _refit(integer: QuantizedLayer, float_model: Layer, moments: Moments | None) -> None:
    """Without moments, as for a convolution in groups, only the range is fitted."""
    precision, weight = integer.precision, with_channel_scale(float_model, integer.input).flatten(1)
    least = least_scale(float_model.bias, integer.input, integer.output)
    if moments is None:
        quantizer = least_error(weight, precision, least, torch.ones_like(weight[0]))
        integers = quantizer.nearest(weight)
    else:
        mean, covariance, miss, cross = moments.finish()
        channel_scale = torch.ones_like(float_model.weight[:1])
        if integer.input and integer.input.channel_scale is not None:
            channel_scale = times_inputs(channel_scale, integer.input.channel_scale, 1)
        channel_scale = channel_scale.flatten()
        covariance, cross = covariance / torch.outer(channel_scale, channel_scale), cross / channel_scale[:, None]
        order = covariance.diagonal().argsort(descending=True)
        ridge = Damping().ridge(covariance, mean / channel_scale, moments.count)
        cholesky = inverse_factor(covariance[order][:, order], ridge[order])
        weight = weight + (cholesky.T @ (cholesky @ cross[order]))[order.argsort()].T
        quantizer, integers = compensated(weight, precision, least, cholesky, order)
    integer.weight, integer.zero = integers.reshape(float_model.weight.shape).to(torch.uint8), quantizer.zero
    integer.log_scale.copy_(quantizer.log_scale)
    if moments:
        integer.bias.copy_(float_model.bias + miss + (float_model.weight - integer.float_weight()).flatten(1) @ mean)
    else:
        integer.bias.copy_(float_model.bias)
