"""Which word of a text each of its tokens belongs to."""

import re

from tokenizers import Encoding

# Thai, Lao, Myanmar, Khmer, and the scripts and punctuation of Chinese and Japanese.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u9fff\uf900-\ufaff\uff00-\uffef]")
_WORD_START_MARK = "\u2581"  # SentencePiece's
_CONTINUATION_MARK = "##"  # WordPiece's


def word_numbers(encoding: Encoding, text: str, sequence: int = 0) -> list[int]:
    """Counted from 0, with -1 for the tokens that aren't of this text, which is the `sequence`-th of a pair.

    Some tokenizers take a whole text as one word, or all that lies between two spaces. So a word also ends at each
    space, and in a script without spaces each token is a word.
    """
    owned = zip(encoding.word_ids, encoding.sequence_ids, strict=True)
    given = [word if word is not None and owner == sequence else -1 for word, owner in owned]
    if max(given, default=0) > 0 and (text.isascii() or not _UNSPACED.search(text)):
        return given
    numbers: list[int] = []
    number, last_word, last_end = -1, -1, 0
    for word, token, (start, end) in zip(given, encoding.tokens, encoding.offsets, strict=True):
        if word < 0 or (token == _WORD_START_MARK and _UNSPACED.search(text[start : end + 1])):
            numbers.append(-1)
            continue
        # The bytes of one character may be several tokens, which all have its span.
        may_start_a_word = start >= last_end and not token.startswith(_CONTINUATION_MARK)
        if word != last_word or (may_start_a_word and _is_boundary(text, start)):
            number += 1
        numbers.append(number)
        last_word, last_end = word, end
    return numbers


def _is_boundary(text: str, position: int) -> bool:
    before, after = text[max(position - 1, 0) : position], text[position : position + 1]
    return before.isspace() or after.isspace() or bool(_UNSPACED.search(before + after))
