"""A sentence-transformers model: an encoder, with the pooling and normalisation that its files name."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from paring.errors import InputError
from paring.runtime.manifest import Dense, Pooling
from paring.source.hub import file_in

MEAN_POOLING = Pooling(["mean"], [], normalize=False)

_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}


class Embedder(nn.Module):
    def __init__(self, encoder: nn.Module, pooling: Pooling) -> None:
        super().__init__()
        self.encoder = encoder
        self.pooling = pooling
        self.dense = nn.ModuleList(nn.Linear(layer.inputs, layer.outputs) for layer in pooling.dense)

    def forward(self, attention_mask: Tensor, **inputs: Tensor) -> Tensor:
        tokens = self.encoder(attention_mask=attention_mask, **inputs)[0]
        vectors = torch.cat([_pool(mode, tokens, attention_mask.float()) for mode in self.pooling.modes], 1)
        for layer, spec in zip(self.dense, self.pooling.dense, strict=True):
            vectors = layer(vectors).tanh() if spec.tanh else layer(vectors)
        return nn.functional.normalize(vectors, dim=1) if self.pooling.normalize else vectors


def _pool(mode: str, tokens: Tensor, mask: Tensor) -> Tensor:
    """(rows, length, width) and (rows, length) to (rows, width)."""
    if mode == "cls":
        return tokens[:, 0]
    if mode == "max":
        return tokens.masked_fill(mask[:, :, None] == 0, -1e9).amax(1)
    count = mask.sum(1, keepdim=True).clamp(min=1e-9)
    return ((mask / (count if mode == "mean" else count.sqrt()))[:, None] @ tokens)[:, 0]


def read_json(folder: Path | None, name: str) -> Any:
    path = file_in(folder, name)
    return json.loads(path.read_bytes()) if path else {}


def read_embedder(encoder: nn.Module, folder: Path | None) -> Embedder:
    """The encoder with the steps in `modules.json`; with mean pooling if there is no such file."""
    modes, dense, weights, normalize = MEAN_POOLING.modes, [], [], False
    for step in read_json(folder, "modules.json"):
        kind = step["type"].rpartition(".")[2]
        if kind == "Pooling":
            modes = _modes(read_json(folder, f"{step['path']}/config.json"))
        elif kind == "Dense" and not normalize:
            config = read_json(folder, f"{step['path']}/config.json")
            activation = config["activation_function"].rpartition(".")[2]
            stored = file_in(folder, f"{step['path']}/model.safetensors")
            if activation not in ("Tanh", "Identity") or stored is None:
                raise InputError(f"The model's {step['path']} needs safetensors weights, and tanh or no activation.")
            dense.append(Dense(config["in_features"], config["out_features"], activation == "Tanh"))
            weights.append(safetensors.torch.load_file(stored))
        elif kind == "Normalize":
            normalize = True
        elif kind != "Transformer":
            raise InputError(
                f"The model's {kind} step isn't supported; Pooling, Dense and Normalize are, in that order."
            )
    embedder = Embedder(encoder, Pooling(modes, dense, normalize))
    for layer, spec, state in zip(embedder.dense, dense, weights, strict=True):
        layer.load_state_dict(
            {"weight": state["linear.weight"], "bias": state.get("linear.bias", torch.zeros(spec.outputs))}
        )
    return embedder


def _modes(config: dict[str, Any]) -> list[str]:
    named = config.get("pooling_mode")
    if named is None:
        flags = [
            key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on
        ]
        named = [mode for flag, mode in _MODES.items() if flag in flags] + [f for f in flags if f not in _MODES]
    modes = [named] if isinstance(named, str) else list(named)
    if unknown := set(modes) - set(_MODES.values()):
        raise InputError(f"The model pools by {', '.join(unknown)}; supported are {', '.join(_MODES.values())}.")
    return modes
