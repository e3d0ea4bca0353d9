"""What heads, neurons and residual channels cost, measured in the runtime as the model will be served."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import nn

from paring.backends.onnx.builder import Builder
from paring.backends.onnx.exporter import save
from paring.backends.onnx.kernels import emit
from paring.ir.experts import Neurons
from paring.ir.layers import Linear
from paring.ir.network import Network
from paring.ir.quantized import QuantizedLayer
from paring.ir.quantizers import ActivationQuantizer
from paring.ir.stack import Heads, Stack, Sublayer
from paring.passes.prices import Price, unit_step
from paring.serve.precision import Precision
from paring.serve.session import Feed, Session
from paring.serve.timing import time_in_turns
from paring.train.schedule import Schedule

_COPIES = 4  # of the timed sublayer in one graph, so that it stands out from the cost of a call
_SECONDS_EACH = 0.4
_THIN_SHARE = 1 / 3


class PriceList:
    """Prices for the sublayers of a network and of its pruned descendants.

    Each kind of sublayer is timed with no, few and many units, at two widths; the rest is interpolated.
    `mask` (rows, length) marks the real tokens of a typical batch.
    """

    def __init__(
        self,
        original: Network,
        mask: NDArray[np.bool_],
        threads: int | None,
        scratch: Path,
        integer: bool,
        schedule: Schedule,
    ) -> None:
        self._mask = mask
        self._threads = threads
        self._scratch = scratch
        self._integer = integer
        self._kinds = {sublayer.name: (sublayer.mixer, sublayer.width) for sublayer, _ in original.sublayers()}
        examples = {self._kinds[sublayer.name]: sublayer for sublayer, _ in original.sublayers()}
        narrows = any(narrow for _, narrow in original.sublayers())
        self._measured = {
            (kind, narrow): np.reshape(
                schedule.numbers(_name(sublayer, narrow), partial(self._measure, sublayer, narrow)), (2, 3)
            )
            for kind, sublayer in examples.items()
            for narrow in sorted({False, narrows})
        }

    def __call__(self, network: Network) -> dict[Sublayer, Price]:
        prices = {sublayer: self._price(sublayer, narrow) for sublayer, narrow in network.sublayers()}
        for stack in network.find(Stack).values():
            neurons = next((sublayer for sublayer in stack.sublayers if not sublayer.attends), None)
            if stack.exit and neurons:
                # The layer into or out of a narrowed stream is as a neuron's for each outer channel.
                # A neuron has two layers and an activation.
                channels = stack.outer_width * ((stack not in network.embeddings()) + (not stack.first_only))
                base = prices[neurons].base + channels * self._price(neurons, False).per_unit / 3
                prices[neurons] = replace(prices[neurons], base=base)
        return prices

    def _price(self, sublayer: Sublayer, narrow: bool) -> Price:
        kind = self._kinds[sublayer.name]
        thin, full = self._measured[kind, narrow]
        way = max(0.0, sublayer.width / kind[1] - _THIN_SHARE) / (1 - _THIN_SHARE)
        return Price(*map(float, thin + way * (full - thin)))

    def _measure(self, sublayer: Sublayer, narrow: bool) -> list[float]:
        """The fields of a price at the narrow width, and then at the full one."""
        few = unit_step(sublayer)
        counts = (0, few, max(4 * few, sublayer.units // 2))
        widths = (max(1, round(sublayer.width * _THIN_SHARE)), sublayer.width)
        copies = 1 if narrow and sublayer.attends else _COPIES  # only the last attention can narrow
        graphs = {
            (w, n): _Timed(self._session(sublayer, n, w, copies, narrow), self._mask, w) for w in widths for n in counts
        }
        speeds = time_in_turns(graphs, [{"mask": self._mask}], _SECONDS_EACH)
        none, low, high = np.array([[speeds[w, n].median_ms / copies for w in widths] for n in counts])
        # In a tiny layer, noise could make units seem free.
        per_unit = np.maximum(high - low, 0.02 * high) / (counts[2] - few)
        # About half of an empty graph's time goes to the call and the packing.
        base = none * (0.0 if narrow else 0.5)
        return (
            np.sort(np.stack([base, np.maximum(0, low - none - few * per_unit), per_unit], 1), axis=0).ravel().tolist()
        )

    def _session(self, like: Sublayer, units: int, width: int, copies: int, narrow: bool) -> Session:
        layers = [_blank(like.mixer, units, width, self._integer) for _ in range(copies)]
        stack = Stack(
            [_blank(Heads(16, 1.0), 1, width, self._integer), *layers] if narrow else layers,
            first_only=narrow,
            mask_marks_padding=False,
        )
        stream = ir.val("stream", ir.DataType.FLOAT, ["batch", "length", width])
        mask = ir.val("mask", ir.DataType.BOOL, ["batch", "length"])
        build = Builder.reading(stream, mask)
        model = build.model(emit(build, stack, [stream, mask]))
        return Session(save(model, self._scratch / "timing.onnx"), self._threads, takes_turns=True)


class _Timed:
    """A session with a stream of its own width."""

    def __init__(self, session: Session, mask: NDArray[np.bool_], width: int) -> None:
        self._session = session
        self._stream = np.random.default_rng(0).standard_normal((*mask.shape, width), np.float32)

    def __call__(self, feed: Feed) -> None:
        self._session(feed | {"stream": self._stream})


def _name(sublayer: Sublayer, first_only: bool) -> str:
    return f"{sublayer.mixer} at width {sublayer.width}" + (", first token only" if first_only else "")


def _blank(mixer: Heads | Neurons, units: int, width: int, integer: bool) -> Sublayer:
    """Only its shape decides its speed."""
    nothing = Linear(torch.zeros(0, 0))
    sublayer = Sublayer("", nothing, mixer, nothing, norm_before=None, norm_after=nn.LayerNorm(width))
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
