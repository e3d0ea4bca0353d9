"""What heads, neurons and residual channels cost, measured in the runtime as the model will be served."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from paring.backends.backend import Backend
from paring.ir.attention import Attention
from paring.ir.experts import Neurons
from paring.ir.layers import Linear
from paring.ir.network import Network
from paring.ir.quantized import QuantizedLayer
from paring.ir.quantizers import ActivationQuantizer
from paring.ir.stack import Padding, Stack
from paring.ir.sublayer import Sublayer
from paring.passes.prices import Price, unit_step
from paring.serve.precision import Precision
from paring.train.schedule import Schedule

_COPIES = 4  # of the timed sublayer in one graph, so that it stands out from the cost of a call
_THIN_SHARE = 1 / 3


class SublayerPrices:
    """Prices for the sublayers of a network and of its pruned descendants.

    Each kind of sublayer is timed with no, few and many units, at two widths; the rest is interpolated.
    `mask` (rows, length) marks the real tokens of a typical batch.
    """

    def __init__(
        self, backend: Backend, original: Network, mask: NDArray[np.bool_], integer: bool, schedule: Schedule
    ) -> None:
        self._backend, self._mask, self._integer = backend, mask, integer
        self._kinds = {sublayer.name: (_shape_of(sublayer), sublayer.width) for sublayer, _ in original.sublayers()}
        examples = {self._kinds[sublayer.name]: sublayer for sublayer, _ in original.sublayers()}
        self._measured = {}
        for first_only in sorted({False, *(first_only for _, first_only in original.sublayers())}):
            for (shape, width), sublayer in examples.items():
                name = f"{shape} at width {width}" + (", first token only" if first_only else "")
                numbers = schedule.numbers(name, partial(self._measure, sublayer, first_only))
                self._measured[(shape, width), first_only] = np.reshape(numbers, (2, 3))

    def __call__(self, network: Network) -> dict[Sublayer, Price]:
        prices = {sublayer: self._price(sublayer, first_only) for sublayer, first_only in network.sublayers()}
        for stack in network.find(Stack).values():
            neurons = next((sublayer for sublayer in stack.sublayers if not sublayer.attends), None)
            if stack.exit and neurons:
                # The layer into or out of a narrowed stream is as a neuron's for each outer channel.
                # A neuron has two layers and an activation.
                channels = stack.outer_width * ((stack not in network.embeddings()) + (not stack.first_only))
                base = prices[neurons].base + channels * self._price(neurons, False).per_unit / 3
                prices[neurons] = replace(prices[neurons], base=base)
        return prices

    def _price(self, sublayer: Sublayer, first_only: bool) -> Price:
        kind = self._kinds[sublayer.name]
        thin, full = self._measured[kind, first_only]
        way = max(0.0, sublayer.width / kind[1] - _THIN_SHARE) / (1 - _THIN_SHARE)
        return Price(*map(float, thin + way * (full - thin)))

    def _measure(self, sublayer: Sublayer, first_only: bool) -> list[float]:
        """The fields of a price at the narrow width, and then at the full one."""
        few = unit_step(sublayer)
        counts = (0, few, max(4 * few, sublayer.units // 2))
        widths = (max(1, round(sublayer.width * _THIN_SHARE)), sublayer.width)
        copies = 1 if first_only and sublayer.attends else _COPIES  # only the last attention can narrow
        stacks = {
            (width, count): self._stack(sublayer, count, width, copies, first_only)
            for width in widths
            for count in counts
        }
        milliseconds = self._backend.time_stacks(stacks, self._mask)
        none, low, high = np.array([[milliseconds[width, count] / copies for width in widths] for count in counts])
        # In a tiny layer, noise could make units seem free.
        per_unit = np.maximum(high - low, 0.02 * high) / (counts[2] - few)
        # About half of an empty graph's time goes to the call and the packing.
        base = none * (0.0 if first_only else 0.5)
        return (
            np.sort(np.stack([base, np.maximum(0, low - none - few * per_unit), per_unit], 1), axis=0).ravel().tolist()
        )

    def _stack(self, like: Sublayer, units: int, width: int, copies: int, first_only: bool) -> Stack:
        mixer = like.mixer
        mixer = Attention(mixer.head_size, mixer.scale, mixer.sharing) if isinstance(mixer, Attention) else mixer
        before = [_blank(Attention(16, 1.0), 1, width, self._integer)] if first_only else []
        sublayers = [_blank(mixer, units, width, self._integer) for _ in range(copies)]
        return Stack([*before, *sublayers], Padding("mask"), first_only)


def _shape_of(sublayer: Sublayer) -> str:
    mixer = sublayer.mixer
    return f"{mixer.sharing} x {mixer.head_size} queries a unit" if isinstance(mixer, Attention) else str(mixer)


def _blank(mixer: Attention | Neurons, units: int, width: int, integer: bool) -> Sublayer:
    """Only its shape decides its speed."""
    nothing = Linear(torch.zeros(0, 0))
    sublayer = Sublayer("", nothing, mixer, nothing)
    sublayer.norm_after = nn.LayerNorm(width)
    sublayer.resize(units, width)
    for side in ("expand", "project") if units else ():
        layer = getattr(sublayer, side)
        if integer:
            zeros, quantizer = (
                torch.zeros(len(layer.weight), 1),
                ActivationQuantizer(8, torch.zeros(()), torch.zeros(())),
            )
            numbers = {"integers": layer.weight, "log_scale": zeros, "zero": zeros, "bias": layer.bias}
            setattr(sublayer, side, QuantizedLayer(layer.form, Precision(), **numbers, input=quantizer))
        else:
            layer.weight.data.fill_(1e-3)  # zeros would be packed
    return sublayer
