"""The settings of a model's `generation_config.json` that change which token comes next."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True)
class LogitRules:
    """The names and meanings are transformers'."""

    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    bad_words_ids: list[list[int]] = field(default_factory=list)
    min_length: int = 0
    min_new_tokens: int = 0
    eos_token_id: list[int] = field(default_factory=list)
    forced_bos_token_id: int | None = None
    forced_eos_token_id: list[int] = field(default_factory=list)
    suppress_tokens: list[int] = field(default_factory=list)
    begin_suppress_tokens: list[int] = field(default_factory=list)

    def apply(
        self, logits: NDArray[np.float32], text: list[int], start: list[int], written: list[int], most_tokens: int
    ) -> NDArray[np.float32]:
        """One row's logits for the token after `start` and `written`.

        `start` is the prompt's `text` itself, or the token that opens an encoder-decoder model's answer.
        """
        logits, seen = logits.copy(), start + written
        if self.repetition_penalty != 1:
            repeated = logits[seen]
            logits[seen] = np.where(
                repeated < 0, repeated * self.repetition_penalty, repeated / self.repetition_penalty
            )
        logits[_continuations(seen, seen, self.no_repeat_ngram_size)] = -np.inf
        logits[_continuations(text, seen, self.encoder_no_repeat_ngram_size)] = -np.inf
        for words in self.bad_words_ids:
            if len(words) > 1 or words[0] not in self.eos_token_id:
                logits[_continuations(words, seen, len(words))] = -np.inf
        is_too_short = len(written) < self.min_new_tokens if self.min_new_tokens else len(seen) < self.min_length
        if is_too_short:
            logits[self.eos_token_id] = -np.inf
        forces_first = self.forced_bos_token_id is not None and len(start) == 1
        if forces_first and not written:
            logits = _only(logits, self.forced_bos_token_id)
        if self.forced_eos_token_id and len(written) == most_tokens - 1:
            logits = _only(logits, self.forced_eos_token_id)
        suppressed = self.suppress_tokens
        if len(written) == int(forces_first):
            suppressed = suppressed + self.begin_suppress_tokens
        logits[[token for token in suppressed if token < len(logits)]] = -np.inf
        return logits


def _continuations(tokens: Sequence[int], seen: list[int], size: int) -> list[int]:
    """The last token of each n-gram of `tokens` whose others are those that were just seen."""
    if not size or len(seen) < size - 1:
        return []
    latest = seen[len(seen) - size + 1 :]
    ends = range(size - 1, len(tokens))
    return [tokens[end] for end in ends if tokens[end - size + 1 : end] == latest]


def _only(logits: NDArray[np.float32], tokens: int | list[int] | None) -> NDArray[np.float32]:
    forced = np.full_like(logits, -np.inf)
    forced[tokens] = 0
    return forced
