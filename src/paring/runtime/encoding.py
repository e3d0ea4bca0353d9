"""Texts and arrays to the batches that a model takes, grouped by length."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from paring.data.rows import UNNAMED, Rows
from paring.errors import InputError
from paring.runtime.session import Feed

SERVING_TOKENS = 1024  # the most in one batch: more no longer fits a core's cache
_SHORT_SENTENCE = 16
_PIXELS_IN_A_TOKEN = 392


@dataclass(frozen=True)
class Encoded:
    """Rows ready to be batched: their lengths, and a function from row numbers to a padded batch."""

    lengths: NDArray[np.intp]
    feed: Callable[[Sequence[int] | NDArray[np.intp]], Feed]

    def by_length(self, tokens: int) -> Iterator[NDArray[np.intp]]:
        """Row numbers in batches of similar length, each at most `tokens` long with its padding."""
        order = np.argsort(self.lengths, kind="stable")[::-1]
        start = 0
        while start < len(order):
            count = max(1, tokens // max(1, int(self.lengths[order[start]])))
            yield order[start : start + count]
            start += count


@dataclass(frozen=True)
class TextInputs:
    """How a model takes text."""

    names: list[str]
    max_length: int
    pad_id: int
    pad_left: bool
    pairs: bool


@dataclass(frozen=True)
class ArrayInput:
    """One numeric input: its type, a row's shape, and for whole numbers the highest value."""

    dtype: str
    shape: list[int]
    highest: int | None


def image_length(size: Sequence[int]) -> int:
    """What an image counts as, in tokens, so that it makes a batch of a usual size."""
    return max(_SHORT_SENTENCE, int(np.prod(size)) // _PIXELS_IN_A_TOKEN)


class TextEncoder:
    def __init__(self, tokenizer: Tokenizer, inputs: TextInputs) -> None:
        self.tokenizer = tokenizer
        self.inputs = inputs
        tokenizer.no_padding()
        tokenizer.enable_truncation(inputs.max_length, direction=(tokenizer.truncation or {}).get("direction", "right"))

    def __call__(self, rows: Rows) -> Encoded:
        if not rows.is_text:
            raise InputError(f"The model takes text, and {rows.origin} holds none.")
        columns = [column.tolist() for column in rows.inputs.values()]
        if self.inputs.pairs and len(columns) == 1:
            raise InputError(f"The model was made for pairs of texts, and {rows.origin} has single ones.")
        encodings = self.tokenizer.encode_batch_fast(list(zip(*columns, strict=True)) if columns[1:] else columns[0])
        lengths = np.fromiter(map(len, encodings), np.intp, len(encodings))

        def feed(chosen: Sequence[int] | NDArray[np.intp]) -> Feed:
            real = np.arange(max(1, lengths[chosen].max())) < lengths[chosen][:, None]
            real = real[:, ::-1] if self.inputs.pad_left else real
            arrays = {"attention_mask": real.astype(np.int64, order="C")}
            for name, field, padding in (
                ("input_ids", "ids", self.inputs.pad_id),
                ("token_type_ids", "type_ids", 0),
            ):
                if name in self.inputs.names:
                    arrays[name] = np.full(real.shape, padding, np.int64)
                    arrays[name][real] = [token for row in chosen for token in getattr(encodings[row], field)]
            return {name: arrays[name] for name in self.inputs.names}

        return Encoded(lengths, feed)

    def counts(self, rows: Rows) -> NDArray[np.intp]:
        """How often each token of the vocabulary occurs in the rows."""
        encoded = self(rows)
        ids = [encoded.feed(batch)["input_ids"].ravel() for batch in encoded.by_length(SERVING_TOKENS)]
        return np.bincount(np.concatenate(ids), minlength=self.tokenizer.get_vocab_size())


class ArrayEncoder:
    def __init__(self, inputs: dict[str, ArrayInput]) -> None:
        self.inputs = inputs

    def __call__(self, rows: Rows) -> Encoded:
        if rows.is_text:
            raise InputError(f"The model takes arrays ({', '.join(self.inputs)}), and {rows.origin} holds text.")
        given = {name if name != UNNAMED else next(iter(self.inputs)): array for name, array in rows.inputs.items()}
        for name, spec in self.inputs.items():
            if name not in given or given[name].ndim != len(spec.shape) + 1:
                raise InputError(f"The model needs an input {name!r} with rows shaped like {tuple(spec.shape)}.")
        arrays = {name: given[name].astype(spec.dtype, copy=False) for name, spec in self.inputs.items()}
        first = next(iter(arrays.values()))
        is_sequence = first.ndim == 3 or (first.dtype.kind == "i" and first.ndim == 2)
        length = first.shape[1] if is_sequence else image_length(first.shape[2:])
        return Encoded(np.full(len(rows), length), lambda chosen: {k: v[chosen] for k, v in arrays.items()})
