"""ONNX files in ONNX Runtime, on a CPU."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from torch import Tensor

from paring.backends.backend import Key, NumberFormats
from paring.backends.latency_table import Work
from paring.backends.onnx import dispatch, formats, memory, profile
from paring.backends.onnx.builder import Builder
from paring.backends.onnx.exporter import OnnxExporter, in_one_file
from paring.backends.onnx.kernels import emit_stack
from paring.backends.onnx.stock_int8 import write_stock_int8
from paring.data.rows import Rows
from paring.ir.layers import Convolution
from paring.ir.network import Batch, Network
from paring.ir.stack import Stack
from paring.serve.encoding import Encoder
from paring.serve.precision import Precision
from paring.serve.recipe import INT8
from paring.serve.session import Feed, Session
from paring.serve.timing import Speed, time_in_turns, time_serving
from paring.tasks.task import Task

_STACK_SECONDS, _LAYER_SECONDS = 0.4, 0.02


@dataclass(frozen=True)
class OnnxBackend:
    """A `portable` one writes standard operators only."""

    threads: int | None = None
    serve_threads: int | None = None
    portable: bool = False
    rival_name: str = "ONNX Runtime's int8"

    def number_formats(self, network: Network, task: Task) -> NumberFormats:
        if self.portable:
            return NumberFormats(INT8, INT8, None)
        if task.generates:
            # Its activations have outliers that no fixed range can hold, and it is bound by reading the weights.
            return NumberFormats(formats.WIDE_GROUPS, formats.LOW_BIT_GROUPS, None)
        return NumberFormats(INT8, INT8, None if network.find(Convolution) else formats.WIDE_GROUPS)

    def kernel(self, precision: Precision) -> str:
        return formats.kernel(precision)

    def kernel_notes(self, network: Network) -> list[str]:
        return formats.kernel_notes(network)

    def exporter(self, network: Network, example: Batch, task: Task) -> OnnxExporter:
        return OnnxExporter(network, example, task.output_name, self.portable)

    def write_rival(self, original: Path, network: Network, calibration: Sequence[Feed], path: Path) -> Path:
        convolves = network.find(Convolution) and not network.has_attention
        return write_stock_int8(original, path, calibration if convolves else None)

    def copy_to_ship(self, file: Path, path: Path) -> Path:
        return in_one_file(file, path)

    def open(self, file: Path) -> Session:
        return Session(file, self.threads, takes_turns=True)

    def time(
        self, files: Mapping[Key, Path], encoder: Encoder, rows: Rows, batch_sizes: Sequence[int], seconds: float
    ) -> dict[Key, list[Speed]]:
        sessions = {key: self._serving(file) for key, file in files.items()}
        return time_serving(sessions, encoder, rows, batch_sizes, seconds)

    def megabytes_in_memory(self, file: Path, feed: Feed) -> float:
        return memory.megabytes_in_memory(file, feed, self.serve_threads)

    def time_stacks(self, stacks: Mapping[Key, Stack], mask: NDArray[np.bool_]) -> dict[Key, float]:
        def run(session: Session, stream: NDArray[np.float32], feed: Feed) -> None:
            session(feed | {"stream": stream})

        runs = {}
        for key, stack in stacks.items():
            stream = ir.val("stream", ir.DataType.FLOAT, ["batch", "length", stack.width])
            build = Builder.reading(stream, real := ir.val("mask", ir.DataType.BOOL, ["batch", "length"]))
            model = build.model(*emit_stack(build, stack, [stream, real]))
            values = np.random.default_rng(0).standard_normal((*mask.shape, stack.width), np.float32)
            runs[key] = partial(run, profile.session_of(model, self.serve_threads), values)
        return {key: speed.median_ms for key, speed in time_in_turns(runs, [{"mask": mask}], _STACK_SECONDS).items()}

    def time_layers(self, works: Iterable[Work]) -> list[float]:
        return profile.time_kernels(works, self.serve_threads, _LAYER_SECONDS)

    def choose_dispatch(self, network: Network, samples: Mapping[str, Tensor], tokens: Mapping[str, int]) -> None:
        dispatch.choose_dispatch(network, samples, tokens, self.serve_threads)

    def _serving(self, file: Path) -> Session:
        return Session(file, self.serve_threads, takes_turns=True)
