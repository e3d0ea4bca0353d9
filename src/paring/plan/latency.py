"""What a head and a neuron cost, measured in the runtime as the model will be served."""

import copy
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from paring.distill.budget import Price, unit_step
from paring.export.builder import OPSETS, Builder
from paring.export.kernels import emit
from paring.export.onnx_file import save
from paring.graph.layers import IntegerLinear
from paring.graph.network import Network
from paring.graph.stack import Heads, Neurons, Stack, Sublayer
from paring.runtime.session import Session
from paring.runtime.timing import time_in_turns

_COPIES = 4  # of the timed sublayer in one graph, so that it stands out from the cost of a call
_SECONDS_EACH = 0.25


class PriceList:
    """Prices for the sublayers of a network and of its pruned descendants. Each kind is measured once.

    `mask` (rows, length) marks the real tokens of a typical batch.
    """

    def __init__(self, original: Network, mask: np.ndarray, threads: int | None, scratch: Path) -> None:
        self._mask = mask
        self._threads = threads
        self._scratch = scratch
        self._units = {layer.name: layer.units for layer, _ in original.sublayers()}
        self._known: dict[tuple[Heads | Neurons, int, bool], Price] = {}

    def __call__(self, network: Network) -> dict[Sublayer, Price]:
        return {layer: self._price(layer, narrow) for layer, narrow in network.sublayers()}

    def _price(self, layer: Sublayer, narrow: bool) -> Price:
        kind = (layer.mixer, layer.width, narrow)
        if kind not in self._known:
            self._known[kind] = self._measure(layer, narrow)
        return self._known[kind]

    def _measure(self, layer: Sublayer, narrow: bool) -> Price:
        few = unit_step(layer)
        many = max(4 * few, self._units[layer.name] // (2 if layer.attends else 4))
        # Only the last attention can narrow.
        copies = 1 if narrow and layer.attends else _COPIES
        sessions = {units: self._session(layer, units, copies, narrow) for units in (0, few, many)}
        stream = np.random.default_rng(0).standard_normal((*self._mask.shape, layer.width), np.float32)
        speeds = time_in_turns(sessions, [{"stream": stream, "mask": self._mask}], _SECONDS_EACH)
        none, low, high = (speeds[units].median_ms / copies for units in (0, few, many))
        # In a tiny layer, noise could make units seem free.
        per_unit = max(high - low, 0.02 * high) / (many - few)
        return Price(fixed=max(0.0, low - none - few * per_unit), per_unit=per_unit)

    def _session(self, layer: Sublayer, units: int, copies: int, narrow: bool) -> Session:
        layers = [_blank(layer, layer.mixer, units) for _ in range(copies)]
        if narrow:
            layers.insert(0, _blank(layer, Heads(16, 1.0), 1))
        stream = ir.val("stream", ir.DataType.FLOAT, ["batch", "length", layer.width])
        mask = ir.val("mask", ir.DataType.BOOL, ["batch", "length"])
        graph = ir.Graph([stream, mask], [], nodes=[], opset_imports=OPSETS, name="timing")
        output = emit(
            Builder(graph, "timing"),
            Stack(layers, first_only=narrow, mask_marks_padding=False),
            [stream, mask],
        )
        output.dtype = ir.DataType.FLOAT
        graph.outputs.append(output)
        path = save(ir.Model(graph, ir_version=10), self._scratch / "timing.onnx")
        return Session(path, self._threads, takes_turns=True)


def _blank(like: Sublayer, mixer: Heads | Neurons, units: int) -> Sublayer:
    """An integer sublayer of zeros: only its shape decides its speed."""
    layer = copy.deepcopy(like, {id(like.expand): like.expand, id(like.project): like.project})
    layer.mixer = mixer
    layer.resize(units)
    if units:
        layer.expand, layer.project = (
            IntegerLinear(p.weight, p.bias, None) for p in (layer.expand, layer.project)
        )
    return layer.to(torch.device("cpu"))
