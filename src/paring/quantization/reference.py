"""An integer network in true integer arithmetic: what the simulation and the exported file are both held to."""

from contextlib import ExitStack

import torch
from torch import Tensor

from paring.ir.layers import Window
from paring.ir.network import Batch, Network
from paring.ir.quantized import QuantizedLayer
from paring.ir.quantizers import group_steps, token_gains


@torch.no_grad()
def run_in_integers(network: Network, batch: Batch) -> Tensor:
    """The output when each layer with rounded activations is 32-bit sums, then one rescale. It runs on a CPU."""
    with ExitStack() as hooks:
        for layer in network.find(QuantizedLayer).values():
            if layer.precision.activation_bits:
                hooks.enter_context(layer.register_forward_hook(lambda layer, inputs, _: integer_layer(layer, *inputs)))
        return network(**batch)


def integer_layer(layer: QuantizedLayer, inputs: Tensor) -> Tensor:
    if layer.input is None:
        return _in_groups(layer, inputs)
    quantizer, form = layer.input, layer.form
    zero = int(quantizer.zero())
    gains = 1.0 if quantizer.peak is None else token_gains(inputs, quantizer.peak)
    steps = (inputs / gains / quantizer.step()).round().clamp(-zero, quantizer.top - zero).to(torch.int32)
    patches = form.patches(steps, layer.weight).flatten(1 - layer.weight.ndim)
    weights = layer.whole_steps()[:, 0].chunk(form.groups)
    sums = torch.cat(
        [some @ weight.T for some, weight in zip(patches.chunk(form.groups, -1), weights, strict=True)], -1
    )
    if not isinstance(form, Window) or layer.output is None:
        return sums * layer.sum_scale() * gains + layer.bias
    outputs = ((sums + layer.bias_steps().to(torch.int32)) * layer.sum_scale()).movedim(-1, 1)
    return layer.output(outputs.relu() if form.relu else outputs)


def _in_groups(layer: QuantizedLayer, inputs: Tensor) -> Tensor:
    precision = layer.precision
    assert precision.activation_bits and precision.group
    steps, scales = group_steps(inputs, precision.activation_bits, precision.group)
    weights, weight_scales = layer.whole_steps(), layer.scale() / precision.split
    outputs: Tensor = layer.bias
    for group in range(weights.shape[1]):
        sums = steps[..., group, :].to(torch.int32) @ weights[:, group].T
        outputs = outputs + sums * (scales[..., group, :] * weight_scales[:, group])
    return outputs
