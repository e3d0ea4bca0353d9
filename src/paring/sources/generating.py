"""What a model's `generation_config.json` says, as far as Paring applies it; and the names of the rest."""

from dataclasses import fields
from typing import Any

import numpy as np

from paring.errors import InputError
from paring.serve.logit_rules import LogitRules

APPLIED = (*(rule.name for rule in fields(LogitRules)), "decoder_start_token_id", "bos_token_id", "pad_token_id")
_WITHOUT_EFFECT = (  # on the text
    *("_from_model_config", "_commit_hash", "transformers_version", "use_cache", "cache_implementation"),
    *("cache_config", "max_cache_len", "compile_config", "disable_compile", "prefill_chunk_size", "low_memory"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("renormalize_logits", "remove_invalid_values"),
)
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "length_penalty": 1, "temperature": 1, "top_p": 1}


def read_rules(settings: Any) -> LogitRules:
    given: dict[str, Any] = {rule.name: getattr(settings, rule.name, None) for rule in fields(LogitRules)}
    given = {name: value for name, value in given.items() if value is not None}
    for name in ("eos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"):
        given[name] = np.atleast_1d(given.get(name, [])).tolist()
    return LogitRules(**given)


def start_id(settings: Any) -> int:
    """The token that opens an encoder-decoder model's answer."""
    for token in (settings.decoder_start_token_id, settings.bos_token_id):
        if token is not None:
            return int(token)
    raise InputError("An encoder-decoder model needs a decoder_start_token_id in its configuration. Set one.")


def unapplied_note(settings: Any) -> str | None:
    """A line for the report."""
    unapplied = [
        f"{name}={value}"
        for name, value in settings.to_diff_dict().items()
        if name not in (*APPLIED, *_WITHOUT_EFFECT) and value and value != _NEUTRAL.get(name)
    ]
    if not unapplied:
        return None
    return f"These generation settings of the original aren't applied: {', '.join(sorted(unapplied))}."
