"""The encoder of an output folder, and running rows through any encoder."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from paring.data.rows import Rows
from paring.resources import core_limit
from paring.serve.encoding import SERVING_TOKENS, ArrayEncoder, ArrayInput, Encoder, TextEncoder, TextInputs
from paring.serve.images import ImageEncoder, ImageInputs
from paring.serve.prompts import PromptEncoder, PromptInputs
from paring.serve.sequences import SequenceEncoder
from paring.serve.session import Feed
from paring.serve.tables import TableEncoder, TableInputs

Inputs = TextInputs | PromptInputs | ImageInputs | TableInputs | dict[str, ArrayInput]
Runner = Callable[[Feed], NDArray[Any]]

_ROWS_AT_ONCE = 4096
_BATCHES_DECODED_AT_ONCE = 16
_MOST_OUTPUT_BYTES = 200_000_000
_TOKENS_BETWEEN_LOOKS_AT_THE_CLOCK, _FEWEST_ROWS, _MOST_ROWS = 5120, 10, 100


def open_encoder(folder: Path, inputs: Inputs) -> Encoder:
    if isinstance(inputs, ImageInputs):
        return ImageEncoder(inputs)
    if isinstance(inputs, TableInputs):
        return TableEncoder(inputs)
    if isinstance(inputs, dict):
        return ArrayEncoder(inputs)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return TextEncoder(tokenizer, inputs) if isinstance(inputs, TextInputs) else prompt_encoder(tokenizer, inputs)


def prompt_encoder(tokenizer: Tokenizer, inputs: PromptInputs) -> PromptEncoder:
    return (PromptEncoder if inputs.start_id is None else SequenceEncoder)(tokenizer, inputs)


def run_rows(model: Runner, encoder: Encoder, rows: Rows) -> NDArray[Any]:
    """The model's outputs for the rows, in their order."""
    return np.concatenate(list(run_chunks(model, encoder, rows)))


def run_within(model: Runner, encoder: Encoder, rows: Rows, seconds: float) -> NDArray[Any]:
    """The outputs for as many of the first rows as take about `seconds`, and fit in a bounded memory."""
    end = time.monotonic() + seconds
    length = encoder(rows.take(slice(_MOST_ROWS))).lengths.mean() + 1
    size = int(np.clip(_TOKENS_BETWEEN_LOOKS_AT_THE_CLOCK / length, _FEWEST_ROWS, _MOST_ROWS))
    chunks = []
    for chunk in run_chunks(model, encoder, rows, size):
        chunks.append(chunk)
        if time.monotonic() > end or sum(done.nbytes for done in chunks) > _MOST_OUTPUT_BYTES:
            break
    return np.concatenate(chunks)


def run_chunks(model: Runner, encoder: Encoder, rows: Rows, size: int = _ROWS_AT_ONCE) -> Iterator[NDArray[Any]]:
    """The outputs for `size` rows at a time, so that memory follows the chunk."""
    for start in range(0, len(rows), size):
        encoded = encoder(rows.take(slice(start, start + size)))
        batches = list(encoded.by_length(SERVING_TOKENS))
        feeds = _on_all_cores if rows.is_images and batches[1:] else map
        outputs = np.concatenate([model(feed) for feed in feeds(encoded.feed, batches)])
        yield outputs[np.argsort(np.concatenate(batches))]


def _on_all_cores(decode: Callable[[Any], Feed], batches: list[Any]) -> Iterator[Feed]:
    """Many at a time and between the model's runs, since its threads and these would slow each other down."""
    with ThreadPoolExecutor(core_limit() or os.cpu_count()) as pool:
        for start in range(0, len(batches), _BATCHES_DECODED_AT_ONCE):
            yield from list(pool.map(decode, batches[start : start + _BATCHES_DECODED_AT_ONCE]))
