"""One class for each row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from paring.errors import InputError
from paring.tasks.task import Array, Metric, Scorer, Task, kl_divergence, mean_of

if TYPE_CHECKING:
    from torch import Tensor

_TEMPERATURE = 2.0


def class_numbers(typed: list[Any], classes: tuple[str, ...], origin: str) -> list[int]:
    """Labels matched to the model's classes by name; or, if all are whole numbers, taken as positions."""
    keys = [str(label).strip().casefold().removesuffix(".0") for label in typed]
    by_name = {name.strip().casefold(): number for number, name in enumerate(classes)}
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
    for numbers in (by_name, by_position):
        if set(keys) <= numbers.keys():
            return [numbers[key] for key in keys]
    unknown = sorted(set(keys) - by_name.keys() - by_position.keys() or set(keys))
    raise InputError(
        f"{origin} has labels that the model doesn't: {', '.join(map(repr, unknown[:5]))}. Use the model's own "
        f"({', '.join(classes[:10])}{', ...' if len(classes) > 10 else ''}), or remove the label column."
    )


def class_average(predicted: Array, actual: Array, score: Callable[[Array, Array, Array], Array]) -> Scorer:
    """The mean over the classes present of score(hits, predicted, actual), from two (rows, classes) masks."""

    def scorer(rows: Array) -> float:
        guesses, truths = predicted[rows], actual[rows]
        present = truths.any(0)
        counts = ((guesses & truths).sum(0), guesses.sum(0), truths.sum(0))
        return float(score(*(count[present] for count in counts)).mean()) if present.any() else 0.0

    return scorer


def f1(hits: Array, predicted: Array, actual: Array) -> Array:
    return 2 * hits / np.maximum(predicted + actual, 1)


def area_under_curve(scores: Array, actual: Array) -> Scorer:
    """One class against the rest, averaged over the classes that have rows on both sides."""
    from scipy.stats import rankdata

    def scorer(rows: Array) -> float:
        truths = actual[rows]
        positives = truths.sum(0)
        pairs = positives * (len(rows) - positives)
        wins = (rankdata(scores[rows], axis=0) * truths).sum(0) - positives * (positives + 1) / 2
        return float((wins[pairs > 0] / pairs[pairs > 0]).mean()) if pairs.any() else 0.5

    return scorer


def probabilities(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


class Classification(Task):
    name = "classification"

    def predict(self, outputs: Array) -> Array:
        return np.array(self.classes, object)[outputs.argmax(1)]

    def as_labels(self, outputs: Array) -> Array:
        return outputs.argmax(1)

    def columns(self, outputs: Array) -> dict[str, Array]:
        return {"label": self.predict(outputs), "score": probabilities(outputs).max(1)}

    def read_labels(self, labels: Array, origin: str) -> Array:
        return np.array(class_numbers(list(labels), self.classes, origin))

    def metrics(self) -> list[Metric]:
        def masks(outputs: Array, labels: Array) -> tuple[Array, Array]:
            classes = np.arange(outputs.shape[1])
            return outputs.argmax(1)[:, None] == classes, labels[:, None] == classes

        return [
            Metric("accuracy", lambda outputs, labels: mean_of(outputs.argmax(1) == labels)),
            Metric("macro-f1", lambda *both: class_average(*masks(*both), f1)),
            Metric("recall", lambda *both: class_average(*masks(*both), lambda hits, _, actual: hits / actual)),
            Metric("auc", lambda out, labels: area_under_curve(probabilities(out), masks(out, labels)[1])),
        ]

    def likeness(self) -> Metric:
        return Metric("agreement", lambda outputs, original: mean_of(outputs.argmax(1) == original.argmax(1)), 3.0)

    def class_hits(self, outputs: Array, labels: Array) -> dict[str, Array]:
        predicted = outputs.argmax(1)
        return {self.classes[number]: predicted[labels == number] == number for number in np.unique(labels)}

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return kl_divergence(student / _TEMPERATURE, teacher / _TEMPERATURE)

    def label_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return -outputs.log_softmax(1).gather(1, labels[:, None]).mean()

    def closeness(self, outputs: Array, original: Array) -> dict[str, float]:
        wanted, given = (np.maximum(probabilities(it.astype(np.float64)), 1e-300) for it in (original, outputs))
        return {
            "Agreement, %": 100 * float((outputs.argmax(1) == original.argmax(1)).mean()),
            "KL divergence, nats": float((wanted * np.log(wanted / given)).sum(1).mean()),
        }
