"""The options of `compress`, with their one set of defaults for Python and the command line."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from paring.errors import InputError

_SECONDS = {"s": 1, "m": 60, "h": 3600}
_DURATION = re.compile(r"(\d+(?:\.\d+)?) *([smh])")


@dataclass(frozen=True, kw_only=True)
class Options:
    max_drop: float | None = None  # in points of the metric; None takes the metric's own default
    metric: str | Callable[[Any, Any], float] | None = None
    strict: bool = False
    batch_size: int = 1
    serve_threads: int | None = None
    max_length: int | None = None
    time: str | float = "20m"
    threads: int | None = None
    device: str | None = None
    seed: int = 0
    task: str | None = None
    text_column: str | Sequence[str] | None = None
    label_column: str | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        """The options among a function's arguments."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def __post_init__(self) -> None:
        if self.max_drop is not None and not 0 <= self.max_drop <= 100:
            raise InputError(f"--max-drop is in points, from 0 to 100; got {self.max_drop}.")
        for name, lowest in (
            ("batch_size", 1),
            ("serve_threads", 1),
            ("threads", 1),
            ("max_length", 4),
            ("seed", 0),
        ):
            if (value := getattr(self, name)) is not None and value < lowest:
                raise InputError(f"--{name.replace('_', '-')} must be at least {lowest}; got {value}.")
        seconds_of(self.time, "--time")

    @property
    def seconds(self) -> float:
        return seconds_of(self.time, "--time")


def seconds_of(duration: str | float, option: str) -> float:
    if isinstance(duration, str):
        text = duration.strip().lower()
        if not text or _DURATION.sub("", text).strip():
            raise InputError(f"{option} needs a unit, as in 90s, 20m or 1h30m; got {duration!r}.")
        seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in _DURATION.findall(text))
    else:
        seconds = float(duration)
    if not 0 < seconds < math.inf:
        raise InputError(f"{option} must be more than zero; got {duration}.")
    return seconds
