"""LongRoPE in a form that can be captured. transformers overwrites a buffer when a text passes the switch."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


class LongRope(nn.Module):
    """One set of frequencies for texts of up to `switch` tokens, and another for longer ones."""

    def __init__(self, rotary: Any) -> None:
        super().__init__()
        self.switch: int = rotary.config.rope_parameters["original_max_position_embeddings"]
        self.short, self.long = (_fixed_at(rotary, length) for length in (self.switch, self.switch + 1))

    def forward(self, hidden_states: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        """The cosines and the sines, each (rows, length, size)."""
        is_long = position_ids.amax(1)[:, None, None] >= self.switch
        both = zip(self.long(hidden_states, position_ids), self.short(hidden_states, position_ids), strict=True)
        return tuple(torch.where(is_long, long, short) for long, short in both)


def _fixed_at(rotary: Any, length: int) -> nn.Module:
    fixed = copy.deepcopy(rotary)
    fixed.rope_type = "default"
    fixed.inv_freq = ROPE_INIT_FUNCTIONS["longrope"](rotary.config, seq_len=length)[0]
    return fixed


def replace_long_rope(model: nn.Module) -> None:
    for path, module in list(model.named_modules()):
        if getattr(module, "rope_type", None) == "longrope":
            model.set_submodule(path, LongRope(module))


def rope_switch(model: nn.Module) -> int | None:
    return next((module.switch for module in model.modules() if isinstance(module, LongRope)), None)
