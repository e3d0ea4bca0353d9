"""Continuing a prompt or a chat, a token at a time, on the file's cache of keys and values."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream

from paring.errors import InputError
from paring.serve.chat import Messages, chat_prompt
from paring.serve.prompts import PromptEncoder
from paring.serve.sequences import SequenceEncoder
from paring.serve.session import Session

Prompt = str | Messages

_PROMPT_TOKENS_AT_ONCE = 256  # the file gives logits for each, which would otherwise fill the memory


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_new_tokens: int = 128
    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1 or not self.temperature >= 0 or not 0 < self.top_p <= 1:
            raise InputError(
                f"max_new_tokens must be 1 or more, temperature 0 or more, and top_p in (0, 1]; got {self}."
            )

    def pick(self, logits: NDArray[np.float32], generator: np.random.Generator) -> int:
        if not self.temperature:
            return int(logits.argmax())
        probabilities = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        order = np.argsort(-probabilities) if self.top_p < 1 else np.arange(len(probabilities))
        totals = np.cumsum(probabilities[order])
        enough = totals[np.searchsorted(totals, self.top_p * totals[-1])]
        return int(order[np.searchsorted(totals, generator.random() * enough)])


class Writer:
    def __init__(self, folder: Path, session: Session, encoder: PromptEncoder) -> None:
        self._folder = folder
        self._session = session
        self._encoder = encoder

    def encode(self, prompt: Prompt) -> list[int]:
        """A text is taken as it is. Messages go through the chat template, which writes its own special tokens."""
        plain = isinstance(prompt, str)
        text = prompt if isinstance(prompt, str) else chat_prompt(self._folder, prompt)
        return self._encoder.tokenizer.encode(text, add_special_tokens=plain).ids

    def tokens(self, prompt: Prompt) -> list[int]:
        """Those of a prompt that the model can take."""
        ids, inputs = self.encode(prompt), self._encoder.inputs
        longest = inputs.context - 1 if inputs.start_id is None else inputs.context
        if not 0 < len(ids) <= longest:
            raise InputError(f"A prompt must have from 1 to {longest:,} tokens; this one has {len(ids):,}.")
        return ids

    def read(self, ids: list[int]) -> NDArray[np.float32]:
        """The logits for the token after these."""
        return next(self.steps(ids, []))

    def write(self, ids: list[int], sampling: Sampling) -> Iterator[str]:
        """Pieces of text, up to a stop token, `max_new_tokens` or the end of the model's context."""
        inputs, tokenizer = self._encoder.inputs, self._encoder.tokenizer
        generator = np.random.default_rng(sampling.seed)
        # It starts from the prompt, since a token's text can hang on those before it.
        text = DecodeStream(ids if inputs.start_id is None else [], skip_special_tokens=True)
        start = ids if inputs.start_id is None else [inputs.start_id]
        chosen: list[NDArray[np.int64]] = []
        written: list[int] = []
        for logits in islice(self.steps(ids, chosen), min(sampling.max_new_tokens, inputs.context - len(start))):
            token = sampling.pick(inputs.rules.apply(logits, ids, start, written, sampling.max_new_tokens), generator)
            if token in inputs.stop_ids:
                return
            written.append(token)
            chosen.append(np.array([token]))
            if piece := text.step(tokenizer, token):
                yield piece

    def steps(self, ids: list[int], chosen: list[NDArray[np.int64]]) -> Iterator[NDArray[np.float32]]:
        """The logits for one token after another, each of which is added to `chosen`."""
        if isinstance(self._encoder, SequenceEncoder):
            text = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
            yield from (logits[0] for logits in self._encoder.steps(self._session, text, chosen))
        logits, cache = self._prefill(ids)
        while True:
            yield logits
            if len(ids) + len(chosen) - 1 == self._encoder.inputs.rope_switch:  # the cache no longer fits
                logits, cache = self._prefill(ids + np.concatenate(chosen).tolist())
            else:
                logits, cache = self._extend(chosen[-1].tolist(), cache)

    def _prefill(self, ids: list[int]) -> tuple[NDArray[np.float32], list[NDArray[np.float32]]]:
        switch = self._encoder.inputs.rope_switch
        # The first call must already show that the prompt is past the switch.
        first = switch + 1 if switch and len(ids) > switch else _PROMPT_TOKENS_AT_ONCE
        logits, cache = self._extend(ids[:first], list(self._encoder.cache(1, 0).values()))
        for start in range(first, len(ids), _PROMPT_TOKENS_AT_ONCE):
            logits, cache = self._extend(ids[start : start + _PROMPT_TOKENS_AT_ONCE], cache)
        return logits, cache

    def _extend(
        self, ids: list[int], cache: list[NDArray[np.float32]]
    ) -> tuple[NDArray[np.float32], list[NDArray[np.float32]]]:
        mask = np.ones((1, cache[0].shape[2] + len(ids)), np.int64)
        feed = {"input_ids": np.array([ids], np.int64), "attention_mask": mask}
        logits, *cache = self._session.all_outputs(feed | dict(zip(self._encoder.inputs.caches, cache, strict=True)))
        return logits[0, -1], cache
