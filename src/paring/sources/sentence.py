"""A sentence embedder: an encoder, then pooling, dense layers and normalisation."""

import torch
from torch import Tensor, nn

from paring.serve.manifest import Pooling

MEAN_POOLING = Pooling(["mean"], [], normalize=False)


class Embedder(nn.Module):
    def __init__(self, encoder: nn.Module, pooling: Pooling) -> None:
        super().__init__()
        self.encoder = encoder
        self.pooling = pooling
        self.dense = nn.ModuleList(nn.Linear(layer.inputs, layer.outputs) for layer in pooling.dense)
        self.shortcuts = nn.ModuleList(
            nn.Linear(layer.inputs, layer.outputs, bias=False)
            if layer.residual and layer.inputs != layer.outputs
            else nn.Identity()
            for layer in pooling.dense
        )

    def forward(self, attention_mask: Tensor, pooling_mask: Tensor | None = None, **inputs: Tensor) -> Tensor:
        """`pooling_mask` leaves the prompt out, as well as the padding."""
        tokens = self.encoder(attention_mask=attention_mask, **inputs)[0]
        vectors = torch.cat([pool(mode, tokens, attention_mask, pooling_mask) for mode in self.pooling.modes], 1)
        for layer, shortcut, spec in zip(self.dense, self.shortcuts, self.pooling.dense, strict=True):
            outputs = layer(vectors).tanh() if spec.tanh else layer(vectors)
            vectors = outputs + shortcut(vectors) if spec.residual else outputs
        if self.pooling.normalize:
            vectors = nn.functional.normalize(vectors, dim=1)
        return vectors[:, : self.pooling.truncate_dim] if self.pooling.truncate_dim else vectors


def pool(mode: str, tokens: Tensor, attention_mask: Tensor, pooling_mask: Tensor | None = None) -> Tensor:
    """(rows, length, width) and masks of (rows, length) to (rows, width)."""
    if mode == "cls" and pooling_mask is None:
        return tokens[:, 0]  # such a model is padded on the right
    mask = (attention_mask if pooling_mask is None else pooling_mask).float()
    if mode == "max":
        return tokens.masked_fill(mask[:, :, None] == 0, -1e9).amax(1)
    if mode == "cls":
        mask = mask * (mask.cumsum(1) == 1)
    elif mode == "lasttoken":
        mask = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    elif mode == "weightedmean":
        mask = mask * attention_mask.cumsum(1)
    total = mask.sum(1, keepdim=True).clamp(min=1e-9)
    weights = mask / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
    return (weights[:, None] @ tokens)[:, 0]
