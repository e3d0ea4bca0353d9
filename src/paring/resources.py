"""The cores and memory that this process may use, where a CPU mask or a container gives it less than the machine has.

ONNX Runtime's default threads ignore both, and torch's ignore a container's quota.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
CPUS = Path("/sys/devices/system/cpu")


def core_limit() -> int | None:
    """The most threads to compute with; None if the whole machine may be used."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    mask, quota = os.sched_getaffinity(0), min(_cpu_quotas(), default=math.inf)
    if min(len(mask), quota) >= (os.cpu_count() or 1):
        return None
    # Rounded down: threads that use up the quota are all stopped for the rest of its period.
    return max(1, int(min(_physical_cores(mask), quota)))


def memory_limit() -> float:
    """In bytes; infinite if there is none."""
    limits = [math.inf]
    for group in _groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):  # cgroup v2, and v1
            with suppress(OSError, ValueError):  # v2 writes "max" for none
                limits.append(int((group / name).read_text()))
    return min(limits)


def _cpu_quotas() -> Iterator[float]:
    """In cores. For none, cgroup v2 writes "max" and v1 writes -1."""
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                if quota > 0:
                    yield quota / period


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, whose limits all hold.

    A container may see its own group at the top, and then none of the others exist.
    """
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # v2 has one tree, and v1 one for each
            top, group = CGROUPS / controller if controllers else CGROUPS, Path(name.lstrip("/"))
            yield from (top / part for part in (group, *group.parents))


def _physical_cores(cpus: set[int]) -> int:
    """Two hardware threads of one core multiply matrices no faster than one."""
    try:
        return len({(CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in cpus})
    except OSError:
        return len(cpus)
