"""Continuing a prompt or a chat, a token at a time, on the file's cache of keys and values."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import NoReturn

import jinja2
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream

from paring.errors import InputError, first_line
from paring.runtime.prompts import PromptEncoder
from paring.runtime.sequences import SequenceEncoder
from paring.runtime.session import Session

Prompt = str | Sequence[Mapping[str, str]]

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
        chances = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        order = np.argsort(-chances) if self.top_p < 1 else np.arange(len(chances))
        totals = np.cumsum(chances[order])
        enough = totals[np.searchsorted(totals, self.top_p * totals[-1])]
        return int(order[np.searchsorted(totals, generator.random() * enough)])


class Writer:
    def __init__(self, folder: Path, session: Session, encoder: PromptEncoder) -> None:
        self._folder = folder
        self._session = session
        self._encoder = encoder

    def tokens(self, prompt: Prompt) -> list[int]:
        """A text is taken as it is. Messages go through the chat template, which writes its own special tokens."""
        plain = isinstance(prompt, str)
        text = prompt if isinstance(prompt, str) else self._chat(prompt)
        ids: list[int] = self._encoder.tokenizer.encode(text, add_special_tokens=plain).ids
        if not 0 < len(ids) < (context := self._encoder.inputs.context):
            raise InputError(f"A prompt must have from 1 to {context - 1:,} tokens; this one has {len(ids):,}.")
        return ids

    def read(self, ids: list[int]) -> NDArray[np.float32]:
        """The logits for the token after these."""
        return next(self._steps(ids, []))

    def write(self, ids: list[int], sampling: Sampling) -> Iterator[str]:
        """Pieces of text, up to a stop token, `max_new_tokens` or the end of the model's context."""
        inputs, tokenizer = self._encoder.inputs, self._encoder.tokenizer
        generator = np.random.default_rng(sampling.seed)
        # It starts from the prompt, since a token's text can hang on those before it.
        before = ids if inputs.start_id is None else []
        text, chosen = DecodeStream(before, skip_special_tokens=True), list[NDArray[np.int64]]()
        for logits in islice(self._steps(ids, chosen), min(sampling.max_new_tokens, inputs.context - len(before))):
            if (token := sampling.pick(logits, generator)) in inputs.stop_ids:
                return
            chosen.append(np.array([token]))
            if piece := text.step(tokenizer, token):
                yield piece

    def _steps(self, ids: list[int], chosen: list[NDArray[np.int64]]) -> Iterator[NDArray[np.float32]]:
        """The logits for one token after another, each of which is added to `chosen`."""
        if isinstance(self._encoder, SequenceEncoder):
            text = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
            yield from (logits[0] for logits in self._encoder.steps(self._session, text, chosen))
        cache = list(self._encoder.cache(1, 0).values())
        while True:
            logits, cache = self._extend(chosen[-1].tolist() if chosen else ids, cache)
            yield logits

    def _extend(
        self, ids: list[int], cache: list[NDArray[np.float32]]
    ) -> tuple[NDArray[np.float32], list[NDArray[np.float32]]]:
        for start in range(0, len(ids), _PROMPT_TOKENS_AT_ONCE):
            new = np.array([ids[start : start + _PROMPT_TOKENS_AT_ONCE]], np.int64)
            feed = {"input_ids": new, "attention_mask": np.ones((1, cache[0].shape[2] + new.size), np.int64)}
            logits, *cache = self._session.all_outputs(
                feed | dict(zip(self._encoder.inputs.caches, cache, strict=True))
            )
        return logits[0, -1], cache

    def _chat(self, messages: Sequence[Mapping[str, str]]) -> str:
        if not messages or not all(isinstance(it, Mapping) and {"role", "content"} <= it.keys() for it in messages):
            raise InputError("A prompt is one text, or a list of messages, each with a 'role' and a 'content'.")
        if not (template := self._folder / "chat_template.jinja").is_file():
            raise InputError("This model has no chat template. Give the prompt as one text.")
        settings = json.loads((self._folder / "tokenizer_config.json").read_bytes())
        special = {name: token for name, token in settings.items() if name.endswith("_token")}
        # The template comes with the model, so it runs in a sandbox.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        try:
            chat = environment.from_string(template.read_text("utf-8"))
            return chat.render(messages=messages, tools=None, documents=None, add_generation_prompt=True, **special)
        except jinja2.TemplateError as error:
            raise InputError(f"The chat template refuses these messages: {first_line(error)}") from error


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
