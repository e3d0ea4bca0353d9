"""What the pipeline and the methods ask of a file format and its runtime."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.export import ExportedProgram

from paring.backends.latency_table import Work
from paring.data.rows import Rows
from paring.ir.cascade import Cascade, Stage
from paring.ir.network import Batch, Network
from paring.ir.stack import Stack
from paring.serve.encoding import Encoder
from paring.serve.precision import Precision
from paring.serve.session import Feed, Session
from paring.serve.timing import Speed
from paring.tasks.task import Task

Key = TypeVar("Key")


@dataclass(frozen=True)
class NumberFormats:
    """Those that a runtime has fast kernels for, in one kind of model."""

    widest: Precision  # that loses next to nothing
    fastest: Precision
    finer: Precision | None  # for when even the widest loses too much


class Exporter(Protocol):
    """Writes any pruned or quantized descendant of one float network."""

    example: Batch

    def write_original(self, program: ExportedProgram, path: Path) -> Path:
        """As the model's own library would, with none of Paring's savings."""

    def prepare(self, network: Network) -> object:
        """Do the slow part of writing it now."""

    def write(self, model: Stage, path: Path) -> Path: ...

    def write_cascade(self, cascade: Cascade, stage_files: Sequence[Path], path: Path) -> Path: ...


class Backend(Protocol):
    @property
    def rival_name(self) -> str:
        """Of what the runtime's own tools make."""

    def number_formats(self, network: Network, task: Task) -> NumberFormats: ...

    def kernel(self, precision: Precision) -> str:
        """The name of the one that runs such a layer."""

    def kernel_notes(self, network: Network) -> list[str]:
        """For the report: where a number format has no kernel of its own."""

    def exporter(self, network: Network, example: Batch, task: Task) -> Exporter: ...

    def write_rival(self, original: Path, network: Network, calibration: Sequence[Feed], path: Path) -> Path:
        """From the `original` file of this float network."""

    def copy_to_ship(self, file: Path, path: Path) -> Path: ...

    def open(self, file: Path) -> Session:
        """To answer many rows, with the threads that the run trains with."""

    def time(
        self, files: Mapping[Key, Path], encoder: Encoder, rows: Rows, batch_sizes: Sequence[int], seconds: float
    ) -> dict[Key, list[Speed]]:
        """In turns, as they will be served."""

    def megabytes_in_memory(self, file: Path, feed: Feed) -> float: ...

    def time_stacks(self, stacks: Mapping[Key, Stack], mask: NDArray[np.bool_]) -> dict[Key, float]:
        """In milliseconds, for a batch (rows, length) whose real tokens the `mask` marks."""

    def time_layers(self, works: Iterable[Work]) -> list[float]:
        """In milliseconds."""

    def choose_dispatch(self, network: Network, samples: Mapping[str, Tensor], tokens: Mapping[str, int]) -> None:
        """Set how each mixture sends tokens to its experts. By path, each has sample inputs and its tokens a call."""
