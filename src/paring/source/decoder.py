"""A causal language model as one function, for a prompt and for each token after it."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from paring.graph.capture import explained
from paring.runtime.session import PAST


class Decoder(nn.Module):
    """Takes and returns its cache as plain tensors. Positions follow from the mask, so either side may be padded."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **past: Tensor) -> tuple[Tensor, ...]:
        """The logits, then each layer's keys and values. The mask covers the cached tokens and the new ones."""
        cache, stored = DynamicCache(), list(past.values())
        for index, (keys, values) in enumerate(zip(stored[::2], stored[1::2], strict=True)):
            cache.update(keys, values, index)
            cache.layers[index].keys, cache.layers[index].values = keys, values  # `update` has copied them
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
        logits = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=positions,
            use_cache=True,
            **{self._cache_name: cache},
        ).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    @torch.no_grad()
    def caches(self) -> dict[str, tuple[int, int]]:
        """For each cache input, its heads and their size."""
        ids = torch.ones(1, 2, dtype=torch.long)
        with explained("keeps no plain cache of keys and values", "Paring takes decoders that use attention alone."):
            _, *stored = self(ids, ids)
            self(ids, ids.repeat(1, 2), **{str(index): part for index, part in enumerate(stored)})
            return {
                f"{PAST}{index // 2}.{('key', 'value')[index % 2]}": (part.shape[1], part.shape[3])
                for index, part in enumerate(stored)
            }
