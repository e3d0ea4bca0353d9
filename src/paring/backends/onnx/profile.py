"""Timing this machine's kernels in ONNX Runtime, over a range of sizes."""

import math
from collections.abc import Iterable
from itertools import product

import numpy as np
import onnx_ir as ir

from paring.backends.latency_table import KINDS, LatencyTable, Timing, Work, profiled_sizes
from paring.backends.onnx.builder import RUNTIME_DOMAIN, Builder
from paring.options import Options
from paring.report.measurements import describe_machine
from paring.serve.session import Feed, Session
from paring.serve.timing import time_in_turns

_COPIES = 4  # in a row, so that a kernel stands out from the call and from changes of layout
_SECONDS_EACH = 0.15
_SCALE, _ZERO = np.float32(0.05), np.uint8(0)


def profile(*, serve_threads: int | None = Options.serve_threads) -> LatencyTable:
    """This machine's latency table, for `target=` on another. It takes about 15 seconds, and imports no torch."""
    Options(serve_threads=serve_threads)
    works = [work for kernel in product(KINDS, (False, True)) for work in profiled_sizes(*kernel)]
    timings = map(Timing, works, time_kernels(works, serve_threads, _SECONDS_EACH))
    return LatencyTable(describe_machine(serve_threads), list(timings))


def time_kernels(works: Iterable[Work], threads: int | None, seconds: float) -> list[float]:
    """The milliseconds of each, timed for `seconds`."""
    times = []
    for work in works:
        model, feed = _chain(work)
        times.append(
            time_in_turns({work: session_of(model, threads)}, [feed], seconds, turn=3)[work].median_ms / _COPIES
        )
    return times


def session_of(model: ir.Model, threads: int | None) -> Session:
    """Of a small graph that is only timed."""
    return Session(ir.to_proto(model).SerializeToString(), threads, takes_turns=True)


def _chain(work: Work) -> tuple[ir.Model, Feed]:
    width, side, reach = int(work.outputs), math.isqrt(work.places), math.isqrt(work.taps)
    shape = [1, work.places, width] if work.kind == "matrix" else [1, width, side, side]
    values = ir.val("values", ir.DataType.FLOAT, shape)
    build, generator = Builder.reading(values), np.random.default_rng(0)
    window = {"pads": [reach // 2] * 4, "group": width // int(work.inputs)}
    for _ in range(_COPIES):
        sizes = (width, width) if work.kind == "matrix" else (width, int(work.inputs), reach, reach)
        steps = generator.integers(-63, 64, sizes, np.int8)
        weight = (steps / (36 * (work.inputs * work.taps) ** 0.5)).astype(np.float32)
        if not work.integer:
            values = (
                build.op("MatMul", values, weight)
                if work.kind == "matrix"
                else build.op("Conv", values, weight, **window)
            )
        elif work.kind == "matrix":
            integers = build.op("QuantizeLinear", values, _SCALE, _ZERO)
            values = build.op("MatMulIntegerToFloat", integers, steps, _SCALE, _SCALE, _ZERO, domain=RUNTIME_DOMAIN)
        else:
            integers = values if values.producer() else build.op("QuantizeLinear", values, _SCALE, _ZERO)
            values = build.op(
                "QLinearConv", integers, _SCALE, _ZERO, steps, _SCALE, np.int8(0), _SCALE, _ZERO, **window
            )
    values.dtype = ir.DataType.UINT8 if work.integer and work.kind != "matrix" else ir.DataType.FLOAT
    return build.model(values), {"values": generator.random(shape, np.float32)}
