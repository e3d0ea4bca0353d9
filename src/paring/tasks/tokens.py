"""A class for each word, such as the tags of named entities."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from paring.errors import InputError
from paring.tasks.classification import class_numbers, confusion_matrix, probabilities
from paring.tasks.task import SPANS, TEXTS, WORDS, Array, Head, Metric, Scorer, Task, kl_divergence, objects, ratio_of

if TYPE_CHECKING:
    from torch import Tensor

_TEMPERATURE = 2.0
_TAG = re.compile(r"(?:([BIESUL])[-_])?(.+)")
_Entity = tuple[int, int, str]  # its first and last word, and its kind


@dataclass(frozen=True)
class Tagged:
    """A text's words, as its tokenizer sees them. A word has the tag of its first token."""

    text: str
    spans: Array  # (words, 2), in characters
    tags: Array
    scores: Array


def entities(tags: Iterable[str]) -> list[_Entity]:
    """From tags in any of the usual schemes. A tag without a prefix continues an entity of its kind."""
    found: list[_Entity] = []
    is_open = False
    for place, tag in enumerate(tags):
        prefix, kind = _TAG.fullmatch(tag).groups()  # type: ignore[union-attr]
        if is_open and prefix in ("I", "E", "L", None) and found[-1][2] == kind:
            found[-1] = found[-1][0], place, kind
        elif tag != "O":
            found.append((place, place, kind))
        is_open = prefix in ("B", "I", None) and tag != "O"
    return found


def _word_starts(text: str) -> list[int]:
    return [word.start() for word in re.finditer(r"\S+", text)]


def _f1(given: list[list[_Entity]], wanted: list[list[_Entity]]) -> Scorer:
    counts = np.array([(2 * len({*a} & {*b}), len(a) + len(b)) for a, b in zip(given, wanted, strict=True)])
    return ratio_of(*counts.T)


class Tokens(Task):
    name = "tokens"
    heads = (Head("tagger", "AutoModelForTokenClassification", "ForTokenClassification$"),)
    decisions = "tags"
    reads_offsets = True
    usual_columns = ("tokens",)
    usual_labels = ("ner_tags", "tags")

    def counted(self, outputs: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        return outputs[batch["attention_mask"] != 0]

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return kl_divergence(student / _TEMPERATURE, teacher / _TEMPERATURE)

    def targets(self, labels: Array, feed: Callable[[], Mapping[str, Array]]) -> Array:
        """(rows, length): each word's tag on its first token, and -1 on the others."""
        places = feed()
        targets = np.full(places[WORDS].shape, -1)
        for row, (text, tags) in enumerate(zip(places[TEXTS], labels, strict=True)):
            tokens = np.flatnonzero(places[WORDS][row] >= 0)
            firsts = np.searchsorted(places[SPANS][row, tokens, 1], _word_starts(text), "right")
            if len(firsts) == len(tags):
                fits = firsts < len(tokens)
                targets[row, tokens[firsts[fits]]] = np.array(tags, int)[fits]
        return targets

    def label_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        losses = -outputs.log_softmax(2).gather(2, labels.clamp(min=0)[..., None])[..., 0]
        return (losses * (labels >= 0)).sum() / (labels >= 0).sum().clamp(min=1)

    def digest(self, outputs: Array, feed: Mapping[str, Array]) -> Array:
        def tagged(text: str, logits: Array, spans: Array, words: Array) -> Tagged:
            real = np.flatnonzero(words >= 0)
            firsts, lasts = (real[np.diff(words[real], **{side: -1}) != 0] for side in ("prepend", "append"))
            scores = probabilities(logits[firsts])
            return Tagged(text, np.stack([spans[firsts, 0], spans[lasts, 1]], 1), scores.argmax(1), scores.max(1))

        return objects(map(tagged, feed[TEXTS], outputs, feed[SPANS], feed[WORDS]))

    def stitch(self, text: str, windows: Sequence[tuple[int, Tagged]]) -> Tagged:
        """Each word takes its tag from the window in which it is farthest from an edge."""
        middles = [(start + len(window.text) + following) / 2 for (start, window), (following, _) in pairwise(windows)]
        parts = []
        for (start, window), (low, high) in zip(windows, pairwise([0, *middles, np.inf]), strict=True):
            own = (low <= window.spans[:, 0] + start) & (window.spans[:, 0] + start < high)
            parts.append((window.spans[own] + start, window.tags[own], window.scores[own]))
        return Tagged(text, *map(np.concatenate, zip(*parts, strict=True)))

    def _entities(self, tags: Iterable[int]) -> list[_Entity]:
        return entities(self.classes[tag] if tag >= 0 else "O" for tag in tags)

    def predict(self, outputs: Array) -> Array:
        def described(row: Tagged, first: int, last: int, kind: str) -> dict[str, Any]:
            start, end, score = int(row.spans[first, 0]), int(row.spans[last, 1]), row.scores[first : last + 1].mean()
            start = end - len(row.text[start:end].lstrip())
            return {"text": row.text[start:end], "label": kind, "start": start, "end": end, "score": float(score)}

        return objects([described(row, *entity) for entity in self._entities(row.tags)] for row in outputs)

    def columns(self, outputs: Array) -> dict[str, Array]:
        return {"entities": objects(json.dumps(row, ensure_ascii=False) for row in self.predict(outputs))}

    def score_errors(self, outputs: Array, original: Array) -> Array:
        gaps = (np.abs(given.scores - wanted.scores) for given, wanted in zip(outputs, original, strict=True))
        return np.array([gap.mean() if len(gap) else 0.0 for gap in gaps])

    def in_words(self, outputs: Array) -> list[str]:
        return ["; ".join(f"{entity['text']}: {entity['label']}" for entity in row) for row in self.predict(outputs)]

    def as_labels(self, outputs: Array) -> Array:
        """A tag for each run of characters between spaces, as labelled data has them; -1 past the model's length."""

        def by_space(row: Tagged) -> list[int]:
            ends = np.searchsorted(row.spans[:, 1], _word_starts(row.text), "right")
            return np.append(row.tags, -1)[ends].tolist()

        return objects(map(by_space, outputs))

    def read_labels(self, labels: Array, origin: str) -> Array:
        rows = [label.split() if isinstance(label, str) else list(np.atleast_1d(label)) for label in labels]
        numbers = iter(class_numbers([tag for row in rows for tag in row], self.classes, origin))
        return objects([next(numbers) for _ in row] for row in rows)

    def _tags_for(self, outputs: Array, labels: Array) -> Array:
        """As `as_labels`, once it is clear that the labels have as many."""
        given = self.as_labels(outputs)
        for row, tags, wanted in zip(outputs, given, labels, strict=True):
            if len(tags) != len(wanted):
                raise InputError(
                    f"Each word between spaces needs one tag; {row.text[:40]!r} has {len(tags)} words "
                    f"and {len(wanted)} tags."
                )
        return given

    def metrics(self) -> list[Metric]:
        def entity_f1(outputs: Array, labels: Array) -> Scorer:
            return _f1(*(list(map(self._entities, side)) for side in (self._tags_for(outputs, labels), labels)))

        return [Metric("entity-f1", entity_f1)]

    def confusion(self, outputs: Array, labels: Array) -> Array:
        sides = self._tags_for(outputs, labels), labels
        predicted, actual = (np.concatenate(list(side)).astype(int) for side in sides)
        return confusion_matrix(actual[predicted >= 0], predicted[predicted >= 0], len(self.classes))

    def shuffled(self, outputs: Array, generator: np.random.Generator) -> Array:
        tags = generator.permutation(np.concatenate([row.tags for row in outputs]))
        pieces = np.split(tags, np.cumsum([len(row.tags) for row in outputs])[:-1])
        return objects(replace(row, tags=piece) for row, piece in zip(outputs, pieces, strict=True))

    def agreement(self) -> Metric:
        def agreement(*both: Array) -> Scorer:
            return _f1(*([self._entities(row.tags) for row in side] for side in both))

        return Metric("entity-agreement", agreement, 3.0)
