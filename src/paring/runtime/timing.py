"""Timing models side by side."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any, TypeVar

import numpy as np

from paring.data.rows import Rows
from paring.runtime.encoders import Encoder, Runner
from paring.runtime.prompts import PromptEncoder
from paring.runtime.session import Feed

THROUGHPUT_BATCH = 32
CACHED_TOKENS = 128  # behind the token that a language model is timed on
_SETTLING_SHARE = 0.002
_LONG_RUN_MS = 2000
_Key = TypeVar("_Key")


@dataclass(frozen=True)
class Speed:
    batch_size: int
    median_ms: float
    p95_ms: float
    rows_per_second: float
    runs: int


def serving_feeds(encoder: Encoder, rows: Rows, batch_size: int) -> list[Feed]:
    """Batches as a server meets them: rows in random order, padded to the longest. For a language model, one token."""
    if isinstance(encoder, PromptEncoder):
        return [encoder.made_up_step(batch_size, 1, min(CACHED_TOKENS, encoder.inputs.context - 1))]
    batches = max(2, (32 if rows.is_images else 512) // batch_size)
    order = np.resize(np.random.default_rng(0).permutation(len(rows)), batches * batch_size)
    encoded = encoder(rows.take(order))
    return [encoded.feed(batch) for batch in np.arange(len(order)).reshape(batches, -1)]


def with_own_cache(model: Runner, encoder: Encoder | None) -> Runner:
    """A language model that takes another's feeds, though its cache has other shapes."""
    if not isinstance(encoder, PromptEncoder) or encoder.inputs.start_id is not None:
        return model
    blank = cache(encoder.cache)
    return lambda feed: model(
        feed | blank(len(feed["input_ids"]), feed["attention_mask"].shape[1] - feed["input_ids"].shape[1])
    )


def time_in_turns(
    models: Mapping[_Key, Callable[[Feed], Any]], feeds: Sequence[Feed], seconds: float, turn: int | None = None
) -> dict[_Key, Speed]:
    """Each model runs the same few feeds in its turn, so that a busy moment hits all alike.

    A turn opens with runs that aren't timed: the turn before has emptied the processor's caches, and its
    threads may still be spinning. That doesn't matter to runs of seconds, so a turn of those is a single one.
    """
    end = time.monotonic() + seconds
    batch_size = len(next(iter(feeds[0].values())))
    turn = turn or max(2, 16 // batch_size)
    times: dict[_Key, list[float]] = {key: [] for key in models}
    is_long = None
    for start in count(0, turn):
        chosen = [feeds[index % len(feeds)] for index in range(start, start + turn)]
        for key, model in models.items():
            settled = time.monotonic() + seconds * _SETTLING_SHARE
            opening = _milliseconds(model, chosen[-1])
            is_long = opening > _LONG_RUN_MS if is_long is None else is_long
            while time.monotonic() < settled:
                model(chosen[-1])
            times[key] += [opening] if is_long else [_milliseconds(model, feed) for feed in chosen]
        if time.monotonic() >= end:
            break
    return {
        key: Speed(
            batch_size,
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
    batch_size: int,
    seconds: float,
) -> dict[_Key, list[Speed]]:
    """Each model's speed at `batch_size`, and then at the batch size that shows throughput."""
    sizes = list(dict.fromkeys([batch_size, THROUGHPUT_BATCH]))
    speeds = [time_in_turns(models, serving_feeds(encoder, rows, size), seconds / len(sizes)) for size in sizes]
    return {key: [speed[key] for speed in speeds] for key in models}
