"""The texts that the parity check runs, and how it reports a difference."""

from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from paring.data.rows import Rows, text_rows
from paring.errors import InputError
from paring.serve.encoding import copy_tokenizer
from paring.sources.rotary import rope_switch
from paring.sources.source import Source

_TOLERANCE = 2e-3  # of the largest output
_LOOKED_AT_ROWS = 100
_SHORT_CHARACTERS = 200
# A text of the model's full length may take too long. It is then as long as this budget allows, within these bounds.
_PARAMETERS_TIMES_TOKENS, _FEWEST_TOKENS, _MOST_TOKENS = 5e10, 640, 4096
_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "local_attention", "attention_window")
_LARGEST_WINDOW, _PAST_A_WINDOW = 8192, 64


def short_texts(rows: Rows) -> Rows:
    """The starts of three real rows: a short one, a usual one and a long one."""
    some = rows.take(slice(_LOOKED_AT_ROWS))
    sizes = np.min([[len(text.strip()) for text in column] for column in some.inputs.values()], 0)
    order = np.argsort(sizes, kind="stable")
    order = order[sizes[order] > 0] if sizes.any() else order
    chosen = some.take(order[[0, len(order) // 2, -1]])
    return text_rows(
        *([text.strip()[:_SHORT_CHARACTERS] or "a" for text in column] for column in chosen.inputs.values())
    )


def long_text(rows: Rows, tokenizer: Tokenizer, tokens: int) -> str:
    """Real texts run together, to about this many tokens. Of pairs, the second ones."""
    counter = copy_tokenizer(tokenizer)
    counter.no_truncation()
    texts = [text[: 20 * tokens] for text in list(rows.inputs.values())[-1][:_LOOKED_AT_ROWS]]
    parts, count = [], 0
    for text in cycle([*texts, "a b c d e f g h"]):
        parts.append(text)
        count += len(counter.encode(text, add_special_tokens=False))
        if count > 2 * tokens or len(parts) > tokens * len(texts):
            break
    whole = " ".join(parts)
    offsets = counter.encode(whole, add_special_tokens=False).offsets
    return whole[: offsets[tokens - 1][1]] if len(offsets) > tokens else whole


def awkward_text(tokenizer: Any) -> str:
    """What tokenizers' settings treat differently."""
    return f"Über\tTWO  Lines\n東京 {' '.join(tokenizer.all_special_tokens[:3])} end."


def checked_length(source: Source, limit: int) -> int:
    """The model's full length; or of a large model with a long one, enough to pass each window and switch."""
    parameters = sum(parameter.numel() for parameter in source.module.parameters())
    affordable = int(np.clip(_PARAMETERS_TIMES_TOKENS / max(parameters, 1), _FEWEST_TOKENS, _MOST_TOKENS))
    sizes = [rope_switch(source.module), *(getattr(source.config, name, None) for name in _WINDOWS)]
    windows = [size for size in sizes if isinstance(size, int) and size < min(limit, _LARGEST_WINDOW + 1)]
    return min(limit, max([affordable, *(size + _PAST_A_WINDOW for size in windows)]))


def gap(given: NDArray[Any], wanted: NDArray[Any], scale: float | None = None) -> str | None:
    """How they differ, in words; None if it is only by float32's rounding. `scale` is the outputs' usual size."""
    if given.shape != wanted.shape:
        return f"its outputs are shaped {wanted.shape}, and Paring's {given.shape}"
    finite = np.isfinite(wanted)
    if (np.isfinite(given) != finite).any():
        return "other outputs are infinite or NaN"
    scale = scale or float(np.abs(wanted[finite]).max(initial=0))
    error = float(np.abs(given[finite] - wanted[finite]).max(initial=0))
    return f"the outputs differ by {error / max(scale, 1e-6):.1%}" if error > _TOLERANCE * scale + 1e-5 else None


def mismatch(source: Source, library: str, difference: str, tokens: int | None = None) -> InputError:
    """`tokens` are those of the long text, if only that one shows the difference."""
    where = f" on a text of {tokens:,} tokens" if tokens else ""
    can_be_shorter = tokens and not source.generates
    fix = "Give a --max-length under the point where the model changes its ways." if can_be_shorter else ""
    return InputError(
        f"Paring doesn't reproduce what {library} gives for {source.origin.name}{where}: {difference}. "
        + (fix or "This model isn't supported as it is.")
    )
