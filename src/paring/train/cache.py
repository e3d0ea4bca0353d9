"""The teacher's answers, kept so that it needn't be asked twice."""

import shutil
import tempfile
from dataclasses import dataclass, field

import safetensors.torch
import torch
from torch import Tensor

from paring.ir.network import Batch

MEMORY_BYTES = 300_000_000
DISK_BYTES = 4_000_000_000


@dataclass(frozen=True)
class TeacherBatch:
    """A batch, the teacher's outputs for it, and its hints, by the path of their part."""

    inputs: Batch
    outputs: Tensor
    hints: dict[str, Tensor]
    labels: dict[str, Tensor] = field(default_factory=dict)  # if any rows have them: those "rows", and their "values"


class TeacherCache:
    """The teacher's batches in memory, then in a temporary file. When that is full too, the oldest make room."""

    def __init__(self) -> None:
        self._held: list[bytes] = []
        self._held_bytes = 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the cache)
        self._places: list[tuple[int, int]] = []
        self._end = 0
        self._room = min(DISK_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)  # the exports need the rest

    def __len__(self) -> int:
        return len(self._held) + len(self._places)

    def add(self, teacher_batch: TeacherBatch) -> None:
        tensors = {f"inputs/{name}": value for name, value in teacher_batch.inputs.items()}
        tensors |= {f"hints/{name}": value for name, value in teacher_batch.hints.items()}
        tensors |= {f"labels/{name}": value.clone() for name, value in teacher_batch.labels.items()}
        blob = safetensors.torch.save(
            {k: v.contiguous() for k, v in (tensors | {"outputs": teacher_batch.outputs}).items()}
        )
        if self._held_bytes + len(blob) <= MEMORY_BYTES:
            self._held.append(blob)
            self._held_bytes += len(blob)
            return
        start = self._end if self._end + len(blob) <= self._room else 0
        self._end = start + len(blob)
        self._places = [position for position in self._places if position[1] <= start or position[0] >= self._end]
        self._places.append((start, self._end))
        self._file.seek(start)
        self._file.write(blob)

    def get(self, index: int, device: torch.device) -> TeacherBatch:
        if index < len(self._held):
            blob = self._held[index]
        else:
            start, end = self._places[index - len(self._held)]
            self._file.seek(start)
            blob = self._file.read(end - start)
        tensors = {name: value.to(device) for name, value in safetensors.torch.load(blob).items()}

        def part(prefix: str) -> Batch:
            return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

        return TeacherBatch(part("inputs/"), tensors["outputs"], part("hints/"), part("labels/"))

    def close(self) -> None:
        self._file.close()
