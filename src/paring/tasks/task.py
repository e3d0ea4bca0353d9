"""What every task provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from paring.errors import InputError
from paring.tasks.outputs import Outputs

if TYPE_CHECKING:
    from torch import Tensor

Array = NDArray[Any]
# What a row's logits decide: one class, yes or no for each label, a tag for each word, or a start and an end.
Decisions = Literal["class", "labels", "tags", "span"]
Scorer = Callable[[Array], float]  # row numbers to a score from 0 to 1, so that rows can be resampled

# What a feed holds beside the model's inputs, if its task `reads_offsets`: each row's text (the second of a pair),
# each token's characters in it (rows, length, 2), and the number of its word there, or -1.
TEXTS, SPANS, WORDS = "_texts", "_spans", "_words"
FORCED = "_forced"  # (rows, length): the tokens of an answer that the model has no say in


@dataclass(frozen=True)
class Head:
    """A kind of transformers model."""

    kind: str  # its name in `paring.json`
    auto_class: str  # that loads it
    architectures: str  # a pattern in the names of its classes
    needs_image_processor: bool = False


@dataclass(frozen=True)
class Metric:
    """A measure of quality; higher is better. Its truth is the labels, or else the original's outputs."""

    name: str
    scorer: Callable[[Array, Array], Scorer]  # (outputs, truth)
    floor: float = 1.0  # the points that may be lost by default
    relative: bool = False  # a cost instead, of any size, whose loss is its rise in percent
    reach: float = 1.0  # of an agreement: how many of its floors were measured to cost a point with labels

    @property
    def power(self) -> int:
        """Changed answers grow as the root of an error's variance, and a cost as that variance."""
        return 1 if self.relative else 2

    def shown(self, score: float) -> float:
        return float(score if self.relative else 100 * score)

    def loss(self, before: float, after: float) -> float:
        return 100 * float(after / before - 1 if self.relative else before - after)


@dataclass(frozen=True)
class Mean:
    """A scorer that averages a score for each row."""

    per_row: Array

    def __call__(self, rows: Array) -> float:
        return float(self.per_row[rows].mean())

    @property
    def counts_rows(self) -> bool:
        """Whether each row is simply right or wrong, which allows an exact test."""
        return self.per_row.dtype == bool


@dataclass(frozen=True)
class Weighted:
    """A scorer in which one row can weigh more than 1 / rows, as a rare class's does in a mean over classes."""

    scorer: Scorer
    row_weight: float

    def __call__(self, rows: Array) -> float:
        return self.scorer(rows)


def mean_of(per_row: Array) -> Scorer:
    return Mean(per_row)


def ratio_of(parts: Array, wholes: Array) -> Scorer:
    """The sum of the rows' `parts` over that of their `wholes`; 1 if there is nothing to get right."""

    def scorer(rows: Array) -> float:
        whole = wholes[rows].sum()
        return float(parts[rows].sum() / whole) if whole else 1.0

    return Weighted(scorer, float(np.square(wholes / wholes.sum()).sum()) if wholes.any() else 1.0)


def model_inputs(feed: Mapping[str, Array]) -> dict[str, Array]:
    return {name: array for name, array in feed.items() if name not in (TEXTS, SPANS, WORDS, FORCED)}


def objects(values: Iterable[Any]) -> Array:
    return np.fromiter(values, object)


def all_finite(digests: Array) -> bool:
    return digests.dtype == object or bool(np.isfinite(digests).all())


def kl_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    """Between the distributions that these logits give, in nats for each row or token."""
    wanted = teacher.log_softmax(-1)
    return (wanted.exp() * (wanted - student.log_softmax(-1))).sum(-1).mean()


@dataclass(frozen=True)
class Task(ABC):
    name: ClassVar[str]
    heads: ClassVar[Sequence[Head]] = ()  # the models that have this task, unless their settings name another
    output_name: ClassVar[str] = "logits"
    empty_label_counts: ClassVar[bool] = False  # or else a row with an empty label is an unlabelled one
    generates: ClassVar[bool] = False  # it predicts each next token, and is served one token at a time
    has_label_loss: ClassVar[bool] = True
    reads_offsets: ClassVar[bool] = False  # its answers are places in the text
    decisions: ClassVar[Decisions | None] = None  # without them, a stage of a cascade can't tell when it is sure
    usual_columns: ClassVar[tuple[str, ...]] = ()
    usual_labels: ClassVar[tuple[str, ...]] = ()
    classes: tuple[str, ...] = ()
    outputs: Outputs | None = None  # None for the logits alone

    @abstractmethod
    def predict(self, outputs: Array) -> Array:
        """What `predict` returns for these outputs."""

    @abstractmethod
    def columns(self, outputs: Array) -> dict[str, Array]:
        """The columns that `paring predict` prints."""

    @abstractmethod
    def read_labels(self, labels: Array, origin: str) -> Array:
        """Labels as they were typed, in the form that the metrics take."""

    @abstractmethod
    def metrics(self) -> list[Metric]:
        """The measures against labels; the default comes first."""

    @abstractmethod
    def agreement(self) -> Metric:
        """The measure against the original. Its floor should cost about a point with labels."""

    def fidelity(self) -> Metric:
        """The measure against the original that is bounded beside any other metric."""
        return self.agreement()

    @abstractmethod
    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """The training loss between two batches of outputs."""

    def counted(self, outputs: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        """The outputs that mean something: none of those for padding."""
        return outputs

    def as_given(self, outputs: Any) -> Any:
        """An array or tensor of outputs, as the model's own forward would return it."""
        return self.outputs.held(self.outputs.apart(outputs)) if self.outputs else outputs

    def stitch(self, text: str, windows: Sequence[tuple[int, Any]]) -> Any:
        """A text's digest from those of its windows, each with its first character, if the task `reads_offsets`."""
        raise NotImplementedError

    def targets(self, labels: Array, feed: Callable[[], Mapping[str, Array]]) -> Array:
        """A batch's labels, as `read_labels` gives them, in the form that `label_loss` takes."""
        return labels.astype(np.float32) if labels.dtype == np.float64 else labels

    def label_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The training loss against the `targets`, if the task `has_label_loss`."""
        raise NotImplementedError

    def knows_any(self, labels: Array) -> bool:
        """Whether any of these is one of the model's classes."""
        for label in set(labels) if self.classes else ():
            with suppress(InputError):
                self.read_labels(np.array([label], object), "")
                return True
        return False

    def digest(self, outputs: Array, feed: Mapping[str, Array]) -> Array:
        """What the metrics need of a batch's outputs, a line for each row."""
        return outputs

    def digesting(self, model: Callable[[dict[str, Array]], Array]) -> Callable[[dict[str, Array]], Array]:
        return lambda feed: self.digest(model(feed), feed)

    def closeness(self, outputs: Array, original: Array) -> dict[str, float]:
        """Finer figures of agreement with the original, by name, to show beside the metric."""
        return {}

    def score_errors(self, outputs: Array, original: Array) -> Array:
        """For each row, how far the probabilities that a user reads are from the original's."""
        scores = [
            [values for name, values in self.columns(side).items() if name.startswith("score")]
            for side in (outputs, original)
        ]
        return np.abs(np.subtract(scores[0], scores[1])).mean(0)

    def gaps(self, outputs: Array, original: Array) -> Array:
        """For each row, how far its answer is from the original's; 0 where it is the same."""
        if outputs.dtype == object:
            agreement = self.agreement().scorer(outputs, original)
            return np.array([1 - agreement(np.array([row])) for row in range(len(outputs))])
        distances = np.linalg.norm((outputs - original).reshape(len(outputs), -1), axis=1)
        said = [next(iter(self.columns(side).values())) for side in (outputs, original)]
        return distances * (said[0] != said[1]) if said[0].dtype == object else distances

    def in_words(self, outputs: Array) -> list[str]:
        """Each row's answer, in short."""
        columns = list(self.columns(outputs).values())
        if columns[0].dtype == object:
            return list(map(str, columns[0]))
        return [
            ", ".join(f"{value:.3g}" for value in row[:3]) + ", ..." * (len(row) > 3) for row in np.stack(columns, 1)
        ]

    def class_hits(self, outputs: Array, labels: Array) -> dict[str, NDArray[np.bool_]]:
        """For each class, whether each of its rows was recognised. Empty where there are no classes."""
        return {}

    def confusion(self, outputs: Array, labels: Array) -> Array | None:
        """(classes, classes): how often each label meets each answer. None where there are no classes."""
        return None

    def shuffled(self, outputs: Array, generator: np.random.Generator) -> Array:
        """The outputs of a model that ignores its input, and gives each answer as often as these do."""
        return outputs[generator.permutation(len(outputs))]

    def default_metric(self, original: Array, labels: Array) -> Metric:
        """The default against labels, now that the original's outputs are known."""
        return self.metrics()[0]

    def as_labels(self, outputs: Array) -> Array:
        """Outputs in the form of `read_labels`, which is also how a user's own metric gets them."""
        return self.predict(outputs)

    def own_metric(self, function: Callable[[Any, Any], float], labelled: bool) -> Metric:
        def scorer(outputs: Array, labels: Array) -> Scorer:
            predictions = self.as_labels(outputs)
            return lambda rows: float(function(labels[rows], predictions[rows]))

        return _needing_labels(Metric(getattr(function, "__name__", "custom metric"), scorer), labelled)

    def uses_labels(self, asked: str | Callable[[Any, Any], float] | None) -> bool:
        """Whether that metric would look at labels, if there were any."""
        return callable(asked) or (asked != self.agreement().name and bool(self.metrics()))

    def choose_metric(self, asked: str | Callable[[Any, Any], float] | None, labelled: bool) -> Metric:
        """The metric asked for, by name or as a function of (labels, predictions); or else the default."""
        if asked is None:
            return self.metrics()[0] if labelled else self.agreement()
        if asked == self.agreement().name:
            return self.agreement()
        if callable(asked):
            return self.own_metric(asked, labelled)
        known = {metric.name: metric for metric in self.metrics()}
        if asked.lower() not in known:
            names = ", ".join([*known, self.agreement().name])
            raise InputError(f"--metric for {self.name} must be one of {names}; got {asked!r}.")
        return _needing_labels(known[asked.lower()], labelled)


def _needing_labels(metric: Metric, labelled: bool) -> Metric:
    if not labelled:
        raise InputError(f"--metric {metric.name} needs labels, and the checked rows have none.")
    return metric
