"""Text to what a causal language model takes: tokens, and a cache of keys and values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from paring.data.rows import TEXT_KEYS, Rows, text_rows
from paring.data.split import FEWEST_TEST_ROWS
from paring.errors import InputError
from paring.serve.encoding import Encoded, Encoder, TextEncoder, TextInputs, copy_tokenizer
from paring.serve.logit_rules import LogitRules
from paring.serve.session import PAST, Feed

CACHED_TOKENS = 128  # behind the token that a language model is timed on
_PIECE_CHARACTERS = 2000
MOST_CHARACTERS = 3_000_000  # of the passages: more than an hour's retraining reads
_EXCERPT_CHARACTERS = 20_000  # of a longer text, excerpts this long are drawn
_SHORTEST_PASSAGE = 4
ANSWER_SIDE, TEXT_SIDE = ".decoder.", ".encoder."  # in the names of an encoder-decoder model's caches


def cache_inputs(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.startswith(PAST)]


def text_caches(names: Iterable[str]) -> list[str]:
    """The caches of the text that go with those of an answer. Only the exported file takes them."""
    return [name.replace(ANSWER_SIDE, TEXT_SIDE) for name in cache_inputs(names) if ANSWER_SIDE in name]


@dataclass(frozen=True)
class PromptInputs:
    """How a language model takes text."""

    max_length: int  # of the passages that it is judged on
    context: int  # the most tokens that it takes
    caches: dict[str, tuple[int, int]]  # by input name, the heads and their size
    stop_ids: list[int]
    start_id: int | None = None  # of each answer, if it is an encoder-decoder model
    rules: LogitRules = field(default_factory=LogitRules)
    rope_switch: int | None = None  # LongRoPE: in a text of more tokens, all positions are encoded in another way
    cut_left: bool = False
    split_special_tokens: bool = False


class PromptEncoder(Encoder):
    inputs: PromptInputs

    def __init__(self, tokenizer: Tokenizer, inputs: PromptInputs) -> None:
        self.inputs = inputs
        self.tokenizer = tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = inputs.split_special_tokens
        # Padding comes last and is masked, so any token will do for it.
        text = TextInputs(["input_ids", "attention_mask"], inputs.max_length, pad_id=0, pad_left=False, pairs=False)
        text = replace(text, cut_left=inputs.cut_left, split_special_tokens=inputs.split_special_tokens)
        self._text = TextEncoder(copy_tokenizer(tokenizer), text)

    def __call__(self, rows: Rows) -> Encoded:
        encoded = self._text(rows)

        def feed(chosen: Sequence[int] | NDArray[np.intp]) -> Feed:
            return encoded.feed(chosen) | self.cache(len(chosen), 0)

        return Encoded(encoded.lengths, feed)

    def made_up(self) -> Feed:
        feed = self.made_up_step(3, 5, 7)
        feed["attention_mask"][1, :2] = 0
        return {name: array for name, array in feed.items() if name not in text_caches(feed)}

    def example(self, rows: Rows) -> Feed:
        return self.made_up()

    def checks(self, rows: Rows) -> list[Feed]:
        return [super().checks(rows)[0], self.made_up_step(1, 1, 9), self.made_up_step(2, 4, 0)]

    def timed_step(self, batch_size: int) -> Feed:
        """One token for each row."""
        return self.made_up_step(batch_size, 1, min(CACHED_TOKENS, self.inputs.context - 1))

    def counts(self, rows: Rows) -> NDArray[np.intp]:
        return self._text.counts(rows)

    def cache(self, rows: int, length: int) -> Feed:
        shapes = self.inputs.caches.items()
        return {name: np.zeros((rows, heads, length, size), np.float32) for name, (heads, size) in shapes}

    def made_up_step(self, rows: int, length: int, past: int) -> Feed:
        """`length` new tokens in each row, after `past` cached ones."""
        generator = np.random.default_rng(0)
        ids = generator.integers(self.tokenizer.get_vocab_size(), size=(rows, length))
        cache = {name: generator.random(blank.shape, np.float32) for name, blank in self.cache(rows, past).items()}
        return {"input_ids": ids, "attention_mask": np.ones((rows, past + length), np.int64)} | cache

    def passages(self, rows: Rows) -> Rows:
        """`in_pieces` rows run together, and cut to `max_length` tokens; shorter, if that would give too few."""
        text = "".join(_excerpts(single_texts(rows)))
        starts = [start for start, _ in self.tokenizer.encode(text, add_special_tokens=False).offsets]
        length = min(self.inputs.max_length, len(starts) // FEWEST_TEST_ROWS)
        if length < _SHORTEST_PASSAGE:
            raise InputError(f"Too little text: {rows.origin} leaves {len(starts)} tokens to judge or train on.")
        cuts = [0, *[*starts, len(text)][length::length]]
        return replace(
            text_rows(text[a:b] for a, b in pairwise(cuts)), origin=rows.origin, text_columns=rows.text_columns
        )


def _excerpts(pieces: NDArray[np.object_]) -> NDArray[np.object_]:
    """All of the pieces; or if they are too many, runs of them from all over the text."""
    excerpt_of = np.cumsum([0, *map(len, pieces[:-1])]) // _EXCERPT_CHARACTERS
    drawn = np.random.default_rng(0).permutation(excerpt_of[-1] + 1)[: MOST_CHARACTERS // _EXCERPT_CHARACTERS]
    return pieces[np.isin(excerpt_of, drawn)]


def single_texts(rows: Rows) -> NDArray[np.object_]:
    if not rows.is_text or len(rows.inputs) > 1:
        raise InputError(f"A language model takes single texts, and {rows.origin} holds pairs or numbers.")
    return rows.inputs[TEXT_KEYS[0]]


def in_pieces(rows: Rows) -> Rows:
    """Each text with a line break after it, and long ones in several rows, so that they can be split fairly."""
    lines = (f"{text}\n" for text in single_texts(rows))
    pieces = (line[at : at + _PIECE_CHARACTERS] for line in lines for at in range(0, len(line), _PIECE_CHARACTERS))
    return replace(text_rows(pieces), origin=rows.origin, text_columns=rows.text_columns)
