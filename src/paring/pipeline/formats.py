"""The number formats that `compress` chooses among, and what each costs in time and in bytes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from paring.distillation.cuts import can_be_narrowed
from paring.export.builder import Builder
from paring.export.onnx_file import save
from paring.export.products import linear
from paring.graph.layers import Convolution, Linear, Product, Table
from paring.graph.markers import marking
from paring.graph.network import Network
from paring.graph.rounding import Range
from paring.options import CompressOptions
from paring.pipeline.job import Job
from paring.pipeline.pricing import typical_feed
from paring.quantization.calibrate import to_nearest
from paring.runtime.precision import Precision
from paring.runtime.recipe import INT8
from paring.runtime.session import Session
from paring.runtime.timing import time_in_turns
from paring.train.devices import run_network

Format = Precision | None  # None is float
WIDE_GROUPS, NARROW_GROUPS = Precision(8, 8, 64), Precision(4, 8, 64)

_BITS_FOR_A_SIZE = (6, 4, 3, 2)  # they save only disk
_OTHER_WORK = 0.07  # of a float model's time, which no format saves
_INT8_CONVOLUTIONS = 0.22  # of their time in float
_TIMED_WEIGHTS = 12_000_000  # more than a processor's cache holds in float
_SECONDS = 0.6


@dataclass(frozen=True)
class Costs:
    """Of the whole model in each format that is worth a thought."""

    times: Mapping[Format, float]  # as shares of the float model's
    product_weights: int
    table_weights: int
    tables_shrink: bool  # with the residual width

    def megabytes(self, format: Format, cost: float = 1.0, in_memory: bool = False) -> float:
        """With this share of the layers left."""
        bits, table_bits = 32.0, 32.0
        if format:
            bits = (format.kernel_bits if in_memory else format.stored_bits) + (
                24 / format.group if format.group else 0
            )
            table_bits = 8 if in_memory else 4.5
        tables = self.table_weights * table_bits * (cost**0.5 if self.tables_shrink else 1)
        return (self.product_weights * bits * cost + tables) / 8e6


def measure_costs(network: Network, job: Job, options: CompressOptions, scratch: Path) -> Costs:
    products, tied = network.find(Product), network.ties()
    formats: list[Format] = [None] if network.caches and not options.portable else [None, INT8]
    if network.find(Convolution) and not (network.caches or any(network.sublayers())):
        times = {None: 1.0, INT8: _INT8_CONVOLUTIONS}
    else:
        formats += [] if options.portable else [WIDE_GROUPS, NARROW_GROUPS]
        times = _time_products(network, job, formats, scratch)
    for bits in _BITS_FOR_A_SIZE if options.size else ():
        like = INT8 if INT8 in times else NARROW_GROUPS
        times[Precision(bits, 8, like.group)] = times[WIDE_GROUPS if like.group and bits > 4 else like]
    return Costs(
        {format: _OTHER_WORK + (1 - _OTHER_WORK) * share for format, share in times.items()},
        _weights(products),
        sum(it.weight.numel() for path, it in network.find(Table).items() if path not in tied),
        any(map(can_be_narrowed, network.embeddings())),
    )


def _weights(products: Mapping[str, Product]) -> int:
    return sum(it.weight.numel() for it in products.values())


@torch.no_grad()
def _time_products(network: Network, job: Job, formats: list[Format], scratch: Path) -> dict[Format, float]:
    """The shape that does most of the work stands for all."""
    feed, work = typical_feed(job), Counter[tuple[int, int, int]]()
    most = int(feed["attention_mask"].sum()) if "attention_mask" in feed else 2**62  # a stack adds filler tokens

    def mark(_: str, inputs: Tensor, outputs: Tensor) -> None:
        tokens = job.options.batch_size if network.caches else min(most, inputs.shape[:-1].numel())
        work[tokens, inputs.shape[-1], outputs.shape[-1]] += tokens * inputs.shape[-1] * outputs.shape[-1]

    with marking(network, network.find(Linear), mark):
        run_network(network, feed)
    tokens, inputs, outputs = max(work, key=work.__getitem__, default=(1, 64, 64))
    weights = min(_TIMED_WEIGHTS, _weights(network.find(Product)))
    product = Linear(torch.full((min(outputs, 4096), inputs), 1e-3))
    sessions = {}
    for format in formats:
        values = ir.val("values", ir.DataType.FLOAT, ["tokens", inputs])
        build, grid = Builder.reading(values), Range(8, torch.zeros(()), torch.zeros(()))
        timed = to_nearest(product, format, grid if format.fixed_range else None) if format else product
        copies = [linear(build, timed, values) for _ in range(int(np.clip(weights // product.weight.numel(), 1, 16)))]
        file = save(build.model(*copies), scratch / "format.onnx")
        sessions[format] = Session(file, job.options.serve_threads, takes_turns=True).all_outputs
    speeds = time_in_turns(sessions, [{"values": np.ones((tokens, inputs), np.float32)}], _SECONDS, turn=3)
    return {format: speed.median_ms / speeds[None].median_ms for format, speed in speeds.items()}
