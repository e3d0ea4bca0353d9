"""One class for each row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from paring.errors import InputError
from paring.tasks.task import Array, Head, Metric, Scorer, Task, Weighted, kl_divergence, mean_of

if TYPE_CHECKING:
    from torch import Tensor

_TEMPERATURE = 2.0


def class_numbers(typed: list[Any], classes: tuple[str, ...], origin: str) -> list[int]:
    """Labels matched to the model's classes by name; or, if all are whole numbers, taken as positions. False is 0."""
    # Letter case is ignored, unless it is all that tells two classes apart.
    spellings = Counter(name.casefold() for name in {name.strip() for name in classes})

    def key(name: Any) -> str:
        text = str(name).strip()
        return (text if spellings[text.casefold()] > 1 else text.casefold()).removesuffix(".0")

    keys = list(map(key, typed))
    by_name = {key(name): number for number, name in enumerate(classes)}
    # A class with several names, as in "tench, Tinca tinca", answers to each that no other class has.
    synonyms = [(part.strip(), number) for number, name in enumerate(classes) for part in name.casefold().split(",")]
    uses = Counter(name for name, _ in synonyms)
    by_name = {name: number for name, number in synonyms if uses[name] == 1} | by_name
    # Where the classes are themselves named by numbers, a position would be a guess.
    by_position = (
        {}
        if any(name.strip().isdigit() for name in classes)
        else {str(number): number for number in range(len(classes))}
    )
    numbered = by_position or by_name
    is_binary = len(classes) == 2 and {"0", "1"} <= numbered.keys()
    by_truth = {"false": numbered["0"], "true": numbered["1"]} if is_binary else {}
    for numbers in (by_name, by_position, by_truth):
        if set(keys) <= numbers.keys():
            return [numbers[key] for key in keys]
    unknown = sorted(set(keys) - by_name.keys() - by_position.keys() or set(keys))
    raise InputError(
        f"{origin} has labels that the model doesn't: {', '.join(map(repr, unknown[:5]))}. Use the model's own "
        f"({', '.join(classes[:10])}{', ...' if len(classes) > 10 else ''}), or remove the label column."
    )


def confusion_matrix(actual: Array, predicted: Array, classes: int) -> Array:
    return np.bincount(actual * classes + predicted, minlength=classes**2).reshape(classes, classes)


def _by_class(scorer: Scorer, class_rows: Array) -> Scorer:
    """In a mean over classes, a row of the rarest one weighs most."""
    present = class_rows[class_rows > 0]
    return Weighted(scorer, 1 / float(len(present) * present.min()) if len(present) else 1.0)


def class_average(predicted: Array, actual: Array, score: Callable[[Array, Array, Array], Array]) -> Scorer:
    """The mean over the classes present of score(hits, predicted, actual), from two (rows, classes) masks."""
    count, classes = actual.shape
    marks = [np.nonzero(mask) for mask in (predicted & actual, predicted, actual)]

    def scorer(rows: Array) -> float:
        times = np.bincount(rows, minlength=count)
        hits, guesses, truths = (np.bincount(columns, times[lines], classes) for lines, columns in marks)
        present = truths > 0
        return float(score(hits[present], guesses[present], truths[present]).mean()) if present.any() else 0.0

    return _by_class(scorer, actual.sum(0))


def f1(hits: Array, predicted: Array, actual: Array) -> Array:
    return 2 * hits / np.maximum(predicted + actual, 1)


def area_under_curve(scores: Array, actual: Array) -> Scorer:
    """One class against the rest, averaged over the classes that have rows on both sides."""
    columns = []  # sorted once, since the scorer is called on many subsets
    for score, positive in zip(scores.T, actual.T, strict=True):
        if positive.any():
            negatives = np.flatnonzero(~positive)[np.argsort(score[~positive])]
            below, not_above = (np.searchsorted(score[negatives], score[positive], side) for side in ("left", "right"))
            columns.append((np.flatnonzero(positive), negatives, below, not_above))

    def scorer(rows: Array) -> float:
        times = np.bincount(rows, minlength=len(scores))
        areas = []
        for positives, negatives, below, not_above in columns:
            beaten = np.append(0, times[negatives].cumsum())
            if pairs := times[positives].sum() * beaten[-1]:
                areas.append(times[positives] @ (beaten[below] + beaten[not_above]) / 2 / pairs)
        return float(np.mean(areas)) if areas else 0.5

    return _by_class(scorer, actual.sum(0))


def probabilities(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


class Classification(Task):
    """Outputs with one name, as ImageNet's two cranes, are one class: a label or an answer can't tell them apart."""

    name = "classification"
    heads = (
        Head("classifier", "AutoModelForSequenceClassification", "ForSequenceClassification$"),
        Head("image-classifier", "AutoModelForImageClassification", "ForImageClassification"),
    )
    decisions = "class"

    @cached_property
    def _namesakes(self) -> Array:
        """For each output, the first one with its name."""
        _, firsts, names = np.unique(self.classes, return_index=True, return_inverse=True)
        return firsts[names]

    def predict(self, outputs: Array) -> Array:
        return np.array(self.classes, object)[outputs.argmax(1)]

    def as_labels(self, outputs: Array) -> Array:
        return self._namesakes[outputs.argmax(1)]

    def columns(self, outputs: Array) -> dict[str, Array]:
        return {"label": self.predict(outputs), "score": probabilities(outputs).max(1)}

    def read_labels(self, labels: Array, origin: str) -> Array:
        return self._namesakes[class_numbers(list(labels), self.classes, origin)]

    def metrics(self) -> list[Metric]:
        def mask(numbers: Array) -> Array:
            return numbers[:, None] == np.arange(len(self.classes))

        def averaged(score: Callable[[Array, Array, Array], Array]) -> Callable[[Array, Array], Scorer]:
            return lambda outputs, labels: class_average(mask(self.as_labels(outputs)), mask(labels), score)

        def auc(outputs: Array, labels: Array) -> Scorer:
            by_name = np.zeros(outputs.shape)
            np.add.at(by_name.T, self._namesakes, probabilities(outputs).T)
            return area_under_curve(by_name, mask(labels))

        return [
            Metric("accuracy", lambda outputs, labels: mean_of(self.as_labels(outputs) == labels)),
            Metric("macro-f1", averaged(f1)),
            Metric("recall", averaged(lambda hits, _, actual: hits / actual)),
            Metric("auc", auc),
        ]

    def agreement(self) -> Metric:
        return Metric("agreement", lambda outputs, original: mean_of(self._agree(outputs, original)), 3.0)

    def _agree(self, outputs: Array, original: Array) -> Array:
        return self.as_labels(outputs) == self.as_labels(original)

    def class_hits(self, outputs: Array, labels: Array) -> dict[str, Array]:
        predicted = self.as_labels(outputs)
        return {self.classes[number]: predicted[labels == number] == number for number in np.unique(labels)}

    def confusion(self, outputs: Array, labels: Array) -> Array:
        return confusion_matrix(labels, self.as_labels(outputs), len(self.classes))

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return kl_divergence(student / _TEMPERATURE, teacher / _TEMPERATURE)

    def label_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        others = labels.new_tensor(self._namesakes) != labels[:, None]
        return -outputs.log_softmax(1).masked_fill(others, -np.inf).logsumexp(1).mean()

    def score_errors(self, outputs: Array, original: Array) -> Array:
        """In the probability of the original's class."""
        return np.abs(probabilities(outputs) - probabilities(original))[np.arange(len(outputs)), original.argmax(1)]

    def closeness(self, outputs: Array, original: Array) -> dict[str, float]:
        wanted, given = (np.maximum(probabilities(logits.astype(np.float64)), 1e-300) for logits in (original, outputs))
        return {
            "Agreement, %": 100 * float(self._agree(outputs, original).mean()),
            "KL divergence, nats": float((wanted * np.log(wanted / given)).sum(1).mean()),
        }
