"""Parity of a model that writes text: `generate` against the runtime's own loop, token by token."""

import tempfile
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from paring.data.rows import Rows
from paring.ir.capture.program import explained
from paring.ir.network import Network
from paring.serve.generation import Writer
from paring.serve.prompts import PromptEncoder
from paring.serve.session import Feed, Session
from paring.sources.generating import APPLIED
from paring.sources.parity.probes import awkward_text, checked_length, gap, long_text, mismatch, short_texts
from paring.sources.source import Source
from paring.sources.tokenizing import save_tokenizer

_NEW_TOKENS = 4
_SHORT_PROMPT = 16  # tokens
_CHAT = [{"role": "user", "content": "What is gravity?"}]


class NetworkSession:
    """A captured network, called as its exported file is."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def all_outputs(self, feed: Feed) -> list[NDArray[np.float32]]:
        outputs = self._network.body(*(torch.tensor(feed[name]) for name in self._network.input_names))
        return [output.numpy() for output in outputs]


def check_generated(source: Source, encoder: PromptEncoder, network: Network, rows: Rows) -> None:
    with tempfile.TemporaryDirectory(prefix="paring-") as folder:
        writer = Writer(Path(folder), cast(Session, NetworkSession(network)), encoder)
        room = encoder.inputs.context - (_NEW_TOKENS if encoder.inputs.start_id is None else 0)
        length = checked_length(source, room)
        texts = [next(iter(short_texts(rows).inputs.values()))[1], long_text(rows, encoder.tokenizer, length)]
        if source.tokenizer is not None:
            _check_tokens(source, encoder, [*texts, awkward_text(source.tokenizer)])
            _check_chat(source, writer, Path(folder))
        short, long = (encoding.ids for encoding in encoder.tokenizer.encode_batch(texts))
        if difference := _difference(source, encoder, writer, (short or long)[: min(_SHORT_PROMPT, room)]):
            raise mismatch(source, "transformers", difference)
        if difference := _difference(source, encoder, writer, long[:length]):
            raise mismatch(source, "transformers", difference, len(long[:length]))


def _difference(source: Source, encoder: PromptEncoder, writer: Writer, prompt: list[int]) -> str | None:
    """Paring is led along transformers' tokens, so that a near tie between two of them makes no difference."""
    generated = _generate(source.reference, prompt)
    tokens = generated.sequences[0, -len(generated.logits) :].tolist()
    start = prompt if encoder.inputs.start_id is None else [encoder.inputs.start_id]
    if generated.sequences[0, : -len(tokens)].tolist() != start:
        return "the answer opens with other tokens"
    chosen: list[NDArray[np.int64]] = []
    steps = writer.steps(prompt, chosen)
    for count, token in enumerate(tokens):
        try:
            logits = next(steps)
        except (RuntimeError, AssertionError):
            return "the captured graph doesn't take it"
        scores = encoder.inputs.rules.apply(logits, prompt, start, tokens[:count], _NEW_TOKENS)
        if difference := gap(logits, generated.logits[count][0].numpy()):
            return difference
        if gap(scores, generated.scores[count][0].numpy(), float(np.abs(logits).max())):
            return "its generation settings lead to other tokens"
        chosen.append(np.array([token]))
    return None


def _generate(model: Any, prompt: list[int]) -> Any:
    """Greedily, and without the settings that the report names as not applied."""
    whole = model.generation_config
    model.generation_config = transformers.GenerationConfig(**{name: getattr(whole, name, None) for name in APPLIED})
    ids = torch.tensor([prompt])
    try:
        with explained("fails in its own library", "Check that its generate() works there."):
            return model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=_NEW_TOKENS,
                use_cache=True,
                return_dict_in_generate=True,
                output_logits=True,
                output_scores=True,
            )
    finally:
        model.generation_config = whole


def _check_tokens(source: Source, encoder: PromptEncoder, texts: list[str]) -> None:
    given = [encoding.ids for encoding in encoder.tokenizer.encode_batch(texts)]
    if given != source.tokenizer(texts, verbose=False).input_ids:
        raise mismatch(source, "transformers", "the tokens of a text differ")


def _check_chat(source: Source, writer: Writer, folder: Path) -> None:
    try:
        wanted = source.tokenizer.apply_chat_template(_CHAT, add_generation_prompt=True, return_dict=False)
    except Exception:  # it has no template, or one that wants other messages
        return
    save_tokenizer(source.tokenizer, folder, None)
    if writer.encode(_CHAT) != wanted:
        raise mismatch(source, "transformers", "the chat template gives another prompt")
