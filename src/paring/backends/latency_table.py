"""The measured times of a machine's kernels, and what they predict for other sizes."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter

from paring.errors import InputError, first_line

FORMAT_VERSION = 1
Kind = Literal["matrix", "convolution", "depthwise"]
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
        for key in {(it.work.kind, it.work.integer) for it in self.timings}:
            own = [it for it in self.timings if (it.work.kind, it.work.integer) == key]
            amounts = np.array([it.work.amounts() / it.milliseconds for it in own])
            rates[key] = nnls(amounts / amounts.max(0), np.ones(len(own)))[0] / amounts.max(0)
            # Noise must not make a multiplication seem free.
            rates[key][1] = max(rates[key][1], 0.1 / amounts[:, 1].max())
        return rates

    def write(self, path: Path) -> None:
        path.write_bytes(TypeAdapter(LatencyTable).dump_json(self, indent=1))


def read_table(path: Path) -> LatencyTable:
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored["latency_table_version"]) <= FORMAT_VERSION:
            table = TypeAdapter(LatencyTable).validate_python(stored)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not a latency table: {first_line(error)}. Make one with `paring profile` on the target."
        ) from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade Paring.")
    if len(table._rates) < 2 * len(KINDS):
        raise InputError(f"{path} lacks some kernels. Make it again with `paring profile`.")
    return table
