"""An endless stream of lessons: the user's rows, augmented rows, and both again from the cache."""

from collections.abc import Iterator

import numpy as np
import torch

from paring.data.rows import Rows
from paring.graph.capture import Batch
from paring.runtime.encoding import Encoder, TextEncoder
from paring.train.augment import TokenSwapper, remix
from paring.train.cache import Lesson, LessonCache
from paring.train.devices import to_batch
from paring.train.teacher import Teacher

BATCH_TOKENS = 1024
_ROWS_AT_ONCE = 1024
# A new lesson costs more than a step of a small student, so this share of steps repeats an old one.
_REPEATED_SHARE = 0.5
_AUGMENTED_SHARE = 0.6


def shuffled_batches(rows: Rows, encoder: Encoder, generator: np.random.Generator, device: torch.device) -> list[Batch]:
    """The rows in batches of similar length, in random order."""
    encoded = encoder(rows)
    batches = list(encoded.by_length(BATCH_TOKENS))
    return [to_batch(encoded.feed(batches[index]), device) for index in generator.permutation(len(batches))]


class Lessons(Iterator[Lesson]):
    def __init__(self, teacher: Teacher, rows: Rows, encoder: Encoder, seed: int) -> None:
        self.teacher = teacher
        self.cache = LessonCache()
        self._rows = rows
        self._encoder = encoder
        self._generator = np.random.default_rng(seed)
        self._real = self._real_batches()
        self._augmented = self._augmented_batches(encoder, seed) if isinstance(encoder, TextEncoder) else None

    def __next__(self) -> Lesson:
        batch = None
        if self._generator.random() >= _REPEATED_SHARE * min(1.0, len(self.cache) / 200):
            batch = self._new_batch()
        if batch is None:
            return self._repeat()
        lesson = self.teacher.lesson(batch)
        self.cache.add(lesson)
        return lesson

    def close(self) -> None:
        self.cache.close()

    def _repeat(self) -> Lesson:
        # Later lessons have had fewer chances to be repeated, so they get more now.
        return self.cache.get(int(len(self.cache) * self._generator.random() ** 0.5), self.teacher.device)

    def _new_batch(self) -> Batch | None:
        if self._augmented is None:
            return next(self._real, None)
        if self._generator.random() < _AUGMENTED_SHARE:
            return next(self._augmented)
        return next(self._real, None) or next(self._augmented)

    def _batches(self, rows: Rows) -> list[Batch]:
        return shuffled_batches(rows, self._encoder, self._generator, self.teacher.device)

    def _real_batches(self) -> Iterator[Batch]:
        order = self._generator.permutation(len(self._rows))
        for start in range(0, len(order), _ROWS_AT_ONCE):
            yield from self._batches(self._rows.take(order[start : start + _ROWS_AT_ONCE]))

    def _augmented_batches(self, encoder: TextEncoder, seed: int) -> Iterator[Batch]:
        swap = TokenSwapper.of(self.teacher.network, encoder, seed)
        while True:
            batches = self._batches(remix(self._rows, _ROWS_AT_ONCE, self._generator))
            if swap:
                swap([batch["input_ids"] for batch in batches])
            yield from batches
