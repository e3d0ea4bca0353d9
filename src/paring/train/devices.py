"""Where, and in what precision, training runs."""

import ctypes
import platform
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from paring.errors import InputError, first_line
from paring.ir.network import Network, to_batch
from paring.resources import core_limit
from paring.serve.session import Feed

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's names for these settings
_CPU_BATCH_TOKENS = 1024
_BYTES_FOR_A_CPU_BATCH, _MOST_CPU_BATCHES = 6e9, 8  # a language model's logits and their gradients take most
_TIMED_WIDTH = 384
_BFLOAT16_GAIN = 1.3  # less than this is lost again in casts


def choose_device(name: str | None) -> torch.device:
    """The named device, or else a CUDA GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {name} can't be used: {first_line(error)}") from error
    return device


def device_bytes(device: torch.device) -> int:
    """The memory of a GPU."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return torch.get_device_module(device).get_device_properties(device).total_memory


def batch_tokens(device: torch.device) -> int:
    """The tokens in a batch. On a CPU, more no longer fit the caches; a GPU needs more to be kept busy."""
    if device.type == "cpu":
        return _CPU_BATCH_TOKENS
    return _CPU_BATCH_TOKENS * int(np.clip(device_bytes(device) // _BYTES_FOR_A_CPU_BATCH, 1, _MOST_CPU_BATCHES))


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and _bfloat16_is_faster()


@cache
def _bfloat16_is_faster() -> bool:
    """By timing a layer. A chip may have the instructions, and torch still be kept from using them."""

    def seconds(dtype: torch.dtype) -> float:
        matrix = torch.ones(_TIMED_WIDTH, _TIMED_WIDTH, dtype=dtype)
        with torch.autocast("cpu", enabled=False):
            return min(timeit.repeat(lambda: torch.nn.functional.linear(matrix, matrix), number=1, repeat=8))

    return _BFLOAT16_GAIN * seconds(torch.bfloat16) < seconds(torch.float32)


def mixed_precision(device: torch.device) -> torch.autocast:
    """Linear layers in bfloat16 where that is faster."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device))


@contextmanager
def limited_to(threads: int | None) -> Iterator[None]:
    """torch and NumPy compute with this many threads; by default with torch's, or fewer if fewer cores may be used."""
    before = torch.get_num_threads()
    count = threads or min(before, core_limit() or before)
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def working(threads: int | None) -> Iterator[None]:
    """Set the process up for training, and put it back afterwards."""
    # glibc hands freed tensors back to the kernel, and faulting them in again takes a third of each step.
    if libc := _glibc():
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, 1 << 30)
    try:
        with limited_to(threads):
            yield
    finally:
        if libc:
            # glibc's default, and the thresholds that it reaches by itself once it has seen large tensors.
            for setting in ((_MMAP_MAX, 65536), (_MMAP_THRESHOLD, 32 << 20), (_TRIM_THRESHOLD, 64 << 20)):
                libc.mallopt(*setting)
            release_memory()


def release_memory() -> None:
    """Give the system back the pages of freed tensors, which those of other sizes may never fill."""
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@torch.no_grad()
def run_network(network: Network, feed: Feed) -> NDArray[np.float32]:
    device = network.device
    with mixed_precision(device):
        return network(**to_batch(feed, device)).float().cpu().numpy()
