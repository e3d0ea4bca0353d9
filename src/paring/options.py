"""The options of the commands that make a model. Python's keywords and the command line are both made from these."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

from paring.errors import InputError

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SECONDS = {"s": 1, "m": 60, "h": 3600}
_DURATION = re.compile(r"(\d+(?:\.\d+)?) *([smh])")
_GROUP_SIZES = (16, 32, 64, 128, 256)
EFFORTS = {"none": 0, "low": 50, "medium": 300, "high": 2000}  # the most steps of retraining for each block
RouterKind = Literal["flat", "tree", "chain"]
Command = Literal["compress", "distill", "quantize", "experts"]
ATTENTION = "attention"  # the --student that Paring designs itself


@dataclass(frozen=True)
class Flag:
    """Makes an option one of the command line too. `typed` is its type there, if Python takes more."""

    help: str
    typed: Any = None
    also: str | None = None  # another name


Duration = str | float | None
Encoding = Annotated[str | None, Flag("The encoding of a text file, such as cp1252 or utf-16; by default UTF-8.")]
NoHeader = Annotated[bool, Flag("The file's first row is data. Its columns go by number, from 1.")]
TextColumn = Annotated[
    str | Sequence[str] | None,
    Flag("The column of text or images; give it twice for pairs of texts.", list[str] | None, also="--image-column"),
]
ServeThreads = Annotated[int | None, Flag("The threads that it will be served with; by default all cores.")]
Threads = Annotated[int | None, Flag("The threads to train with; by default all cores.")]
FineTune = Annotated[Duration, Flag("First train the float model on the labels, for this much of --time.", str | None)]


@dataclass(frozen=True, kw_only=True)
class MeasuringOptions:
    """Those of `evaluate`, which every command that makes a model has too."""

    metric: Annotated[
        str | Callable[[Any, Any], float] | None,
        Flag("accuracy, macro-f1, recall, auc, agreement, ...; by default the task's own.", str | None),
    ] = None
    batch_size: Annotated[int, Flag("The batch size that it will be served at.")] = 1
    serve_threads: ServeThreads = None
    revision: Annotated[str | None, Flag("The model's branch, tag or commit on the hub; by default its latest.")] = None
    subfolder: Annotated[str | None, Flag("The folder within the model's own that holds its files.")] = None
    text_column: TextColumn = None
    label_column: Annotated[str | None, Flag("The column of labels, if there is one.")] = None
    encoding: Encoding = None
    no_header: NoHeader = False

    def __post_init__(self) -> None:
        self._check_least(batch_size=1, serve_threads=1)

    def _check_least(self, **lowest: int) -> None:
        for name, least in lowest.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"{flag_of(name)} must be at least {least}; got {value}.")

    def _check_among(self, **allowed: Collection[Any]) -> None:
        for name, values in allowed.items():
            if (value := getattr(self, name)) is not None and value not in values:
                raise InputError(f"{flag_of(name)} must be one of {', '.join(map(str, values))}; got {value}.")


@dataclass(frozen=True, kw_only=True)
class Options(MeasuringOptions):
    command: ClassVar[Command]

    max_drop: Annotated[float | None, Flag("The points of quality to give up; 1 with labels.")] = None
    time: Annotated[Duration, Flag("The time for the whole run, such as 90s, 20m or 1h.", str)] = "20m"
    max_length: Annotated[int | None, Flag("Cut texts at this many tokens.")] = None
    threads: Threads = None
    device: Annotated[str | None, Flag("Where to train; by default a GPU if there is one.")] = None
    seed: Annotated[int, Flag("Seeds the splits, batches and augmentation.")] = 0
    task: Annotated[
        str | None, Flag("What its outputs mean, such as classification or embedding; by default the model's own.")
    ] = None
    # In Python only. None of these changes what a run makes of the same encoded rows.
    tokenizer: Any = field(default=None, compare=False)  # for a module that has none of its own
    image_processor: Any = field(default=None, compare=False)  # the same
    checkpoint: str | Path | None = field(default=None, compare=False)  # a folder from which the same call goes on
    progress: Callable[[str], None] | None = field(default=None, compare=False)  # gets a line on what is going on

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_drop is not None and not 0 <= self.max_drop <= 100:
            raise InputError(f"--max-drop is in points, from 0 to 100; got {self.max_drop}.")
        self._check_least(threads=1, max_length=4, seed=0)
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
    def is_strict(self) -> bool:
        return bool(getattr(self, "strict", False))

    @property
    def needs_labels(self) -> str | None:
        """The option that can't do without labels on the training rows, if there is one."""
        return None

    def _check_fine_tune(self, duration: str | float | None) -> None:
        if duration is not None and seconds_of(duration, "--fine-tune") >= self.seconds:
            raise InputError(f"--fine-tune is a part of --time, so it must be under {self.time}; got {duration}.")


@dataclass(frozen=True, kw_only=True)
class BudgetOptions(Options):
    speedup: Annotated[float | None, Flag("At least this many times as fast, by the mean time.")] = None
    latency: Annotated[float | None, Flag("The most milliseconds for a batch, as a mean.")] = None
    size: Annotated[float | None, Flag("The file's most MB.")] = None
    memory: Annotated[float | None, Flag("The most MB that serving it takes.")] = None
    target: Annotated[
        str | Path | None,
        Flag("The latency table of the machine that will serve it, from `paring profile`.", Path | None),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in self.limits.items():
            if not 0 < value < math.inf:
                raise InputError(f"{flag_of(name)} must be more than zero; got {value}.")


@dataclass(frozen=True, kw_only=True)
class CompressOptions(BudgetOptions):
    command = "compress"

    strict: Annotated[bool, Flag("Accept only a proven verdict.")] = False
    latency_p95: Annotated[float | None, Flag("The most milliseconds for 95% of the batches.")] = None
    no_cascade: Annotated[bool, Flag("Make one model, with the same time for every row.")] = False
    recipe: Annotated[str | Path | None, Flag("An earlier output folder, whose recipe is repeated.", Path | None)] = (
        None
    )
    portable: Annotated[bool, Flag("Write standard ONNX operators only.")] = False
    ray: Annotated[str | None, Flag("The address of a Ray cluster, for the trials of number formats.")] = None


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(Options):
    command = "quantize"

    weight_bits: Annotated[int, Flag("From 2 to 8.")] = 4
    activation_bits: Annotated[int | str | None, Flag("From 2 to 8, or float.", str)] = 8
    group_size: Annotated[
        int | None, Flag("Weights that share a scale; 64 in language models, and elsewhere all of an output's.")
    ] = None
    size: Annotated[float | None, Flag("The file's MB. Each layer's weight bits are then chosen to fit.")] = None
    effort: Annotated[
        str | None, Flag("How much to retrain: none, low, medium or high; by default high, and low at 7 or 8 bits.")
    ] = None
    loss_threshold: Annotated[float, Flag("A block's retraining stops at this loss.")] = 1e-4
    fine_tune: FineTune = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.weight_bits) is not int or not 2 <= self.weight_bits <= 8:
            raise InputError(f"--weight-bits must be a whole number from 2 to 8; got {self.weight_bits!r}.")
        if str(self.activation_bits).lower() not in (*"2345678", "float", "none"):
            raise InputError(
                f"--activation-bits must be a whole number from 2 to 8, or float; got {self.activation_bits}."
            )
        self._check_among(group_size=_GROUP_SIZES, effort=EFFORTS)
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

    time: Annotated[Duration, Flag("The time for the whole run, such as 20m; by default, one epoch.", str | None)] = (
        None
    )
    keep: Annotated[
        float | None, Flag(f"The share of the weights to keep, embeddings aside; by default {USUAL_SHARE}.")
    ] = None
    sparsity: Annotated[
        float | str | None, Flag("Prune single weights instead: a share such as 0.9, or N:M such as 2:4.", str | None)
    ] = None
    student: Annotated[Any, Flag(f"A model to train as the student, or `{ATTENTION}` for a new one.", str | None)] = (
        None
    )
    online: Annotated[bool, Flag("Train the teacher on the labels in the same steps.")] = False
    fine_tune: FineTune = None
    alpha: Annotated[float | None, Flag("The labels' share of the loss; 0.1 if there are any.")] = None
    beta: Annotated[float, Flag("The weight of attention transfer in the loss.")] = 1.0
    parameters: Annotated[int | None, Flag("The most parameters, with the embeddings.")] = None
    loss: Callable[[Any, Any], Any] | None = None  # of (outputs, labels), in place of the task's own
    divergence: Callable[[Any, Any], Any] | None = None  # of (outputs, the teacher's outputs), likewise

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

    active: Annotated[float, Flag("The share of the feed-forward neurons that a token runs.")] = 0.25
    router: Annotated[RouterKind, Flag("flat, tree (coarse to fine) or chain (from layer to layer).", str)] = "flat"
    refine: Annotated[
        Duration,
        Flag("How much of --time to train for, without labels; 0s for none. By default, 1,000 steps.", str | None),
    ] = None
    expert_size: Annotated[
        int | None, Flag("The neurons in an expert, from 16 to 256; by default 32 for few tokens a call, else 128.")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.active <= 1:
            raise InputError(f"--active is a share of the neurons, over 0 and at most 1; got {self.active}.")
        self._check_among(router=get_args(RouterKind), expert_size=_GROUP_SIZES)
        if self.seconds <= self.refine_seconds < math.inf:
            raise InputError(f"--refine is a part of --time, so it must be under {self.time}; got {self.refine}.")

    @property
    def refine_seconds(self) -> float:
        return math.inf if self.refine is None else seconds_of(self.refine, "--refine", may_be_zero=True)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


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


def takes_options(options_type: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Has a function's signature show these options in place of its `*args` and `**keywords`."""

    def with_signature(function: _Function) -> _Function:
        own = inspect.signature(function)
        named = [
            given for given in own.parameters.values() if given.kind not in (given.VAR_POSITIONAL, given.VAR_KEYWORD)
        ]
        vars(function)["__signature__"] = own.replace(
            parameters=[*named, *inspect.signature(options_type).parameters.values()]
        )
        return function

    return with_signature
