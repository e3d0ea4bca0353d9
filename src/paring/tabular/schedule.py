"""The batches of a stretch of training, and when it ends."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
from torch import Tensor

from paring.sources.table import TableNetwork
from paring.tabular.corruption import RowNumbers
from paring.train.loop import train
from paring.train.schedule import Steps

_Batch = TypeVar("_Batch")

HELD_OUT_SHARE = 1 / 8  # the paper trains on 70% of the rows, and validates on 10%


def batches(rows: int, size: int, generator: np.random.Generator) -> Iterator[RowNumbers]:
    """Shuffled epochs without end. Every batch is full: the rows that are left over wait for another epoch."""
    size = min(size, rows)
    while True:
        yield from generator.permutation(rows)[: rows - rows % size].reshape(-1, size)


def train_for(
    network: TableNetwork,
    batches: Iterator[_Batch],
    loss: Callable[[TableNetwork, _Batch], Tensor],
    steps: float,
    rate: float,
    faster: Callable[[str], float] = lambda name: 1.0,
) -> int:
    """Returns the steps taken."""
    schedule = Steps(steps)
    train(network, batches, loss, rate=lambda _: rate, steps=schedule, progress=lambda _: None, faster=faster)
    return schedule.taken


def with_patience(
    network: TableNetwork,
    batches: Iterator[_Batch],
    score: Callable[[], float],
    *,
    epoch: int,
    patience: int,
    most_epochs: int,
) -> Iterator[_Batch]:
    """The batches, until `score` hasn't fallen for `patience` epochs. The network then has its best weights back."""
    best, weights, waited = math.inf, network.state_dict(), 0
    for _ in range(most_epochs):
        for _ in range(epoch):
            yield next(batches)
        waited += 1
        if (latest := score()) < best:
            best, weights, waited = latest, copy.deepcopy(network.state_dict()), 0
        if waited >= patience:
            break
    network.load_state_dict(weights)
