"""The batches of a stretch of training, and when it ends."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
from torch import Tensor

from paring.source.table import TableNetwork
from paring.table.corruption import RowNumbers
from paring.train.loop import Period, train

_Lesson = TypeVar("_Lesson")

HELD_OUT_SHARE = 1 / 8  # the paper trains on 70% of the rows, and validates on 10%


def batches(rows: int, size: int, generator: np.random.Generator) -> Iterator[RowNumbers]:
    """Shuffled epochs without end. Every batch is full: the rows that are left over wait for another epoch."""
    size = min(size, rows)
    while True:
        yield from generator.permutation(rows)[: rows - rows % size].reshape(-1, size)


def train_for(
    network: TableNetwork,
    lessons: Iterator[_Lesson],
    loss: Callable[[TableNetwork, _Lesson], Tensor],
    steps: float,
    rate: float,
    faster: Callable[[str], float] = lambda name: 1.0,
) -> int:
    """Returns the steps taken."""
    taken = 0

    def counted() -> Iterator[_Lesson]:
        nonlocal taken
        for lesson in lessons:
            taken += 1
            yield lesson

    period = Period(0, steps, lambda: taken)
    train(network, counted(), loss, rate=lambda: rate, period=period, progress=lambda _: None, faster=faster)
    return taken


def with_patience(
    network: TableNetwork,
    lessons: Iterator[_Lesson],
    score: Callable[[], float],
    *,
    epoch: int,
    patience: int,
    most_epochs: int,
) -> Iterator[_Lesson]:
    """The lessons, until `score` hasn't fallen for `patience` epochs. The network then has its best weights back."""
    best, weights, waited = math.inf, network.state_dict(), 0
    for _ in range(most_epochs):
        for _ in range(epoch):
            yield next(lessons)
        waited += 1
        if (latest := score()) < best:
            best, weights, waited = latest, copy.deepcopy(network.state_dict()), 0
        if waited >= patience:
            break
    network.load_state_dict(weights)
