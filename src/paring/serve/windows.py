"""Texts that are longer than the model takes, in overlapping windows, for tasks that answer with places in them."""

from collections.abc import Callable
from itertools import groupby

import numpy as np
from tokenizers import Encoding

from paring.data.rows import Rows, text_rows
from paring.serve.encoding import TextEncoder, copy_tokenizer
from paring.serve.words import word_numbers
from paring.tasks.task import Array, Task, objects

_SPARE_TOKENS = 4  # a window's edges may be tokenized differently from the whole


class Windows:
    def __init__(self, encoder: TextEncoder) -> None:
        self._tokenizer = copy_tokenizer(encoder.tokenizer)
        self._tokenizer.no_truncation()
        self._room = encoder.inputs.max_length - self._tokenizer.num_special_tokens_to_add(encoder.inputs.pairs)

    def answer(self, rows: Rows, task: Task, run: Callable[[Rows], Array]) -> Array:
        """Of pairs, the second text is the one in windows."""
        *questions, texts = rows.inputs.values()
        asked = [self._tokenizer.encode_batch_fast(list(column), add_special_tokens=False) for column in questions]
        found = []
        for row, encoding in enumerate(self._tokenizer.encode_batch(list(texts), add_special_tokens=False)):
            room = max(self._room // 2, self._room - sum(len(encodings[row]) for encodings in asked))
            found += [(row, *span) for span in _spans(encoding, texts[row], room)]
        owners = [row for row, _, _ in found]
        digests = run(text_rows(*(column[owners] for column in questions), (texts[row][a:b] for row, a, b in found)))
        return objects(
            task.stitch(texts[row], [(start, digest) for (_, start, _), digest in group])
            for row, group in groupby(zip(found, digests, strict=True), lambda window: window[0][0])
        )


def _spans(encoding: Encoding, text: str, room: int) -> list[tuple[int, int]]:
    """In characters. Each starts with a word, and overlaps the next by a third."""
    if len(encoding) <= room:
        return [(0, len(text))]
    offsets, words = encoding.offsets, np.maximum.accumulate(word_numbers(encoding, text))
    size = max(3, room - _SPARE_TOKENS)
    starts = [*np.array(offsets)[np.searchsorted(words, words), 0].tolist(), len(text)]
    firsts = range(0, len(offsets) - size // 3, size - size // 3)
    return [(starts[first], starts[min(first + size, len(offsets))]) for first in firsts]
