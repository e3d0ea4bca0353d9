"""A source's own mixture of experts as two plain layers, which can be exported, quantized and cut.

transformers' own ways have no ONNX form, or copy an expert's weights for each token.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

EVERY_EXPERT_RUNS = (
    "Every expert of the original runs for every token, weighted by the router, in the original's file too. "
    "A runtime that skips experts may be faster than either file."
)


def experts_in(model: nn.Module) -> list[Any]:
    """Those that transformers stores as one stack of weights."""
    stacks = (part for part in model.modules() if hasattr(part, "gate_up_proj") and hasattr(part, "_apply_gate"))
    return [part for part in stacks if not (part.has_bias or getattr(part, "has_post_expert_norm", False))]


def run_every_expert(model: nn.Module) -> None:
    for experts in experts_in(model):
        experts.forward = partial(_weighted_sum, experts)


def _weighted_sum(experts: Any, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`tokens` is (tokens, width); `chosen` and `weights` are (tokens, experts for each)."""
    first, second = (
        weight.mT if experts.is_transposed else weight for weight in (experts.gate_up_proj, experts.down_proj)
    )
    shares = ((chosen[..., None] == torch.arange(len(first), device=chosen.device)) * weights[..., None]).sum(1)
    neurons = experts._apply_gate(functional.linear(tokens, first.flatten(0, 1)).unflatten(1, (len(first), -1)))
    return functional.linear((neurons * shares[..., None]).flatten(1), second.transpose(0, 1).flatten(1))
