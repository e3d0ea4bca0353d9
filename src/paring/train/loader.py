"""An endless stream of batches: the user's rows, augmented rows, and both again from the cache."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from typing import TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray

from paring.data.rows import Rows
from paring.ir.network import Batch, Network, to_batch
from paring.serve.encoding import ArrayEncoder, Encoder, TextEncoder
from paring.serve.images import PIXELS, ImageEncoder
from paring.train.augment import TokenSwapper, blend, jitter, remix
from paring.train.cache import TeacherBatch, TeacherCache
from paring.train.devices import batch_tokens
from paring.train.loop import Progress
from paring.train.schedule import Steps
from paring.train.teacher import Teacher

_ROWS_AT_ONCE = 1024
# A new batch costs more than a step of a small student, so this share of steps repeats an old one.
_REPEATED_SHARE = 0.5
_AUGMENTED_SHARE = 0.6
_MOST_CACHED_BYTES = 20_000_000  # a language model's logits are quicker to compute again

Labeller = Callable[[Batch, NDArray[np.intp]], Batch]  # from a batch and its rows' numbers to a batch's labels


def numbered_batches(
    rows: Rows, encoder: Encoder, generator: np.random.Generator, device: torch.device
) -> Iterator[tuple[Batch, NDArray[np.intp]]]:
    """The rows once, in batches of similar length, in random order; and the numbers of each batch's rows."""
    order = generator.permutation(len(rows))
    for start in range(0, len(order), _ROWS_AT_ONCE):
        some = order[start : start + _ROWS_AT_ONCE]
        encoded = encoder(rows.take(some))
        batches = list(encoded.by_length(batch_tokens(device)))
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


class TeacherLoader(Iterator[TeacherBatch]):
    """With `rows_first`, nothing is augmented or repeated until every row has been seen.

    `answer` stands in for the teacher's own `label`, with the same answers in less time.
    """

    def __init__(
        self,
        teacher: Teacher,
        rows: Rows,
        encoder: Encoder,
        seed: int,
        *,
        labeller: Labeller | None = None,
        rows_first: bool = False,
        answer: Callable[[Batch], TeacherBatch] | None = None,
    ) -> None:
        self.teacher = teacher
        self.cache = TeacherCache()
        self.count = 0
        self._rows, self._encoder, self._labeller = rows, encoder, labeller
        self._generator = np.random.default_rng(seed)
        self._first = self._real() if rows_first else iter(())
        self._new = self._mixed(rows_first)
        self._answer = answer or teacher.label
        self._unused = 0  # the last so many in the cache were labelled ahead

    def __next__(self) -> TeacherBatch:
        self.count += 1
        if unused := min(self._unused, len(self.cache)):
            self._unused = unused - 1
            return self.cache.get(len(self.cache) - unused, self.teacher.device)
        new = next(self._first, None)
        if new is None and self._generator.random() < _REPEATED_SHARE * min(1.0, len(self.cache) / 200):
            return self._repeat()
        return self._labelled(*new or next(self._new))

    def label_ahead(self, steps: Steps, progress: Progress) -> None:
        """Fill the cache, a batch for each step. These batches are the next to be given."""
        while steps.remain():
            self._labelled(*next(self._new))
            steps.taken += 1
            progress(f"Labelling rows with the original: batch {steps.taken}")
        self._unused = steps.taken

    def for_another_process(self) -> Callable[[int, torch.device], "TeacherLoader"]:
        """From that process's number and device to batches of its own."""
        teacher, rows, encoder, labeller = self.teacher, self._rows, self._encoder, self._labeller
        seed = int(self._generator.integers(2**31))
        return lambda rank, device: TeacherLoader(teacher.to(device), rows, encoder, seed + rank, labeller=labeller)

    def close(self) -> None:
        self.cache.close()

    def _labelled(self, batch: Batch, labels: Batch) -> TeacherBatch:
        teacher_batch = replace(self._answer(batch), labels=labels)
        if 0 < teacher_batch.outputs.nbytes <= _MOST_CACHED_BYTES:
            self.cache.add(teacher_batch)
        return teacher_batch

    def _real(self) -> Iterator[tuple[Batch, Batch]]:
        for batch, numbers in numbered_batches(self._rows, self._encoder, self._generator, self.teacher.device):
            yield batch, self._labeller(batch, numbers) if self._labeller else {}

    def _mixed(self, seen: bool) -> Iterator[tuple[Batch, Batch]]:
        """Real rows come only once, unless their labels are needed or there is nothing else."""
        rows, encoder, generator = self._rows, self._encoder, self._generator
        augmented = None
        if is_augmented(encoder):
            augmented = _augmented_batches(rows, encoder, self.teacher.network, generator)
        elif isinstance(encoder, ArrayEncoder) and all(spec.highest is None for spec in encoder.inputs.values()):
            augmented = (blend(batch, generator) for _ in count() for batch, _ in self._real())
        passes = count() if self._labeller or augmented is None else range(not seen)
        real = (teacher_batch for _ in passes for teacher_batch in self._real())
        while augmented is not None:
            yield (generator.random() >= _AUGMENTED_SHARE and next(real, None)) or (next(augmented), {})
        yield from real

    def _repeat(self) -> TeacherBatch:
        # Later batches have had fewer chances to be repeated, so they get more now.
        return self.cache.get(int(len(self.cache) * self._generator.random() ** 0.5), self.teacher.device)
