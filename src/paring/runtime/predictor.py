"""An output folder, ready to answer."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from paring.data.rows import Rows, read_rows
from paring.errors import InputError, first_line
from paring.runtime.encoders import open_encoder, run_chunks, run_rows
from paring.runtime.generation import Prompt, Sampling, Writer
from paring.runtime.images import ImageEncoder
from paring.runtime.manifest import MODEL_FILE, read_manifest
from paring.runtime.prompts import PromptEncoder, single_texts
from paring.runtime.session import Session
from paring.tasks import task_named

Columns = str | Sequence[str] | None


class Predictor:
    """Takes raw inputs: a text, texts, pairs of texts, images, a data frame, arrays, or a file as a `Path`."""

    def __init__(self, folder: Path, threads: int | None) -> None:
        self.manifest = read_manifest(folder)
        self.task = task_named(self.manifest.task)(tuple(self.manifest.classes))
        try:
            self.encoder = open_encoder(folder, self.manifest.inputs)
            self.session = Session(folder / MODEL_FILE, threads)
        except Exception as error:  # neither library's errors have a common base
            raise InputError(f"{folder} is damaged: {first_line(error)}. Copy or make it again.") from error
        self._writer = Writer(folder, self.session, self.encoder) if isinstance(self.encoder, PromptEncoder) else None

    def predict(self, inputs: Any, *, text_column: Columns = None) -> NDArray[Any]:
        """For each row its label, list of labels, score, embedding or continuation."""
        return np.concatenate(list(map(self.task.predict, self._answers(self._rows(inputs, text_column)))))

    def outputs(self, inputs: Any, *, text_column: Columns = None) -> NDArray[Any]:
        """The model's own output for each row: logits, or the embedding. A language model's are for the next token."""
        rows = self._rows(inputs, text_column)
        if writer := self._writer:
            return np.stack([writer.read(writer.tokens(text)) for text in single_texts(rows)])
        return run_rows(self.session, self.encoder, rows)

    def columns(self, inputs: Any, *, text_column: Columns = None) -> Iterator[dict[str, NDArray[Any]]]:
        """Results as named columns, a few thousand rows at a time."""
        return map(self.task.columns, self._answers(self._rows(inputs, text_column)))

    @overload
    def generate(self, prompt: Prompt, *, stream: Literal[False] = False, **sampling: Any) -> str: ...
    @overload
    def generate(self, prompt: Prompt, *, stream: Literal[True], **sampling: Any) -> Iterator[str]: ...
    def generate(  # type: ignore[misc]
        self,
        prompt: Prompt,
        *,
        stream: bool = False,
        max_new_tokens: int = Sampling.max_new_tokens,
        temperature: float = Sampling.temperature,
        top_p: float = Sampling.top_p,
        seed: int | None = Sampling.seed,
    ) -> str | Iterator[str]:
        """Continue a text, or answer a list of messages through the chat template. `stream` yields it in pieces."""
        if self._writer is None:
            raise InputError(f"Only a language model generates, and this folder's task is {self.task.name}.")
        sampling = Sampling(max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, seed=seed)
        pieces = self._writer.write(self._writer.tokens(prompt), sampling)
        return pieces if stream else "".join(pieces)

    def _answers(self, rows: Rows) -> Iterator[NDArray[Any]]:
        if self._writer:
            return (np.array([self.generate(text)], object) for text in single_texts(rows))
        return run_chunks(self.session, self.encoder, rows)

    def _rows(self, inputs: Any, text_column: Columns) -> Rows:
        images = isinstance(self.encoder, ImageEncoder)
        rows = read_rows(
            [inputs] if isinstance(inputs, str) and not images else inputs,
            text_column=text_column,
            usual_columns=self.manifest.text_columns,
            labelled=False,
            images=images,
        )
        if not len(rows):
            raise InputError("There is nothing to predict: the inputs have no rows.")
        return rows


def load(folder: str | os.PathLike[str], *, threads: int | None = None) -> Predictor:
    """Open an output folder in ONNX Runtime. This imports no torch."""
    return Predictor(Path(folder), threads)
