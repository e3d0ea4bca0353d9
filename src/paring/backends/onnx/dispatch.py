"""Timing feed-forward layers by themselves, to choose how the file sends tokens to experts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from paring.backends.onnx.builder import Builder
from paring.backends.onnx.experts import can_fuse, feed_forward_branch
from paring.backends.onnx.profile import session_of
from paring.ir.feed_forward import feed_forward_layers
from paring.ir.network import Network
from paring.ir.sublayer import Branch
from paring.serve.session import Feed
from paring.serve.timing import time_in_turns

_FEEDS = 8
_TIMED_LAYERS = 6  # enough that their weights don't all stay in the processor's cache
_SECONDS = 1.0


@torch.no_grad()
def branches_model(layers: Sequence[Branch]) -> ir.Model:
    """Each layer reads an input of its own, named by its number."""
    inputs = [
        ir.val(str(index), ir.DataType.FLOAT, [f"tokens {index}", layer.expand.weight.shape[1]])
        for index, layer in enumerate(layers)
    ]
    build = Builder.reading(*inputs)
    outputs = [
        feed_forward_branch(build, layer, tokens, build.op("Expand", 0, build.op("Shape", tokens, end=1)))[0]
        for layer, tokens in zip(layers, inputs, strict=True)
    ]
    return build.model(*outputs)


def feeds_of(samples: Sequence[Tensor], counts: Sequence[int]) -> list[Feed]:
    """For `branches_model`: so many of each layer's real inputs, since they decide which experts run."""
    generator = np.random.default_rng(0)
    return [
        {
            str(index): sample[generator.integers(len(sample), size=count)].float().cpu().numpy()
            for index, (sample, count) in enumerate(zip(samples, counts, strict=True))
        }
        for _ in range(_FEEDS)
    ]


def set_fused(layers: Iterable[Branch], fused: bool) -> None:
    for layer in layers:
        assert layer.experts
        layer.experts.routing = replace(layer.experts.routing, fused=fused and can_fuse(layer))


def choose_dispatch(
    network: Network, samples: Mapping[str, Tensor], counts: Mapping[str, int], threads: int | None
) -> None:
    """The runtime's own operator, or a gather and two layers for each expert: whichever is faster here.

    Layers that get as many tokens in a call are timed together.
    """
    for count in set(counts.values()):
        alike = {
            path: layer
            for path, layer in feed_forward_layers(network).items()
            if counts[path] == count and can_fuse(layer)
        }
        if timed := list(alike)[:_TIMED_LAYERS]:
            runs = {}
            for fused in (False, True):
                set_fused(alike.values(), fused)
                runs[fused] = session_of(branches_model([alike[path] for path in timed]), threads).all_outputs
            speeds = time_in_turns(runs, feeds_of([samples[path] for path in timed], [count] * len(timed)), _SECONDS)
            set_fused(alike.values(), speeds[True].median_ms < speeds[False].median_ms)
