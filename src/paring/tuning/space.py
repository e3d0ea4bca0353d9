"""A search space as the trials have revealed it, with every value as a coordinate from 0 to 1."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

Array = NDArray[np.float64]
Setting = dict[str, float]  # a coordinate for each parameter that is in use

_FEW_LEVELS = 32
_DIGITS = 10  # coordinates that agree to here are the same setting


@dataclass(frozen=True)
class Axis:
    """One parameter. Each of a discrete one's values owns a stretch of the axis, and stands for all of it."""

    distribution: BaseDistribution
    low: float
    high: float
    step: float  # 0 if it is continuous
    log: bool

    @classmethod
    def of(cls, distribution: BaseDistribution) -> "Axis":
        if isinstance(distribution, CategoricalDistribution):
            return cls(distribution, 0, len(distribution.choices) - 1, 1, False)
        assert isinstance(distribution, FloatDistribution | IntDistribution)
        step = distribution.step or (distribution.low if distribution.single() and distribution.log else 0)
        step = step or (max(1.0, abs(distribution.low)) if distribution.single() else 0.0)
        return cls(distribution, distribution.low, distribution.high, step, distribution.log)

    @property
    def is_categorical(self) -> bool:
        return isinstance(self.distribution, CategoricalDistribution)

    @property
    def levels(self) -> float:
        return round((self.high - self.low) / self.step) + 1 if self.step else math.inf

    def coordinate(self, value: Any) -> float:
        return float(self.coordinates(self.distribution.to_internal_repr(value)))

    def value(self, coordinate: float) -> Any:
        number = float(self._numbers(coordinate))
        if self.step and not self.distribution.single():
            number = float(f"{number:.15g}")  # 0.3, not 0.30000000000000004
        return self.distribution.to_external_repr(number)

    def snap(self, coordinates: Array) -> Array:
        return self.coordinates(self._numbers(coordinates)) if self.step else coordinates.clip(0, 1)

    def coordinates(self, numbers: Any) -> Array:
        start, end = self._ends()
        return ((np.log(numbers) if self.log else np.asarray(numbers)) - start) / (end - start)

    def _numbers(self, coordinates: Any) -> Array:
        start, end = self._ends()
        numbers = start + np.asarray(coordinates) * (end - start)
        numbers = np.exp(numbers) if self.log else numbers
        if self.step:
            numbers = self.low + np.round((numbers - self.low) / self.step) * self.step
        return np.clip(numbers, self.low, self.high)

    def _ends(self) -> tuple[float, float]:
        start, end = self.low - self.step / 2, self.high + self.step / 2
        return (math.log(start), math.log(end)) if self.log else (start, end)


class Draw:
    """Random coordinates for one trial, without knowing which parameters are still to come.

    Trials with different numbers get different combinations of few-valued parameters, while any are left.
    """

    def __init__(self, seed: int, number: int) -> None:
        self._seed, self._number = seed, number
        self._rest, self._path = number, ""

    def coordinate(self, name: str, axis: Axis) -> float:
        if axis.levels > _FEW_LEVELS:
            return random.Random(f"{self._seed} {self._number} {name}").random()
        count = int(axis.levels)
        self._rest, digit = divmod(self._rest, count)
        level = random.Random(f"{self._seed} {self._path} {name}").sample(range(count), count)[digit]
        self._path += f"{level},"
        return float(axis.coordinates(axis.low + level * axis.step))


@dataclass
class Space:
    """The parameters seen so far, in the order in which they were asked for.

    Points are rows (parameters,) of coordinates, with NaN for a parameter that isn't in use.
    """

    axes: dict[str, Axis] = field(default_factory=dict)
    # For a conditional parameter's column: the column that switches it, and the coordinates that turn it off.
    switches: dict[int, tuple[int, Array]] = field(default_factory=dict)

    def learn_axes(self, distributions: Mapping[str, BaseDistribution]) -> None:
        for name, distribution in distributions.items():
            if name not in self.axes or self.axes[name].levels == 1:
                self.axes[name] = Axis.of(distribution)

    def learn_switches(self, points: Array) -> None:
        """Explain each parameter's absence from these whole trials by an earlier discrete one, if any does."""
        codes, self.switches = _codes(points), {}
        discrete = [column for column, axis in enumerate(self.axes.values()) if axis.step]
        for column in np.flatnonzero(np.isnan(points).any(0)).tolist():
            absent = np.isnan(points[:, column])
            options = [
                (other, off)
                for other in discrete
                if other < column and not np.isin(codes[~absent, other], off := np.unique(codes[absent, other])).any()
            ]
            if options:
                self.switches[column] = min(options, key=lambda option: len(np.unique(codes[:, option[0]])))

    def point(self, setting: Setting) -> Array:
        return np.array([setting.get(name, np.nan) for name in self.axes])

    def setting(self, point: Array) -> Setting:
        return {name: value for name, value in zip(self.axes, point.tolist(), strict=True) if not math.isnan(value)}

    def settle(self, points: Array) -> Array:
        """Any (rows, parameters) of coordinates, as the points that trials would make of them."""
        points = np.column_stack([axis.snap(column) for axis, column in zip(self.axes.values(), points.T, strict=True)])
        for column, (other, off) in self.switches.items():
            points[np.isin(_codes(points[:, other]), off), column] = np.nan
        return points

    def anywhere(self, count: int, generator: np.random.Generator) -> Array:
        return self.settle(generator.random((count, len(self.axes))))

    def near(self, centre: Array, reach: float, count: int, generator: np.random.Generator) -> Array:
        """Points that differ from `centre` in a few parameters, by about `reach`."""
        axes, size = self.axes.values(), (count, len(self.axes))
        changed = generator.random(size) < generator.random((count, 1)) ** 2
        changed[np.arange(count), generator.integers(len(axes), size=count)] = True
        strides = np.maximum(reach * generator.lognormal(0, 0.7, (count, 1)), [1 / axis.levels for axis in axes])
        redrawn = np.isnan(centre) | (changed & np.array([axis.is_categorical for axis in axes]))
        moved = centre + changed * strides * generator.standard_normal(size)
        return self.settle(np.where(redrawn, generator.random(size), moved))

    def drawn(self, draw: Draw) -> Array:
        """The point of a trial that started before the space was known."""
        point = np.full(len(self.axes), np.nan)
        for column, (name, axis) in enumerate(self.axes.items()):
            other, off = self.switches.get(column, (0, np.empty(0)))
            if _codes(point[other]) not in off:
                point[column] = draw.coordinate(name, axis)
        return self.settle(np.nan_to_num(point)[None])[0]

    def features(self, points: Array) -> tuple[Array, NDArray[np.intp]]:
        """(rows, features) in which distances mean something, and each feature's parameter."""
        parts = [
            (np.floor(values[:, None] * axis.levels) == np.arange(axis.levels)) * 0.5**0.5
            if axis.is_categorical
            else np.nan_to_num(values[:, None], nan=0.5)
            for axis, values in zip(self.axes.values(), points.T, strict=True)
        ]
        return np.hstack(parts), np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])


def keys(points: Array) -> list[bytes]:
    """Equal for points that are the same setting."""
    return [row.tobytes() for row in np.ascontiguousarray(_codes(points))]


def _codes(points: Array) -> Array:
    return np.nan_to_num(points, nan=-1).round(_DIGITS) + 0.0
