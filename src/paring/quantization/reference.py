"""An integer network in true integer arithmetic: what the simulation and the exported file are both held to."""

from contextlib import ExitStack

import torch
from torch import Tensor

from paring.ir.capture.program import Batch
from paring.ir.layers import Window
from paring.ir.network import Network
from paring.ir.quantized import IntegerProduct
from paring.ir.quantizers import group_steps, token_gains


@torch.no_grad()
def run_in_integers(network: Network, batch: Batch) -> Tensor:
    """The output when each product with rounded activations is 32-bit sums, then one rescale. It runs on a CPU."""
    with ExitStack() as hooks:
        for product in network.find(IntegerProduct).values():
            if product.precision.activation_bits:
                hooks.enter_context(product.register_forward_hook(lambda it, inputs, _: integer_product(it, *inputs)))
        return network(**batch)


def integer_product(product: IntegerProduct, inputs: Tensor) -> Tensor:
    if product.input is None:
        return _in_groups(product, inputs)
    grid, form = product.input, product.form
    zero = int(grid.zero())
    gains = 1.0 if grid.peak is None else token_gains(inputs, grid.peak)
    steps = (inputs / gains / grid.step()).round().clamp(-zero, grid.top - zero).to(torch.int32)
    patches = form.patches(steps, product.weight).flatten(1 - product.weight.ndim)
    weights = product.whole_steps()[:, 0].chunk(form.groups)
    sums = torch.cat(
        [some @ weight.T for some, weight in zip(patches.chunk(form.groups, -1), weights, strict=True)], -1
    )
    if not isinstance(form, Window) or product.output is None:
        return sums * product.sum_scale() * gains + product.bias
    outputs = ((sums + product.bias_steps().to(torch.int32)) * product.sum_scale()).movedim(-1, 1)
    return product.output(outputs.relu() if form.relu else outputs)


def _in_groups(product: IntegerProduct, inputs: Tensor) -> Tensor:
    precision = product.precision
    assert precision.activation_bits and precision.group
    steps, scales = group_steps(inputs, precision.activation_bits, precision.group)
    weights, weight_scales = product.whole_steps(), product.scale() / precision.split
    outputs: Tensor = product.bias
    for group in range(weights.shape[1]):
        sums = steps[..., group, :].to(torch.int32) @ weights[:, group].T
        outputs = outputs + sums * (scales[..., group, :] * weight_scales[:, group])
    return outputs
