"""From transformers' tokenizer to the runtime's encoder, and back into files."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, normalizers
from torch import Tensor, nn

from paring.data.rows import text_rows
from paring.ir.capture.calling import call, tensors_in
from paring.ir.capture.program import explained
from paring.ir.trace import same_values
from paring.serve.encoding import SavedPrompt, TextEncoder, TextInputs
from paring.tasks.task import model_inputs


def lower_cased(tokenizer: Any) -> Any:
    """As a plain fast tokenizer: when one of a model's own class is opened, it builds its normalizer anew."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.normalizer = normalizers.Sequence([step for step in (normalizers.Lowercase(), backend.normalizer) if step])
    kept = ("model_max_length", "model_input_names", "padding_side", "truncation_side", "split_special_tokens")
    settings = {name: getattr(tokenizer, name) for name in kept}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.special_tokens_map, **settings)


def saved_prompt(tokenizer: Any, text: str) -> SavedPrompt:
    """Its tokens are counted as sentence-transformers counts them."""
    if not text:
        return SavedPrompt("", 0)
    ids = tokenizer(text).input_ids
    return SavedPrompt(text, len(ids) - (ids[-1] in tokenizer.all_special_ids))


def with_harmless_padding(module: nn.Module, backend: Tokenizer, inputs: TextInputs) -> TextInputs:
    """Padding on the side where it changes no answer, the tokenizer's own first; or else none at all."""
    for pad_left in (inputs.pad_left, not inputs.pad_left):
        sided = replace(inputs, pad_left=pad_left)
        if _ignores_padding(module, TextEncoder(backend, sided)):
            return sided
    return replace(inputs, may_pad=False)


@torch.no_grad()
def _ignores_padding(module: nn.Module, encoder: TextEncoder) -> bool:
    texts = ["a b", "c d e f g h i j k l"]
    encoded = encoder(text_rows(texts, texts) if encoder.inputs.pairs else text_rows(texts))

    def first_row(rows: list[int]) -> Tensor | None:
        batch = {name: torch.from_numpy(array) for name, array in model_inputs(encoded.feed(rows)).items()}
        with explained("fails on the data", "Check that the data is what its forward takes."):
            found = tensors_in(call(module, batch))
        floats = [output for output in found.values() if output.is_floating_point() and output.ndim]
        return found.get("logits", floats[0])[0] if floats else None

    alone, padded = first_row([0, 0]), first_row([0, 1])
    if alone is None or padded is None:
        return True
    if alone.shape != padded.shape:  # an output for each token
        padded = padded[-len(alone) :] if encoder.inputs.pad_left else padded[: len(alone)]
    return same_values(padded, alone)


def save_tokenizer(tokenizer: Any, folder: Path, text: TextInputs | None) -> None:
    """With the settings in use, of which transformers saves only those that it was opened with."""
    settings = {name: getattr(tokenizer, name) for name in ("truncation_side", "padding_side", "split_special_tokens")}
    if text:
        settings |= {"model_max_length": text.max_length, "padding_side": "left" if text.pad_left else "right"}
    saved = copy.copy(tokenizer)
    saved.init_kwargs = tokenizer.init_kwargs | settings
    for name, value in settings.items():
        setattr(saved, name, value)
    # The last call's settings stay in the backend, and would be saved with it.
    saved.backend_tokenizer.no_truncation()
    saved.backend_tokenizer.no_padding()
    saved.save_pretrained(folder)
