"""The options of the commands that make a model, with one set of defaults for Python and the command line."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

from paring.errors import InputError

_SECONDS = {"s": 1, "m": 60, "h": 3600}
_DURATION = re.compile(r"(\d+(?:\.\d+)?) *([smh])")
_GROUP_SIZES = (16, 32, 64, 128, 256)
EFFORTS = {"none": 0, "low": 50, "medium": 300, "high": 2000}  # the most steps of retraining for each block
RouterKind = Literal["flat", "tree", "chain"]
Command = Literal["compress", "distill", "quantize", "experts"]
ATTENTION = "attention"  # the --student that Paring designs itself


@dataclass(frozen=True, kw_only=True)
class Options:
    command: ClassVar[Command]

    max_drop: float | None = None  # in points of the metric; None takes the metric's own default
    metric: str | Callable[[Any, Any], float] | None = None
    strict: bool = False
    batch_size: int = 1
    serve_threads: int | None = None
    max_length: int | None = None
    target: str | Path | None = None
    time: str | float | None = "20m"
    threads: int | None = None
    device: str | None = None
    seed: int = 0
    task: str | None = None
    revision: str | None = None  # of a model on the hub
    subfolder: str | None = None
    text_column: str | Sequence[str] | None = None
    label_column: str | None = None
    encoding: str | None = None  # of a text file; None is UTF-8
    no_header: bool = False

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
        if self.time is not None or type(self).time is not None:
            seconds_of(self.time or 0, "--time")

    @property
    def seconds(self) -> float:
        return math.inf if self.time is None else seconds_of(self.time, "--time")

    @property
    def limits(self) -> dict[str, float]:
        """The budgets that were given."""
        names = ("parameters", "size", "memory", "latency", "latency_p95", "speedup")
        return {name: value for name in names if (value := getattr(self, name, None)) is not None}

    @property
    def needs_labels(self) -> str | None:
        """The option that can't do without labels on the training rows, if there is one."""
        return None

    def _check_fine_tune(self, duration: str | float | None) -> None:
        if duration is not None and seconds_of(duration, "--fine-tune") >= self.seconds:
            raise InputError(f"--fine-tune is a part of --time, so it must be under {self.time}; got {duration}.")


@dataclass(frozen=True, kw_only=True)
class BudgetOptions(Options):
    speedup: float | None = None
    latency: float | None = None
    size: float | None = None
    memory: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in self.limits.items():
            if not 0 < value < math.inf:
                raise InputError(f"--{name.replace('_', '-')} must be more than zero; got {value}.")


@dataclass(frozen=True, kw_only=True)
class CompressOptions(BudgetOptions):
    command = "compress"

    latency_p95: float | None = None
    no_cascade: bool = False
    recipe: str | Path | None = None
    portable: bool = False
    ray: str | None = None


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(Options):
    command = "quantize"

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
        self._check_fine_tune(self.fine_tune)

    @property
    def needs_labels(self) -> str | None:
        return "--fine-tune" if self.fine_tune else None

    @property
    def activations(self) -> int | None:
        """Their bits; None for float."""
        return int(bits) if (bits := str(self.activation_bits)).isdigit() else None


@dataclass(frozen=True)
class Sparsity:
    share: float  # of the weights, that are zero
    run: int | None = None  # if it holds within each run of so many inputs


@dataclass(frozen=True, kw_only=True)
class DistillOptions(BudgetOptions):
    command = "distill"
    USUAL_SHARE: ClassVar[float] = 0.25

    time: str | float | None = None  # one epoch
    keep: float | None = None  # None: the usual share, unless something else says how small the student is
    sparsity: float | str | None = None
    student: Any = None
    online: bool = False
    fine_tune: str | float | None = None
    alpha: float | None = None  # None: 0.1 with labels, 0 without
    beta: float = 1.0
    loss: Callable[[Any, Any], Any] | None = None
    divergence: Callable[[Any, Any], Any] | None = None
    parameters: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep is not None and not 0 < self.keep <= 1:
            raise InputError(f"--keep is a share of the weights, over 0 and at most 1; got {self.keep}.")
        if self.alpha is not None and not 0 <= self.alpha <= 1:
            raise InputError(f"--alpha must be from 0 to 1; got {self.alpha}.")
        if not 0 <= self.beta < math.inf:
            raise InputError(f"--beta must be at least 0; got {self.beta}.")
        if self.pattern and (others := [*self.limits, *["keep"] * (self.keep is not None)]):
            raise InputError(f"--sparsity can't go with --{others[0]}. Cut first, then distil that folder again.")
        self._check_fine_tune(self.fine_tune)

    @property
    def kept_share(self) -> float | None:
        sized = self.limits or self.sparsity is not None or self.student not in (None, ATTENTION)
        return self.keep or (None if sized else self.USUAL_SHARE)

    @property
    def cuts(self) -> bool:
        """Whether whole units are pruned."""
        return bool(self.kept_share or self.limits)

    @property
    def pattern(self) -> Sparsity | None:
        if self.sparsity is None:
            return None
        with suppress(ValueError):
            kept, _, run = str(self.sparsity).partition(":")
            if run and 0 < int(kept) < int(run):
                return Sparsity(1 - int(kept) / int(run), int(run))
            if not run and 0 < float(kept) < 1:
                return Sparsity(float(kept))
        raise InputError(f"--sparsity is a share between 0 and 1, or N:M as in 2:4; got {self.sparsity}.")

    @property
    def needs_labels(self) -> str | None:
        asked = {"--fine-tune": self.fine_tune, "--online": self.online, "--alpha": self.alpha, "loss=": self.loss}
        return next((name for name, value in asked.items() if value), None)


@dataclass(frozen=True, kw_only=True)
class ExpertOptions(Options):
    command = "experts"

    active: float = 0.25
    router: RouterKind = "flat"
    refine: str | float | None = None  # None: up to a thousand steps, within `time`
    expert_size: int | None = None  # None: by the tokens in a served batch

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.active <= 1:
            raise InputError(f"--active is a share of the neurons, over 0 and at most 1; got {self.active}.")
        for name, allowed in (("router", get_args(RouterKind)), ("expert_size", (None, *_GROUP_SIZES))):
            if (value := getattr(self, name)) not in allowed:
                names = ", ".join(map(str, filter(None, allowed)))
                raise InputError(f"--{name.replace('_', '-')} must be one of {names}; got {value}.")
        if self.seconds <= self.refine_seconds < math.inf:
            raise InputError(f"--refine is a part of --time, so it must be under {self.time}; got {self.refine}.")

    @property
    def refine_seconds(self) -> float:
        return math.inf if self.refine is None else seconds_of(self.refine, "--refine", may_be_zero=True)


def seconds_of(duration: str | float, option: str, may_be_zero: bool = False) -> float:
    if isinstance(duration, str):
        text = duration.strip().lower()
        if text != "0" and (not text or _DURATION.sub("", text).strip()):
            raise InputError(f"{option} needs a unit, as in 90s, 20m or 1h30m; got {duration!r}.")
        seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in _DURATION.findall(text))
    else:
        seconds = float(duration)
    if not 0 <= seconds < math.inf or not (seconds or may_be_zero):
        raise InputError(f"{option} must be {'at least' if may_be_zero else 'more than'} zero; got {duration}.")
    return seconds
