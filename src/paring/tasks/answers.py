"""The stretch of a context that answers a question."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from paring.tasks.classification import probabilities
from paring.tasks.task import SPANS, TEXTS, WORDS, Array, Head, Metric, Scorer, Task, kl_divergence, mean_of, objects

if TYPE_CHECKING:
    from torch import Tensor

_LONGEST_ANSWER = 30  # tokens
_TEMPERATURE = 2.0
_MASKED_LOGIT = -40.0


@dataclass(frozen=True)
class Answer:
    answer: str  # empty if the model finds none
    start: int  # in characters of the context
    end: int
    score: float


def _words(text: str) -> list[str]:
    """As SQuAD compares answers: without letter case, punctuation or articles."""
    return [word for word in re.sub(r"[^\w\s]", "", text.casefold()).split() if word not in ("a", "an", "the")]


def _exact(given: str, wanted: str) -> float:
    return float(_words(given) == _words(wanted))


def _overlap(given: str, wanted: str) -> float:
    one, other = Counter(_words(given)), Counter(_words(wanted))
    return 2 * (one & other).total() / total if (total := one.total() + other.total()) else 1.0


def _texts(label: Any) -> list[str]:
    """From a text, a list of them, or either of SQuAD's two layouts."""
    if isinstance(label, Mapping):
        return _texts(label.get("text"))
    return [text for item in label for text in _texts(item)] if isinstance(label, list | np.ndarray) else [str(label)]


class Answers(Task):
    name = "answers"
    heads = (Head("answerer", "AutoModelForQuestionAnswering", "ForQuestionAnswering$"),)
    decisions = "span"
    has_label_loss = False
    reads_offsets = True
    usual_columns = ("question", "context")
    usual_labels = ("answers", "answer")

    def counted(self, outputs: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        """A line for each row's start, and one for its end."""
        padding = batch["attention_mask"][:, None] == 0
        return outputs.unflatten(1, (2, -1)).masked_fill(padding, _MASKED_LOGIT).flatten(0, 1)

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return kl_divergence(student / _TEMPERATURE, teacher / _TEMPERATURE)

    def digest(self, outputs: Array, feed: Mapping[str, Array]) -> Array:
        def best(context: str, logits: Array, mask: Array, spans: Array, words: Array) -> Answer:
            if not len(real := np.flatnonzero(words >= 0)):
                return Answer("", 0, 0, 0.0)
            # The first token takes part in the softmax: it is where a model points when the answer isn't there.
            starts, ends = probabilities(logits.reshape(2, -1)[:, [mask.argmax(), *real]])
            joint = np.tril(np.triu(np.outer(starts[1:], ends[1:])), _LONGEST_ANSWER - 1)
            if (no_answer := float(starts[0] * ends[0])) > joint.max():
                return Answer("", 0, 0, no_answer)
            first, last = real[list(np.unravel_index(joint.argmax(), joint.shape))]
            start, end = int(spans[words == words[first], 0].min()), int(spans[words == words[last], 1].max())
            answer = context[start:end].lstrip()
            return Answer(answer, end - len(answer), end, float(joint.max()))

        return objects(map(best, feed[TEXTS], outputs, feed["attention_mask"], feed[SPANS], feed[WORDS]))

    def stitch(self, text: str, windows: Sequence[tuple[int, Answer]]) -> Answer:
        """The likeliest answer of any window. There is none only if each window has none."""
        answered = [(start, found) for start, found in windows if found.answer]
        if not answered:
            return min((found for _, found in windows), key=lambda found: found.score)
        start, best = max(answered, key=lambda window: window[1].score)
        return replace(best, start=best.start + start, end=best.end + start)

    def predict(self, outputs: Array) -> Array:
        return objects(vars(answer).copy() for answer in outputs)

    def columns(self, outputs: Array) -> dict[str, Array]:
        numbers = {name: np.array([getattr(found, name) for found in outputs]) for name in ("start", "end", "score")}
        return {"answer": self.as_labels(outputs), **numbers}

    def as_labels(self, outputs: Array) -> Array:
        return objects(answer.answer for answer in outputs)

    def read_labels(self, labels: Array, origin: str) -> Array:
        return objects(_texts(label) or [""] for label in labels)

    def metrics(self) -> list[Metric]:
        def best_of(match: Callable[[str, str], float]) -> Callable[[Array, Array], Scorer]:
            return lambda outputs, labels: mean_of(
                np.array([max(match(a.answer, text) for text in b) for a, b in zip(outputs, labels, strict=True)])
            )

        return [Metric("f1", best_of(_overlap)), Metric("exact-match", best_of(_exact))]

    def agreement(self) -> Metric:
        def agreement(*both: Array) -> Scorer:
            return mean_of(np.array(list(map(_overlap, *map(self.as_labels, both)))))

        return Metric("answer-agreement", agreement, 3.0)
