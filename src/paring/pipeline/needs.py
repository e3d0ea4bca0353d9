"""The memory that a job needs, so that one that can't fit is refused before it starts."""

import psutil
import torch

from paring.errors import InputError
from paring.passes.job import Job
from paring.resources import memory_limit
from paring.train.devices import device_bytes

# In bytes for the libraries and batches, and in copies of the float weights.
_LEAST, _USUAL = (0.6e9, 4), (1.2e9, 14)
_LEAST_COPIES_ON_A_DEVICE = 3


def gigabytes_needed(job: Job) -> tuple[float, float]:
    """What no run can do with less than, and about what one that trains all the weights takes."""
    weights = _weight_bytes(job)
    return (_LEAST[0] + _LEAST[1] * weights) / 1e9, (_USUAL[0] + _USUAL[1] * weights) / 1e9


def _weight_bytes(job: Job) -> int:
    return 4 * sum({tensor.data_ptr(): tensor.numel() for tensor in job.source.module.state_dict().values()}.values())


def gigabytes_here() -> float:
    """That this process has, or could still get."""
    room = psutil.virtual_memory().available + psutil.swap_memory().free + psutil.Process().memory_info().rss
    return min(room, memory_limit()) / 1e9


def check_memory(job: Job) -> None:
    if (least := gigabytes_needed(job)[0]) > (here := gigabytes_here()):
        raise InputError(
            f"{job.source.origin.name} needs at least {least:.1f} GB of memory, and {here:.1f} GB is free. "
            "Close other programs, or use a larger machine."
        )


def check_device_memory(job: Job, device: torch.device) -> None:
    least = _LEAST_COPIES_ON_A_DEVICE * _weight_bytes(job)
    if device.type != "cpu" and least > (there := device_bytes(device)):
        raise InputError(
            f"{job.source.origin.name} needs at least {least / 1e9:.1f} GB of memory on {device}, which has "
            f"{there / 1e9:.1f} GB. Give --device cpu, or a larger one."
        )
