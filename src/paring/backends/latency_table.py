"""The measured times of a machine's kernels, and what they predict for other sizes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter

from paring.errors import InputError, check_format, read_as

FORMAT_VERSION = 1
Kind = Literal["matrix", "convolution", "depthwise"]
_MOST_MULTIPLICATIONS = 2e8
KINDS: tuple[Kind, ...] = ("matrix", "convolution", "depthwise")


@dataclass(frozen=True)
class Work:
    """One call of a layer. `inputs` are those that one output reads, at each of `taps` places in its window."""

    kind: Kind
    integer: bool
    places: int
    inputs: float
    outputs: float
    taps: int = 1

    def amounts(self) -> NDArray[np.float64]:
        """Calls, multiplications, weights and activations."""
        weights = self.inputs * self.outputs * self.taps
        return np.array([1, self.places * weights, weights, self.places * (self.inputs + self.outputs)])


@dataclass(frozen=True)
class Timing:
    work: Work
    milliseconds: Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class LatencyTable:
    machine: str
    timings: list[Timing]
    latency_table_version: int = FORMAT_VERSION

    def milliseconds(self, work: Work) -> float:
        return float(self._rates[work.kind, work.integer] @ work.amounts())

    @cached_property
    def _rates(self) -> dict[tuple[Kind, bool], NDArray[np.float64]]:
        """For each kernel, what one of each of the amounts takes: least squares on the relative errors."""
        from scipy.optimize import nnls

        rates = {}
        for key in {(timing.work.kind, timing.work.integer) for timing in self.timings}:
            own = [timing for timing in self.timings if (timing.work.kind, timing.work.integer) == key]
            amounts = np.array([timing.work.amounts() / timing.milliseconds for timing in own])
            rates[key] = nnls(amounts / amounts.max(0), np.ones(len(own)))[0] / amounts.max(0)
            # Noise must not make a multiplication seem free.
            rates[key][1] = max(rates[key][1], 0.1 / amounts[:, 1].max())
        return rates

    def write(self, path: Path) -> None:
        path.write_bytes(TypeAdapter(LatencyTable).dump_json(self, indent=1))


def profiled_sizes(kind: Kind, integer: bool) -> Iterator[Work]:
    if kind == "matrix":
        sizes = product((1, 16, 64, 512), (64, 256, 768), [1])
    else:
        sizes = product((4**2, 14**2, 48**2), (16, 64, 256), [9] if kind == "depthwise" else [1, 9])
    for places, width, taps in sizes:
        work = Work(kind, integer, places, 1 if kind == "depthwise" else width, width, taps)
        if work.amounts()[1] <= _MOST_MULTIPLICATIONS:
            yield work


def read_table(path: Path) -> LatencyTable:
    with read_as(f"{path} is not a latency table", "Make one with `paring profile` on the target"):
        stored = json.loads(path.read_bytes())
        check_format(path, stored["latency_table_version"], FORMAT_VERSION)
        table = TypeAdapter(LatencyTable).validate_python(stored)
    if len(table._rates) < 2 * len(KINDS):
        raise InputError(f"{path} lacks some kernels. Make it again with `paring profile`.")
    return table
