"""Scales, zeros and integers for a weight: to the nearest, or with each error made up for by the weights after it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from paring.ir.quantized import stored_scale, weight_of
from paring.ir.quantizers import in_groups
from paring.serve.precision import Precision

_COLUMNS_AT_ONCE = 32
_OUTPUTS_AT_ONCE = 4096
_TRIED_SHARES = 10
_WAYS_TO_THE_FULL_SPAN = (0.0, 0.25, 0.5, 0.8)


@dataclass(frozen=True)
class WeightQuantizer:
    """Where the integers of a weight (outputs, inputs) lie. Both tensors are (outputs, groups)."""

    precision: Precision
    log_scale: Tensor
    zero: Tensor

    @property
    def scale(self) -> Tensor:
        return stored_scale(self.log_scale, self.precision)

    def nearest(self, weight: Tensor) -> Tensor:
        steps = in_groups(weight, self.precision.group) / self.scale[..., None]
        return steps.add_(self.zero[..., None]).round_().clamp_(0, self.precision.top).flatten(1)[:, : weight.shape[1]]

    def values(self, integers: Tensor) -> Tensor:
        return weight_of(integers, self.zero, self.scale, self.precision.group)


def spanning(weight: Tensor, precision: Precision, least_scale: Tensor) -> WeightQuantizer:
    """The grid with scale (max - min) / (2^bits - 1)."""
    return _spanning(*in_groups(weight, precision.group).aminmax(dim=-1), precision, least_scale, 1.0)


def _spanning(low: Tensor, high: Tensor, precision: Precision, least_scale: Tensor, share: float) -> WeightQuantizer:
    top, split = precision.top, precision.split
    if precision.group:
        low, high = low.clamp(max=0), high.clamp(min=0)
        zero = (-low / (high - low).clamp(min=1e-30) * top * split).round() / split
    else:
        high = torch.maximum(-low, high)
        low, zero = -high, torch.full_like(high, -(-top * split // 2) / split)
    return WeightQuantizer(precision, (share * (high - low) / top).maximum(least_scale).log(), zero)


def least_error(weight: Tensor, precision: Precision, least_scale: Tensor, importance: Tensor) -> WeightQuantizer:
    """The grid that clips as much as pays, each input counting by its `importance`."""
    groups, counts = in_groups(weight, precision.group), in_groups(importance, precision.group)
    low, high = groups.aminmax(dim=-1)
    # The fewer the integers, and the more weights that share them, the more it pays to clip.
    fewest_bits = min(0.85, precision.weight_bits * (0.18 if precision.group else 0.1))
    best, errors = _spanning(low, high, precision, least_scale, 1.0), torch.full_like(low, torch.inf)
    for share in torch.linspace(1, fewest_bits, _TRIED_SHARES).tolist():
        quantizer = _spanning(low, high, precision, least_scale, share)
        steps = torch.addcdiv(quantizer.zero[..., None], groups, quantizer.scale[..., None])
        error = steps.round().clamp_(0, precision.top).sub_(steps).square_().mul_(counts).sum(-1) * quantizer.scale**2
        better, errors = error < errors, error.minimum(errors)
        best = WeightQuantizer(
            precision, quantizer.log_scale.where(better, best.log_scale), quantizer.zero.where(better, best.zero)
        )
    return best


def compensated(
    weight: Tensor, precision: Precision, least_scale: Tensor, cholesky: Tensor, order: Tensor
) -> tuple[WeightQuantizer, Tensor]:
    """The grid and the integers with the least error in each output.

    `cholesky` is the upper factor of the inverse of the inputs' covariance, taken in `order`. Compensation
    makes clipping dearer than it is for nearest integers, so wider grids than theirs are tried too.
    """
    tight = least_error(weight, precision, least_scale, cholesky.diagonal()[order.argsort()] ** -2)
    full = spanning(weight, precision, least_scale)
    tried = torch.stack([tight.log_scale.lerp(full.log_scale, way) for way in _WAYS_TO_THE_FULL_SPAN])
    log_scales, integers = [], []
    for rows in torch.arange(len(weight), device=weight.device).split(_OUTPUTS_AT_ONCE):
        quantizer = WeightQuantizer(precision, tried[:, rows].flatten(0, 1), tight.zero[rows].repeat(len(tried), 1))
        found, errors = gptq(weight[rows].repeat(len(tried), 1), quantizer, cholesky, order)
        best = errors.view(len(tried), -1).argmin(0) * len(rows) + rows - rows[0]
        log_scales.append(quantizer.log_scale[best])
        integers.append(found[:, best][order.argsort()].T)
    return WeightQuantizer(precision, torch.cat(log_scales), tight.zero), torch.cat(integers)


def gptq(weight: Tensor, quantizer: WeightQuantizer, cholesky: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """GPTQ: each error is spread over the later inputs. Gives integers (inputs in order, outputs), and errors."""
    groups = (order // (quantizer.precision.group or len(order))).tolist()
    scales, zeros = quantizer.scale.T.contiguous().unbind(), quantizer.zero.T.contiguous().unbind()
    rest = weight.T[order].contiguous()
    shares = cholesky / cholesky.diagonal()[:, None]
    integers = torch.empty_like(rest)
    for start in range(0, len(order), _COLUMNS_AT_ONCE):
        end = start + _COLUMNS_AT_ONCE
        block, within = rest[start:end], shares[start:end, start:end]
        for index, (row, group, integer) in enumerate(zip(block, groups[start:end], integers[start:end], strict=True)):
            scale, zero = scales[group], zeros[group]
            torch.addcdiv(zero, row, scale, out=integer).round_().clamp_(0, quantizer.precision.top)
            row.addcmul_(zero - integer, scale)  # it now holds its error
            block[index + 1 :].addr_(within[index, index + 1 :], row, alpha=-1)
        rest[end:].addmm_(shares[start:end, end:].T, block, alpha=-1)
    return integers, cholesky.diagonal() ** -2 @ rest.square_()
