"""A language model as one function, for a prompt and for each token after it."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache

from paring.ir.capture.program import explained
from paring.serve.prompts import ANSWER_SIDE
from paring.serve.session import PAST
from paring.sources.rotary import replace_long_rope


class Decoder(nn.Module):
    """Takes and returns its cache as plain tensors. Positions follow from the mask, so either side may be padded."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        replace_long_rope(model)
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **past: Tensor) -> tuple[Tensor, ...]:
        """The logits, then each layer's keys and values. The mask covers the cached tokens and the new ones."""
        cache = _filled(past)
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
        logits = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=positions,
            use_cache=True,
            **_as_argument(self.model, cache),
        ).logits
        return logits, *_parts(cache)

    @torch.no_grad()
    def caches(self) -> dict[str, tuple[int, int]]:
        """For each cache input, its heads and their size."""
        ids = torch.ones(1, 2, dtype=torch.long)
        with explained("keeps no plain cache of keys and values", "Paring takes decoders that use attention alone."):
            _, *stored = self(ids, ids)
            self(ids, ids.repeat(1, 2), **{str(index): part for index, part in enumerate(stored)})
            return _shapes(stored, ".")


class EncoderDecoder(nn.Module):
    """As `Decoder`, for an answer to a text. It also returns the keys and values of the text, for the file to keep."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        decoder_input_ids: Tensor,
        decoder_attention_mask: Tensor,
        **past: Tensor,
    ) -> tuple[Tensor, ...]:
        own, texts = _filled(past), DynamicCache()
        logits = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            decoder_input_ids=decoder_input_ids,
            decoder_attention_mask=decoder_attention_mask,
            use_cache=True,
            **_as_argument(self.model, EncoderDecoderCache(own, texts)),
        ).logits
        return logits, *_parts(own), *_parts(texts)

    @torch.no_grad()
    def caches(self) -> dict[str, tuple[int, int]]:
        ids = torch.ones(1, 2, dtype=torch.long)
        with explained("keeps no plain cache of keys and values", "Paring takes decoders that use attention alone."):
            _, *stored = self(ids, ids, ids, ids)
            return _shapes(stored[: len(stored) // 2], ANSWER_SIDE)


def _as_argument(model: Any, cache: Any) -> dict[str, Any]:
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def _filled(past: dict[str, Tensor]) -> DynamicCache:
    cache, stored = DynamicCache(), list(past.values())
    for index, (keys, values) in enumerate(zip(stored[::2], stored[1::2], strict=True)):
        cache.update(keys, values, index)
        cache.layers[index].keys, cache.layers[index].values = keys, values  # `update` has copied them
    return cache


def _parts(cache: DynamicCache) -> list[Tensor]:
    return [part for layer in cache.layers for part in (layer.keys, layer.values)]


def _shapes(stored: list[Tensor], side: str) -> dict[str, tuple[int, int]]:
    return {
        f"{PAST}{index // 2}{side}{('key', 'value')[index % 2]}": (part.shape[1], part.shape[3])
        for index, part in enumerate(stored)
    }


GENERATORS = {"language-model": Decoder, "encoder-decoder": EncoderDecoder}  # by the kinds of model that they wrap
