"""Data-parallel distilling under `torchrun` or `accelerate launch`.

Cuts follow the clock and measured times, on which processes would disagree. So the first runs the whole job. The
others only hold a copy of the student, draw batches of their own, and add their gradients to each of its steps.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import cloudpickle
import torch

# Imported any later, it would hold on to the process group, whose threads can then abort the process as it exits.
import torch.distributed.nn
from torch import Tensor, distributed, nn

from paring.train.devices import mixed_precision

if TYPE_CHECKING:
    from paring.train.loader import TeacherLoader

_PATIENCE = timedelta(days=7)  # the others wait while the first exports and checks
_STEP = "step"
_shared: list[object] = []  # the batches that the others have


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Only the first process goes on past this. The others serve it, and then exit."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or distributed.is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        if distributed.get_rank():
            _serve(device)
            raise SystemExit(0)
        _shared.append(None)
        yield
        _message(None)
    finally:
        _shared.clear()
        distributed.destroy_process_group()


class Workers:
    """The other processes, as helpers in training one student."""

    def __init__(self, student: nn.Module, loader: "TeacherLoader") -> None:
        if _shared[0] is not loader:
            _shared[0] = loader
            _message(loader.for_another_process())
        _message(student)
        self._parameters = _trained(student)

    @classmethod
    def of(cls, student: nn.Module, loader: "TeacherLoader") -> "Workers | None":
        return cls(student, loader) if _shared and not loader.teacher.mix.online else None

    def begin_step(self) -> None:
        _message(_STEP)
        _share_weights(self._parameters)

    def end_step(self) -> None:
        """The gradients become the mean of all."""
        _average_gradients(self._parameters)


def _serve(device: torch.device) -> None:
    with ExitStack() as stack:
        while (message := _message()) is not None:
            if isinstance(message, nn.Module):
                student = message.to(device)
                parameters = _trained(student)
            elif message != _STEP:
                loader = stack.enter_context(closing(message(distributed.get_rank(), device)))
            else:
                _share_weights(parameters)
                student.zero_grad()
                batch = next(loader)
                with mixed_precision(device):
                    loss = loader.teacher.loss(student, batch)
                loss.backward()
                _average_gradients(parameters)


def _trained(student: nn.Module) -> list[Tensor]:
    return [it for _, it in sorted(student.named_parameters()) if it.requires_grad]


@torch.no_grad()
def _share_weights(parameters: list[Tensor]) -> None:
    distributed.broadcast(flat := torch.cat([it.reshape(-1) for it in parameters]), 0)
    for parameter, values in zip(parameters, flat.split([it.numel() for it in parameters]), strict=True):
        parameter.copy_(values.view(parameter.shape))


def _average_gradients(parameters: list[Tensor]) -> None:
    flat = torch.cat([(torch.zeros_like(it) if it.grad is None else it.grad).reshape(-1) for it in parameters])
    distributed.reduce(flat, 0)
    flat /= distributed.get_world_size()
    for parameter, values in zip(parameters, flat.split([it.numel() for it in parameters]), strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(values.view(parameter.shape))


def _message(content: Any = None) -> Any:
    """From the first process to all. They are one program, started by one launcher."""
    box = [cloudpickle.dumps(content) if not distributed.get_rank() else b""]
    distributed.broadcast_object_list(box, 0)
    return cloudpickle.loads(box[0]) if distributed.get_rank() else None
