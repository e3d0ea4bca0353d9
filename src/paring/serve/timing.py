"""Timing models side by side."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from paring.data.rows import Rows
from paring.serve.encoding import Encoder
from paring.serve.session import Feed

MOST_SECONDS = 60.0  # of any one timing
THROUGHPUT_BATCH = 32
_SETTLING_SHARE = 0.002
_LONG_RUN_MS, _VERY_LONG_RUN_MS = 100, 2000
_TURNS = 8
_TIMED_ROWS, _TIMED_BYTES = 1024, 150_000_000  # a cascade's mean needs many different rows
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_Key = TypeVar("_Key")


@dataclass(frozen=True)
class Speed:
    batch_size: int
    mean_ms: float
    median_ms: float
    p95_ms: float
    rows_per_second: float
    runs: int


def serving_feeds(encoder: Encoder, rows: Rows, batch_size: int, most_rows: int | None = None) -> list[Feed]:
    """Batches as a server meets them: rows in random order, padded to the longest. For a language model, one token.

    Short and long batches alternate, so that the first few are a fair sample of all.
    """
    if step := encoder.timed_step(batch_size):
        return [step]
    batches = max(2, (most_rows or (32 if rows.is_images else 512)) // batch_size)
    order = np.resize(np.random.default_rng(0).permutation(len(rows)), batches * batch_size)
    encoded, numbers = encoder(rows.take(order)), np.arange(len(order)).reshape(batches, -1)
    by_length = encoded.lengths[numbers].max(1).argsort(kind="stable")
    ranks = ((0.5 + _GOLDEN_RATIO * np.arange(batches)) % 1).argsort().argsort()
    return [encoded.feed(batch) for batch in numbers[by_length[ranks]]]


def reported_sizes(batch_size: int) -> list[int]:
    """The batch size that a model is served at, and then one that shows its throughput."""
    return list(dict.fromkeys([batch_size, THROUGHPUT_BATCH]))


def time_in_turns(
    models: Mapping[_Key, Callable[[Feed], Any]], feeds: Sequence[Feed], seconds: float, turn: int | None = None
) -> dict[_Key, Speed]:
    """Each model goes through the feeds in short turns, so that a busy moment hits all alike.

    A turn has so many feeds. If that isn't given, a fast model goes on until it has had its share of the time.
    A turn opens with runs that aren't timed: the turn before has emptied the processor's caches, and its
    threads may still be spinning. That doesn't matter to long runs, so a turn of those is a single one.
    """
    seconds = min(seconds, MOST_SECONDS)
    end = time.monotonic() + seconds
    batch_size = len(next(iter(feeds[0].values())))
    least_ms = 0.0 if turn else 1000 * seconds / len(models) / _TURNS
    turn = turn or max(2, 8 // batch_size)
    times: dict[_Key, list[float]] = {key: [] for key in models}
    while not all(times.values()) or time.monotonic() < end:
        for key, model in models.items():
            own, first = times[key], len(times[key])
            settled = time.monotonic() + seconds * _SETTLING_SHARE
            opening = _milliseconds(model, feeds[first % len(feeds)])
            if opening > (_LONG_RUN_MS if own else _VERY_LONG_RUN_MS):
                own.append(opening)
                continue
            while time.monotonic() < settled:
                model(feeds[first % len(feeds)])
            spent = 0.0
            while spent < least_ms or (len(own) < first + turn and spent < _LONG_RUN_MS):
                own.append(_milliseconds(model, feeds[len(own) % len(feeds)]))
                spent += own[-1]
    return {
        key: Speed(
            batch_size,
            float(np.mean(ms)),
            float(np.median(ms)),
            float(np.percentile(ms, 95)),
            1000 * batch_size * len(ms) / sum(ms),
            len(ms),
        )
        for key, ms in times.items()
    }


def _milliseconds(model: Callable[[Feed], Any], feed: Feed) -> float:
    before = time.perf_counter()
    model(feed)
    return (time.perf_counter() - before) * 1000


def time_serving(
    models: Mapping[_Key, Callable[[Feed], Any]],
    encoder: Encoder,
    rows: Rows,
    batch_sizes: Sequence[int],
    seconds: float,
) -> dict[_Key, list[Speed]]:
    """Each model's speed at each of the batch sizes."""
    row_bytes = sum(array.nbytes for array in serving_feeds(encoder, rows, 1, 1)[0].values())
    count, each = int(np.clip(_TIMED_BYTES / row_bytes, 1, _TIMED_ROWS)), seconds / len(batch_sizes)
    speeds = [time_in_turns(models, serving_feeds(encoder, rows, size, count), each) for size in batch_sizes]
    return {key: [speed[key] for speed in speeds] for key in models}
