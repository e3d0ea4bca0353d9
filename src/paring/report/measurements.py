"""What was measured. All of it comes from exported files in ONNX Runtime."""

import platform
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import onnxruntime

from paring.options import Command
from paring.resources import core_limit
from paring.serve.recipe import Recipe
from paring.serve.routing import Routing
from paring.serve.timing import Speed

# "inconclusive": the estimate is within the floor, but the rows can't show that the true loss is.
Verdict = Literal["proven", "likely", "inconclusive", "missed"]


@dataclass(frozen=True)
class Agreement:
    """How closely the answers follow the original's, from 0 to 100, where the metric itself doesn't say."""

    metric: str
    value: float
    least: float
    holds: bool  # false if the value is significantly under the least


@dataclass(frozen=True)
class Quality:
    """A paired comparison with the original."""

    metric: str
    original: float
    compressed: float
    drop: float
    bound: float  # the one-sided 95% upper bound of the drop
    floor: float
    verdict: Verdict
    rows: int
    rows_to_prove: int | None  # for "likely" and "inconclusive": how many rows would prove the same estimate
    harmed_classes: list[str]
    unit: str  # of the drop, its bound and the floor: "points" lost, or "percent" of a rise
    closeness: dict[str, float]  # finer figures of agreement with the original
    agreement: Agreement | None = None
    doubt: str | None = None  # why these rows can't tell a good candidate from a bad one

    @property
    def holds(self) -> bool:
        return self.verdict in ("proven", "likely")


@dataclass(frozen=True)
class Measured:
    """One file. The first of `speeds` is at the batch size asked for; a file that wasn't timed has none."""

    name: str
    megabytes: float
    speeds: list[Speed]
    quality: Quality | None


@dataclass(frozen=True)
class LayerCut:
    name: str
    unit: Literal["heads", "neurons", "channels"]
    before: int
    after: int
    width_before: int  # of the residual stream
    width_after: int


@dataclass(frozen=True)
class Module:
    """A layer. Its errors are squared gaps to its float counterpart's output, as shares of that output's square."""

    name: str
    weight_bits: int
    activation_bits: int | None
    kernel: str
    error_before: float  # retraining
    error_after: float


@dataclass(frozen=True)
class Mixture:
    """A feed-forward layer that is split into experts, on rows that weren't trained on."""

    name: str
    routing: Routing
    use: list[float]  # the share of the tokens for which each expert is on
    recall: float  # the share of the experts with the highest true sums that the router picks
    router_cost: float  # its weights and multiplications, as a share of the dense layer's


@dataclass(frozen=True)
class StageUse:
    """A stage of a cascade, on the test rows."""

    name: str
    megabytes: float
    share: float  # of the rows, that it answers
    score_error: float | None  # on those: the mean distance of its probabilities from the original's


@dataclass(frozen=True)
class Report:
    source: str
    task: str
    verdict: Verdict
    improved: bool  # false if nothing faster held the floor, so that the output is the original in float
    speedup: float
    quality: Quality
    original: Measured
    compressed: Measured
    candidates: list[Measured]  # from the mildest to the deepest; those after a miss have no quality
    steps: list[str]
    layers: list[LayerCut]
    evidence: str
    notes: list[str]
    machine: str
    seconds: float
    method: Command
    rival: Measured | None = None  # ONNX Runtime's own int8
    stages: list[StageUse] = field(default_factory=list)  # of a cascade
    modules: list[Module] = field(default_factory=list)
    mixtures: list[Mixture] = field(default_factory=list)
    unmet: str | None = None  # a budget or a floor that was asked for, and how far off the result is

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Disagreement:
    """The start of a checked row, and both answers. It is the user's data, so only the page holds it."""

    row: str
    original: str
    compressed: str


@dataclass(frozen=True, kw_only=True)
class DryRun:
    """What a dry run finds. How much faster and smaller the model gets, only training can tell."""

    source: str
    task: str
    recipe: Recipe
    can_prune: bool
    can_cascade: bool
    minutes: float
    gigabytes: float
    free_gigabytes: float
    rows: int
    checked_rows: int

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Evaluation:
    """An output folder on this machine. `metric` and `score` are None if there was nothing to judge by."""

    metric: str | None
    score: float | None
    rows: int
    model: Measured
    original: Measured | None
    machine: str

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def describe_machine(threads: int | None) -> str:
    threads = threads or core_limit()
    count = f"{threads} thread{'s' * (threads != 1)}" if threads else "its default threads"
    return f"ONNX Runtime {onnxruntime.__version__} with {count}, on this {platform.machine()} CPU"
