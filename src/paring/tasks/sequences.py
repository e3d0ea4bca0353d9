"""A text for each text, from an encoder-decoder model. It is judged while it is led along a given answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from paring.errors import InputError
from paring.tasks.generation import Generation
from paring.tasks.task import FORCED, Array, Head, Metric, mean_of

if TYPE_CHECKING:
    from torch import Tensor

ANSWER_IDS, ANSWER_MASK = "decoder_input_ids", "decoder_attention_mask"


class Sequences(Generation):
    name = "sequence-to-sequence"
    heads = (Head("encoder-decoder", "AutoModelForSeq2SeqLM", "(Generation|Model|Text)$"),)
    has_label_loss = False

    def digest(self, outputs: Array, feed: Mapping[str, Array]) -> Array:
        """As a language model's, and whether each token was the likeliest: then it would give that very answer."""
        ids, mask = feed[ANSWER_IDS], feed[ANSWER_MASK]
        same = ((outputs[:, :-1].argmax(2) == ids[:, 1:]) | (mask[:, 1:] == 0) | feed[FORCED][:, 1:]).all(1)
        return np.column_stack([super().digest(outputs, {"input_ids": ids, "attention_mask": mask}), same])

    def read_labels(self, labels: Array, origin: str) -> Array:
        return np.array([str(label).strip() for label in labels], object)

    def metrics(self) -> list[Metric]:
        return [Metric("exact-match", lambda outputs, _: mean_of(outputs[:, 2]))]

    def uses_labels(self, asked: str | Callable[[Any, Any], float] | None) -> bool:
        """Only if asked: no long answer ever matches, so any model would hold that floor."""
        return asked not in (None, self.agreement().name)

    def own_metric(self, function: Callable[[Any, Any], float], labelled: bool) -> Metric:
        raise InputError(f"The metric for {self.name} must be perplexity or exact-match, not a function.")

    def closeness(self, outputs: Array, original: Array) -> dict[str, float]:
        reproduced = original[:, 2] > 0
        return (
            {"The original's matches kept, %": 100 * float(outputs[reproduced, 2].mean())} if reproduced.any() else {}
        )

    def counted(self, outputs: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        return super().counted(outputs, {"attention_mask": batch[ANSWER_MASK]})
