"""The next token at each place of a text, judged by perplexity."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from paring.errors import InputError
from paring.tasks.task import Array, Head, Metric, Scorer, Task, kl_divergence

if TYPE_CHECKING:
    from torch import Tensor


def _perplexity(outputs: Array, _: Array) -> Scorer:
    return lambda rows: float(np.exp(outputs[rows, 0].sum() / outputs[rows, 1].sum()))


class Generation(Task):
    name = "generation"
    heads = (Head("language-model", "AutoModelForCausalLM", "(ForCausalLM|LMHeadModel)$"),)
    generates = True

    def digest(self, outputs: Array, feed: Mapping[str, Array]) -> Array:
        """For each row, its negative log-likelihood and its number of predicted tokens. Logits are too many to keep."""
        digests = []
        for logits, ids, mask in zip(outputs, feed["input_ids"], feed["attention_mask"], strict=True):
            following = ids[1 : mask.sum()]
            shifted = logits[: len(following)] - logits[: len(following)].max(1, keepdims=True)
            chosen = shifted[np.arange(len(following)), following]
            nll = np.log(np.exp(shifted, out=shifted).sum(1)) - chosen
            digests.append((nll.sum(dtype=np.float64), len(following)))
        return np.array(digests)

    def predict(self, outputs: Array) -> Array:
        return outputs

    def columns(self, outputs: Array) -> dict[str, Array]:
        return {"text": outputs}

    def gaps(self, outputs: Array, original: Array) -> Array:
        return (outputs[:, 0] - original[:, 0]) / np.maximum(outputs[:, 1], 1)

    def in_words(self, outputs: Array) -> list[str]:
        return [f"perplexity {np.exp(row[0] / max(row[1], 1)):.3g}" for row in outputs]

    def read_labels(self, labels: Array, origin: str) -> Array:
        raise InputError(f"A language model is judged on text alone. Remove the label column from {origin}.")

    def metrics(self) -> list[Metric]:
        return []

    def agreement(self) -> Metric:
        return Metric("perplexity", _perplexity, 5.0, relative=True)

    def counted(self, outputs: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        real = batch["attention_mask"][:, -outputs.shape[1] :] != 0
        return outputs.flatten(0, 1) if real.all() else outputs[real]

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return kl_divergence(student, teacher)

    def label_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """`labels` are the tokens themselves, with a negative number for padding."""
        following = labels[:, 1:]
        nll = -outputs[:, :-1].log_softmax(-1).gather(2, following.clamp(min=0)[..., None])[..., 0]
        return nll[following >= 0].mean()
