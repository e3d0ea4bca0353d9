"""How a table model is trained: one set of defaults, and the paper's."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Annotated, Any

from paring.errors import InputError
from paring.options import Encoding, Flag, NoHeader, Options, Threads

TUNING_TRIALS = 20
_REPLACEMENTS = ("frequency", "uniform")
_WHOLE_RANGES = {
    "threshold": (1, 10**9),
    "width": (1, 4096),
    "depth": (1, 16),
    "batch_size": (2, 8192),
    "pretrain_steps": (0, 10**9),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    by_rank: bool = True  # or else numbers are plain standard scores
    width: int = 256
    depth: int = 3  # of the encoder
    head_depth: int = 1  # of the output head
    embedding_size: int = 64  # of the vectors that the contrastive loss compares
    corruption_rate: float = 0.5
    replacement: str = "frequency"
    threshold: int = 1  # how often a value must occur to be drawn uniformly
    temperature: float = 0.3
    reconstruction: float = 1.0  # the weight of a second loss: restoring a row from its corrupted view
    batch_size: int = 256
    learning_rate: float = 4e-3
    pretrain_steps: int | None = None  # None: by the number of rows, or by patience
    patience: int | None = None  # in epochs; with it, training stops early on held-out rows, as in the paper
    sparsity: float = 0.4  # how hard fine-tuning pulls each feature's scale towards 0
    blend: bool = True  # with a kernel model, a linear one and trees
    compare: bool = True  # also cross-validate the network from scratch, and boosted trees

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Settings":
        """The `preset` among a function's arguments, changed by those of the others that aren't None."""
        if not isinstance(preset := arguments["preset"], str) or preset not in PRESETS:
            raise InputError(f"The preset must be one of {', '.join(PRESETS)}; got {preset!r}.")
        given = {setting.name: value for setting in fields(cls) if (value := arguments.get(setting.name)) is not None}
        # A grid search gives NumPy's scalars, which JSON doesn't take.
        return replace(
            PRESETS[preset],
            **{name: value.item() if hasattr(value, "item") else value for name, value in given.items()},
        )

    def __post_init__(self) -> None:
        for name, (lowest, highest) in _WHOLE_RANGES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and lowest <= int(value) <= highest):
                raise InputError(f"{name} must be a whole number from {lowest} to {highest:,}; got {value!r}.")
        for name, highest in (("corruption_rate", 1), ("temperature", 100), ("learning_rate", 1)):
            if not (isinstance(value := getattr(self, name), Real) and 0 < float(value) < highest):
                raise InputError(f"{name} must be above 0 and below {highest}; got {value!r}.")
        if self.replacement not in _REPLACEMENTS:
            raise InputError(f"replacement must be one of {', '.join(_REPLACEMENTS)}; got {self.replacement!r}.")
        if self.threshold > 1 and self.replacement != "uniform":
            raise InputError(f"A threshold of {self.threshold} needs the replacement 'uniform'.")


PRESETS = {
    "default": Settings(),
    "paper": Settings(
        by_rank=False,
        depth=4,
        head_depth=2,
        embedding_size=256,
        corruption_rate=0.6,
        temperature=1.0,
        reconstruction=0.0,
        batch_size=128,
        learning_rate=1e-3,
        patience=3,
        sparsity=0.0,
        blend=False,
    ),
}


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """Those that `paring table fit` and `pretrain` share. A setting of None is the preset's."""

    categorical: Annotated[list[str] | None, Flag("A column whose numbers are categories; may be repeated.")] = None
    ignore: Annotated[list[str] | None, Flag("A column to leave out; may be repeated.")] = None
    group: Annotated[
        str | None, Flag("A column such as the customer, whose rows belong together; by default found.")
    ] = None
    no_group: Annotated[bool, Flag("Don't look for rows that belong together.")] = False
    preset: Annotated[str, Flag("default, or paper for SCARF as published.")] = "default"
    corruption_rate: Annotated[float | None, Flag("The share of a row's columns that pretraining replaces.")] = None
    replacement: Annotated[str | None, Flag("How replacements are drawn: frequency, or uniform over the values.")] = (
        None
    )
    threshold: Annotated[int | None, Flag("How often a value must occur to be drawn uniformly.")] = None
    pretrain_steps: Annotated[int | None, Flag("Batches to pretrain on; by default set by the number of rows.")] = None
    threads: Threads = None
    seed: Annotated[int, Flag("Seeds the weights, batches and folds.")] = 0
    encoding: Encoding = None
    no_header: NoHeader = False

    def __post_init__(self) -> None:
        Options(threads=self.threads, seed=self.seed)
        if self.group and self.no_group:
            raise InputError(f"--group {self.group} and --no-group contradict each other. Give one.")
