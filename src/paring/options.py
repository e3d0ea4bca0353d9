"""The options of `compress` and `quantize`, with their one set of defaults for Python and the command line."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from paring.errors import InputError

_SECONDS = {"s": 1, "m": 60, "h": 3600}
_DURATION = re.compile(r"(\d+(?:\.\d+)?) *([smh])")
_GROUP_SIZES = (16, 32, 64, 128, 256)
EFFORTS = {"none": 0, "low": 50, "medium": 300, "high": 2000}  # the most steps of retraining for each block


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
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """The options among a function's arguments."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls) if field.name in arguments})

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


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(Options):
    weight_bits: int = 4
    activation_bits: int | str | None = 8  # "float" or None leaves them as they are
    group_size: int | None = None  # None: 64 for language models and float activations, else no groups
    size: float | None = None
    effort: str | None = None  # None: low at 7 or 8 bits, else high
    loss_threshold: float = 1e-4
    fine_tune: str | float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.weight_bits) is not int or not 2 <= self.weight_bits <= 8:
            raise InputError(f"--weight-bits must be a whole number from 2 to 8; got {self.weight_bits!r}.")
        if str(self.activation_bits).lower() not in (*"2345678", "float", "none"):
            raise InputError(
                f"--activation-bits must be a whole number from 2 to 8, or float; got {self.activation_bits}."
            )
        for name, allowed in (("group_size", _GROUP_SIZES), ("effort", EFFORTS)):
            if (value := getattr(self, name)) is not None and value not in allowed:
                raise InputError(
                    f"--{name.replace('_', '-')} must be one of {', '.join(map(str, allowed))}; got {value}."
                )
        if self.size is not None and not self.size > 0:
            raise InputError(f"--size is in MB, and must be more than zero; got {self.size}.")
        if not self.loss_threshold >= 0:
            raise InputError(f"--loss-threshold must be at least 0; got {self.loss_threshold}.")
        if self.fine_tune is not None and seconds_of(self.fine_tune, "--fine-tune") >= self.seconds:
            raise InputError(f"--fine-tune is a part of --time, so it must be under {self.time}; got {self.fine_tune}.")

    @property
    def activations(self) -> int | None:
        """Their bits; None for float."""
        return int(bits) if (bits := str(self.activation_bits)).isdigit() else None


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
