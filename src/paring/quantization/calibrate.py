"""Choosing scales and offsets by least error, from what each product sees on sample data."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from paring.graph.capture import Batch
from paring.graph.layers import ACTIVATION_LIMIT, WEIGHT_LIMIT, IntegerLinear, IntegerTable, Linear, Table
from paring.graph.network import Network

# Smaller matrices and tables gain nothing from integers, and a model's last product is often one of them.
_SMALLEST_WEIGHT = 4096
_SMALLEST_TABLE_ENTRIES = 1000
_FINE_SHARE = 1 / 20  # of a table's entries
_SAMPLES_PER_BATCH = 192
# Smoothing is one more pass over the activations, so it is used only where the error is large without it.
_ERROR_WORTH_SMOOTHING = 1e-3


@torch.no_grad()
def quantize_tables(network: Network, bits: int, token_counts: Tensor | None = None) -> None:
    """Replace the large float embedding tables, in place. No entry is ever dropped.

    A few tokens make up most of any text, so in a table of tokens the commonest keep 8 bits.
    """
    for path, table in network.find(Table).items():
        if len(table.weight) >= _SMALLEST_TABLE_ENTRIES:
            mean = table.weight.mean(0)
            blocks = [_signed_codes(block - mean, bits) for block in table.weight.split(512)]
            codes, scale = map(torch.cat, zip(*blocks, strict=True))
            if token_counts is not None and len(token_counts) <= len(codes):
                counts, tokens = token_counts.to(mean.device).topk(int(len(token_counts) * _FINE_SHARE))
                common = tokens[counts > 0]
                codes[common], scale[common] = _signed_codes(table.weight[common] - mean, 8)
            network.set_submodule(path, IntegerTable(codes, scale, mean, bits))


def _signed_codes(entries: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Codes (entries, width) and scales (entries, 1), found by alternating least squares."""
    lowest, highest = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    widest = entries.abs().amax(1, keepdim=True) / highest
    # With few levels, clipping the tails costs less than the coarser steps that would cover them.
    scale = torch.minimum(widest, entries.square().mean(1, keepdim=True).sqrt() * 0.36).clamp(min=1e-12)
    for _ in range(3):
        codes = (entries / scale).round().clamp(lowest, highest)
        fitted = (codes * entries).sum(1, keepdim=True) / codes.square().sum(1, keepdim=True).clamp(min=1)
        scale = fitted.clamp(min=1e-12)
    return codes.to(torch.int8), scale


@torch.no_grad()
def quantize_products(network: Network, batches: Iterable[Batch]) -> None:
    """Replace the large float products by integer ones, in place."""
    products = {path: p for path, p in network.find(Linear).items() if p.weight.numel() >= _SMALLEST_WEIGHT}
    samples: dict[str, list[Tensor]] = defaultdict(list)
    extremes: dict[str, list[Tensor]] = defaultdict(list)

    def mark(path: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        values = inputs[0].flatten(0, -2)
        # An even spread, not a stride: a stride could meet the same position in every row.
        chosen = torch.randperm(len(values), generator=generator)[:_SAMPLES_PER_BATCH]
        samples[path].append(values[chosen].float())
        extremes[path].append(torch.stack([values.amin(0), values.amax(0)]).float())

    generator = torch.Generator().manual_seed(0)
    with ExitStack() as markers:
        for path, product in products.items():
            markers.enter_context(product.register_forward_pre_hook(partial(mark, path)))
        for batch in batches:
            network(**batch)
    for path in list(samples):
        network.set_submodule(path, calibrate(products[path], torch.cat(samples.pop(path)), torch.cat(extremes[path])))


@torch.no_grad()
def calibrate(product: Linear, samples: Tensor, extremes: Tensor) -> IntegerLinear:
    """The integer form of a product, given some of its inputs and their extremes, both (any, inputs)."""
    plain, error = _fit(product, samples, extremes, None)
    if error < _ERROR_WORTH_SMOOTHING:
        return plain
    smoothed, smoothed_error = _fit(product, samples, extremes, _smoothing(product.weight, extremes))
    return smoothed if smoothed_error < error / 2 else plain


def _smoothing(weight: Tensor, extremes: Tensor) -> Tensor:
    """Factors for the input channels that share their spread between activations and weights."""
    reach, gain = extremes.abs().amax(0), weight.abs().amax(0)
    # A channel that was quiet in the sample may not be later, so none is amplified past the typical one.
    reach = reach.clamp(min=float(reach.median()) + 1e-12)
    return (gain.clamp(min=float(gain.max()) * 1e-4 + 1e-12) / reach).sqrt()


def _fit(product: Linear, samples: Tensor, extremes: Tensor, smoothing: Tensor | None) -> tuple[IntegerLinear, float]:
    """An integer product, and its squared error as a share of the float output's variance."""
    factors = torch.ones_like(samples[0]) if smoothing is None else smoothing
    integer = IntegerLinear(product.weight / factors, product.bias.clone(), smoothing)
    integer.log_weight_scale.copy_((integer.weight.abs().amax(1).clamp(min=1e-12) / WEIGHT_LIMIT).log())
    inputs = samples * factors
    scale, zero_point = _input_range(inputs, extremes * factors, integer.weight.square().sum(0))
    integer.log_input_scale.copy_(scale.log())
    integer.input_offset.copy_(zero_point)
    rounded = (integer.input_codes(samples) - zero_point) * scale
    weight = integer.weight_codes() * integer.weight_scale()[:, None]
    integer.bias.add_(integer.weight @ inputs.mean(0) - weight @ rounded.mean(0))
    # Rounding errors are close to independent, so their effects add up without a full product.
    error = (rounded - inputs).var(0, correction=0) @ weight.square().sum(0)
    error += inputs.var(0, correction=0) @ (weight - integer.weight).square().sum(0)
    signal = product(samples[:: len(samples) // 128 + 1]).float().var(0, correction=0).sum()
    return integer, float(error / signal.clamp(min=1e-20))


def _input_range(samples: Tensor, extremes: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero point with the least error, each channel counting by its effect on the output."""
    low, high = extremes.min().clamp(max=0), extremes.max().clamp(min=0)
    ranges = []
    for share in (1.0, 0.8, 0.6):
        # Only the longer side is cut short: after an activation, the other has no tail.
        reach = share * torch.maximum(-low, high)
        start, end = low.clamp(min=-reach), high.clamp(max=reach)
        scale = ((end - start) / ACTIVATION_LIMIT).clamp(min=1e-12)
        zero_point = (-start / scale).round()
        rounded = (samples / scale).round_().clamp_(-zero_point, ACTIVATION_LIMIT - zero_point).mul_(scale)
        ranges.append((float(rounded.sub_(samples).square_().sum(0) @ gain), scale, zero_point))
    return min(ranges, key=lambda choice: choice[0])[1:]
