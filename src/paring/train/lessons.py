"""An endless stream of lessons: the user's rows, augmented rows, and both again from the cache."""

from collections.abc import Iterator
from typing import TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray

from paring.data.rows import Rows
from paring.graph.capture import Batch
from paring.graph.network import Network
from paring.runtime.encoders import Encoder
from paring.runtime.encoding import TextEncoder
from paring.runtime.images import PIXELS, ImageEncoder
from paring.train.augment import TokenSwapper, jitter, remix
from paring.train.cache import Lesson, LessonCache
from paring.train.devices import to_batch
from paring.train.teacher import Teacher

BATCH_TOKENS = 1024
_ROWS_AT_ONCE = 1024
# A new lesson costs more than a step of a small student, so this share of steps repeats an old one.
_REPEATED_SHARE = 0.5
_AUGMENTED_SHARE = 0.6


def numbered_batches(
    rows: Rows, encoder: Encoder, generator: np.random.Generator, device: torch.device
) -> Iterator[tuple[Batch, NDArray[np.intp]]]:
    """The rows once, in batches of similar length, in random order; and the numbers of each batch's rows."""
    order = generator.permutation(len(rows))
    for start in range(0, len(order), _ROWS_AT_ONCE):
        some = order[start : start + _ROWS_AT_ONCE]
        encoded = encoder(rows.take(some))
        batches = list(encoded.by_length(BATCH_TOKENS))
        for index in generator.permutation(len(batches)):
            yield to_batch(encoded.feed(batches[index]), device), some[batches[index]]


def shuffled_batches(
    rows: Rows, encoder: Encoder, generator: np.random.Generator, device: torch.device
) -> Iterator[Batch]:
    return (batch for batch, _ in numbered_batches(rows, encoder, generator, device))


def is_augmented(encoder: Encoder) -> TypeGuard[TextEncoder | ImageEncoder]:
    return isinstance(encoder, TextEncoder | ImageEncoder)


def new_batches(rows: Rows, encoder: Encoder, network: Network, generator: np.random.Generator) -> Iterator[Batch]:
    """The rows once, among augmented ones without end. Arrays and a language model's text aren't augmented."""
    real = shuffled_batches(rows, encoder, generator, network.device)
    if not is_augmented(encoder):
        yield from real
        return
    augmented = _augmented_batches(rows, encoder, network, generator)
    while True:
        yield (generator.random() >= _AUGMENTED_SHARE and next(real, None)) or next(augmented)


def _augmented_batches(
    rows: Rows, encoder: TextEncoder | ImageEncoder, network: Network, generator: np.random.Generator
) -> Iterator[Batch]:
    while isinstance(encoder, ImageEncoder):
        for batch in shuffled_batches(rows, encoder, generator, network.device):
            yield {PIXELS: jitter(batch[PIXELS], generator)}
    swap = TokenSwapper.of(network, encoder, int(generator.integers(2**31)))
    while True:
        batches = list(shuffled_batches(remix(rows, _ROWS_AT_ONCE, generator), encoder, generator, network.device))
        if swap:
            swap([batch["input_ids"] for batch in batches])
        yield from batches


class Lessons(Iterator[Lesson]):
    def __init__(self, teacher: Teacher, rows: Rows, encoder: Encoder, seed: int) -> None:
        self.teacher = teacher
        self.cache = LessonCache()
        self._generator = np.random.default_rng(seed)
        self._new = new_batches(rows, encoder, teacher.network, self._generator)

    def __next__(self) -> Lesson:
        batch = None
        if self._generator.random() >= _REPEATED_SHARE * min(1.0, len(self.cache) / 200):
            batch = next(self._new, None)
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
