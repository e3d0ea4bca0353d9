"""Texts and arrays to the batches that a model takes, grouped by length."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from paring.data.rows import UNNAMED, Rows, text_rows
from paring.errors import InputError
from paring.serve.session import Feed
from paring.serve.words import word_numbers
from paring.tasks.task import SPANS, TEXTS, WORDS, objects

# Anyone who has the file can see which tokens were treated apart. A rarer one could be a name in someone's row.
FEWEST_ROWS_TO_SHOW_A_TOKEN = 20
SERVING_TOKENS = 1024  # the most in one batch: more no longer fits a core's cache
POOLING_MASK = "pooling_mask"  # an input of the embedders that leave their prompt out of the pooling
_SHORT_SENTENCE = 16
_PIXELS_IN_A_TOKEN = 392


@dataclass(frozen=True)
class Encoded:
    """Rows ready to be batched: their lengths, and a function from row numbers to a padded batch."""

    lengths: NDArray[np.intp]
    feed: Callable[[Sequence[int] | NDArray[np.intp]], Feed]
    may_pad: bool = True

    def by_length(self, tokens: int) -> Iterator[NDArray[np.intp]]:
        """Row numbers in batches of similar length, each at most `tokens` long with its padding."""
        order = np.argsort(self.lengths, kind="stable")[::-1]
        start = 0
        while start < len(order):
            count = max(1, tokens // max(1, int(self.lengths[order[start]])))
            if not self.may_pad:
                count = int((self.lengths[order[start : start + count]] == self.lengths[order[start]]).sum())
            yield order[start : start + count]
            start += count


@dataclass(frozen=True)
class SavedPrompt:
    """What a sentence-transformers model puts before each text of some kind, such as queries."""

    text: str
    tokens: int  # with the special ones before it


@dataclass(frozen=True)
class TextInputs:
    """How a model takes text."""

    names: list[str]
    max_length: int
    pad_id: int
    pad_left: bool
    pairs: bool
    places: bool = False  # feeds also say where in the text each token is
    may_pad: bool = True  # or else padding changes the model's answers, and a batch holds rows of one length
    cut_left: bool = False
    split_special_tokens: bool = False  # a special token's name in a text is plain text
    prompts: dict[str, SavedPrompt] = field(default_factory=dict)
    prompt: str | None = None  # the name of the one in use


@dataclass(frozen=True)
class ArrayInput:
    """One numeric input: its type, a row's shape, and for whole numbers a value that is safe to make up."""

    dtype: str
    shape: list[int]
    highest: int | None

    def made_up(self, generator: np.random.Generator) -> NDArray[Any]:
        shape = (3, *self.shape)
        if self.highest is None:
            return generator.standard_normal(shape, np.float32)
        values = generator.integers(self.highest + 1, size=shape)
        if self.highest == 1 and values.ndim == 2:  # it may be a mask, of either sense: no row is all one value
            values[:, 0], values[:, -1] = 1, 0
        return values.astype(self.dtype)


class Encoder(ABC):
    """Turns rows into what a model takes. `inputs` describes that, and is stored with the model."""

    inputs: Any

    @abstractmethod
    def __call__(self, rows: Rows) -> Encoded: ...

    @abstractmethod
    def made_up(self) -> Feed:
        """Three rows to capture a model with, where the user's are too long or not at hand."""

    def example(self, rows: Rows) -> Feed:
        """Three rows to capture a model with."""
        return self(rows.take(np.arange(3) % len(rows))).feed([0, 1, 2])

    def checks(self, rows: Rows) -> list[Feed]:
        """Batches of other shapes, on which the captured model must give the same answers."""
        encoded = self(rows.take(np.arange(5) % len(rows)))
        return [encoded.feed([3]), encoded.feed(range(5))]

    def timed_step(self, batch_size: int) -> Feed | None:
        """What a model is timed on, if that isn't the rows themselves."""
        return None

    def counts(self, rows: Rows) -> NDArray[np.intp] | None:
        """For each token of the vocabulary, how many distinct rows hold it; None if they aren't text."""
        return None


def image_length(size: Sequence[int]) -> int:
    """What an image counts as, in tokens, so that it makes a batch of a usual size."""
    return max(_SHORT_SENTENCE, int(np.prod(size)) // _PIXELS_IN_A_TOKEN)


def copy_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.encode_special_tokens = tokenizer.encode_special_tokens  # the JSON lacks it
    return copy


class TextEncoder(Encoder):
    inputs: TextInputs

    def __init__(self, tokenizer: Tokenizer, inputs: TextInputs) -> None:
        self.tokenizer = tokenizer
        self.inputs = inputs
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = inputs.split_special_tokens
        side = "left" if inputs.cut_left else (tokenizer.truncation or {}).get("direction", "right")
        tokenizer.enable_truncation(inputs.max_length, direction=side)

    def with_prompt(self, name: str) -> "TextEncoder":
        """The same, with another of the model's saved prompts."""
        if name not in self.inputs.prompts:
            names = ", ".join(self.inputs.prompts) or "none"
            raise InputError(f"--prompt must name one of the model's saved prompts ({names}); got {name!r}.")
        return TextEncoder(self.tokenizer, replace(self.inputs, prompt=name))

    @property
    def prompt(self) -> SavedPrompt:
        return SavedPrompt("", 0) if self.inputs.prompt is None else self.inputs.prompts[self.inputs.prompt]

    def __call__(self, rows: Rows) -> Encoded:
        if not rows.is_text:
            raise InputError(f"The model takes text, and {rows.origin} holds none.")
        columns = [column.tolist() for column in rows.inputs.values()]
        if self.inputs.pairs and len(columns) == 1:
            raise InputError(f"The model was made for pairs of texts, and {rows.origin} has single ones.")
        if prefix := self.prompt.text:
            columns[0] = [prefix + text for text in columns[0]]
        encode = self.tokenizer.encode_batch if self.inputs.places else self.tokenizer.encode_batch_fast
        encodings = encode(list(zip(*columns, strict=True)) if columns[1:] else columns[0])
        lengths = np.fromiter(map(len, encodings), np.intp, len(encodings))

        def feed(chosen: Sequence[int] | NDArray[np.intp]) -> Feed:
            real = np.arange(max(1, lengths[chosen].max())) < lengths[chosen][:, None]
            real = real[:, ::-1] if self.inputs.pad_left else real
            arrays = {"attention_mask": real.astype(np.int64, order="C")}
            for name, attribute, padding in (
                ("input_ids", "ids", self.inputs.pad_id),
                ("token_type_ids", "type_ids", 0),
            ):
                if name in self.inputs.names:
                    arrays[name] = np.full(real.shape, padding, np.int64)
                    arrays[name][real] = [token for row in chosen for token in getattr(encodings[row], attribute)]
            if POOLING_MASK in self.inputs.names:
                arrays[POOLING_MASK] = (real & (real.cumsum(1) > self.prompt.tokens)).astype(np.int64)
            inputs = {name: arrays[name] for name in self.inputs.names}
            if self.inputs.places:
                texts = [columns[-1][row] for row in chosen]
                inputs |= _places([encodings[row] for row in chosen], texts, real, len(columns) - 1)
            return inputs

        return Encoded(lengths, feed, self.inputs.may_pad)

    def made_up(self) -> Feed:
        texts = ["a b c d e f", "a", "b c d"]
        return self(text_rows(*[texts] * (1 + self.inputs.pairs))).feed([0, 1, 2])

    def example(self, rows: Rows) -> Feed:
        return self.made_up()

    def counts(self, rows: Rows) -> NDArray[np.intp]:
        encoded, distinct = self(rows), set()
        for feed in map(encoded.feed, encoded.by_length(SERVING_TOKENS)):
            for ids, mask in zip(feed["input_ids"], feed["attention_mask"], strict=True):
                distinct.add(frozenset(ids[mask == 1].tolist()))
        tokens = np.array([token for row in distinct for token in row], np.intp)
        return np.bincount(tokens, minlength=self.tokenizer.get_vocab_size())


def _places(encodings: list[Encoding], texts: list[str], real: NDArray[np.bool_], sequence: int) -> Feed:
    spans, words = np.zeros((*real.shape, 2), np.int64), np.full(real.shape, -1)
    spans[real] = np.reshape([span for encoding in encodings for span in encoding.offsets], (-1, 2))
    words[real] = [word for both in zip(encodings, texts, strict=True) for word in word_numbers(*both, sequence)]
    return {TEXTS: objects(texts), SPANS: spans, WORDS: words}


class ArrayEncoder(Encoder):
    inputs: dict[str, ArrayInput]

    def __init__(self, inputs: dict[str, ArrayInput]) -> None:
        self.inputs = inputs

    def made_up(self) -> Feed:
        generator = np.random.default_rng(0)
        return {name: spec.made_up(generator) for name, spec in self.inputs.items()}

    @staticmethod
    def names_for(inputs: list[str]) -> dict[str, str]:
        """Which input each key of the rows stands for. It is a place, or the key in a dict that is one argument."""
        by_place = {str(place): name for place, name in enumerate(inputs)} | dict(zip([UNNAMED], inputs, strict=False))
        return by_place | {name.rpartition(".")[2]: name for name in inputs}

    def __call__(self, rows: Rows) -> Encoded:
        if rows.is_text:
            raise InputError(f"The model takes arrays ({', '.join(self.inputs)}), and {rows.origin} holds text.")
        names = self.names_for(list(self.inputs))
        given = {names.get(key, key): array for key, array in rows.inputs.items()}
        for name, spec in self.inputs.items():
            if name not in given or given[name].ndim != len(spec.shape) + 1:
                raise InputError(f"The model needs an input {name!r} with rows shaped like {tuple(spec.shape)}.")
        arrays = {name: given[name].astype(spec.dtype, copy=False) for name, spec in self.inputs.items()}
        first = next(iter(arrays.values()))
        is_sequence = first.ndim == 3 or (first.dtype.kind == "i" and first.ndim == 2)
        length = first.shape[1] if is_sequence else image_length(first.shape[2:])
        return Encoded(np.full(len(rows), length), lambda chosen: {k: v[chosen] for k, v in arrays.items()})
