"""Data-parallel distilling under `torchrun` or `accelerate launch`.

Cuts follow measured times, on which processes would disagree. So the first runs the whole job, and sends the others its
student before each stretch of training. Within one, they draw batches of their own and share only gradients.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import cloudpickle
import torch

# Imported any later, it would hold on to the process group, whose threads can then abort the process as it exits.
import torch.distributed.nn
from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from paring.train.loader import TeacherLoader
from paring.train.loop import Progress
from paring.train.schedule import Steps

_PATIENCE = timedelta(days=7)  # the others wait while the first exports and checks
_Result = TypeVar("_Result")
_shared: list[TeacherLoader | None] = []  # while there are workers: the loader of which they have copies


@contextmanager
def joined(device_name: str | None) -> Iterator[None]:
    """Only the first process goes on past this. The others serve it, and then exit."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or torch.distributed.is_initialized():
        yield
        return
    state = PartialState(cpu=device_name == "cpu" or not torch.cuda.is_available(), timeout=_PATIENCE)
    try:
        if not state.is_main_process:
            _serve(state.process_index, state.device)
            raise SystemExit(0)
        _shared.append(None)
        yield
        _message(None)
    finally:
        _shared.clear()
        state.destroy_process_group()


def on_all_workers(
    train: Callable[[TeacherLoader, Steps, Progress], _Result], loader: TeacherLoader, steps: Steps, progress: Progress
) -> _Result:
    """Each worker gets a copy of `train`, with all that it holds."""
    if not _shared or loader.teacher.mix.online or steps.deadline.left() <= 0:
        return train(loader, steps, progress)
    _message((train, None if _shared[0] is loader else loader.for_another_process()))
    _shared[0] = loader
    return train(loader, _SharedSteps(steps), progress)


class _SharedSteps(Steps):
    """The first process's `own` steps, which all follow."""

    is_shared = True

    def __init__(self, own: Steps | None) -> None:
        super().__init__(1)
        self._own, self._done = own, 0.0

    @property
    def done(self) -> float:
        return self._done

    def remain(self) -> bool:
        if self._own:
            self._own.taken = self.taken
        remains, self._done = broadcast_object_list([self._own.remain(), self._own.done] if self._own else [None, None])
        return bool(remains)


def _serve(rank: int, device: torch.device) -> None:
    with ExitStack() as loaders:
        while (message := _message()) is not None:
            train, make_loader = message
            if make_loader:
                loader = loaders.enter_context(closing(make_loader(rank, device)))
            train(loader, _SharedSteps(None), lambda _: None)


def _message(content: Any = None) -> Any:
    """From the first process to all. They are one program, started by one launcher."""
    is_sender = PartialState().is_main_process
    (sent,) = broadcast_object_list([cloudpickle.dumps(content) if is_sender else None])
    return None if is_sender else cloudpickle.loads(sent)
