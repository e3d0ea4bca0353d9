"""Seeding torch without changing the caller's generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """The CPU's generator, and the `device`'s. `torch.manual_seed` would reseed those of all GPUs."""
    others = [device] if device and device.type != "cpu" else []
    with torch.random.fork_rng(devices=others, device_type=others[0].type if others else "cuda"):
        torch.default_generator.manual_seed(seed)
        for other in others:
            state = torch.Generator(other).manual_seed(seed).get_state()
            torch.get_device_module(other).set_rng_state(state, other)
        yield
