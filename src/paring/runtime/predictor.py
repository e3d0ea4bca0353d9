"""An output folder, ready to answer."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from paring.data.rows import Rows, stream_rows, text_rows
from paring.errors import InputError
from paring.runtime.encoders import open_encoder, run_chunks, run_rows
from paring.runtime.encoding import ArrayEncoder, TextEncoder
from paring.runtime.folder import open_folder, reading
from paring.runtime.generation import Prompt, Sampling, Writer
from paring.runtime.images import ImageEncoder
from paring.runtime.manifest import MODEL_FILE
from paring.runtime.prompts import PromptEncoder, single_texts
from paring.runtime.sequences import SequenceEncoder
from paring.runtime.session import Session
from paring.runtime.tables import TableEncoder
from paring.runtime.windows import Windows
from paring.tasks import task_named
from paring.tasks.task import Task

Columns = str | Sequence[str] | None
_TEXTS_AT_ONCE = 1024


class Predictor:
    """Takes raw inputs: a text, texts, pairs of texts, images, a data frame, arrays, or a file as a `Path`."""

    def __init__(self, folder: Path, threads: int | None) -> None:
        self.manifest = open_folder(folder)
        self.task = task_named(self.manifest.task)(tuple(self.manifest.classes), self.manifest.outputs)
        with reading(folder):
            self.encoder = open_encoder(folder, self.manifest.inputs)
            self.session = Session(folder / MODEL_FILE, threads)
        self._writer = Writer(folder, self.session, self.encoder) if isinstance(self.encoder, PromptEncoder) else None
        self._windows = (
            Windows(self.encoder) if isinstance(self.encoder, TextEncoder) and self.task.reads_places else None
        )

    def predict(self, inputs: Any, *, text_column: Columns = None) -> Any:
        """For each row its label, labels, score, embedding, entities, answer or continuation; or the tensors."""
        task, parts = self._read(inputs, text_column)
        return task.predict(np.concatenate([it for rows in parts for it in self._answers(rows)]))

    def outputs(self, inputs: Any, *, text_column: Columns = None) -> Any:
        """The model's own output for each row: logits, or the embedding. A language model's are for the next token.

        Outputs for each token are padded to the longest row.
        """
        task, parts = self._read(inputs, text_column)
        if writer := self._writer:
            return np.stack([writer.read(writer.tokens(text)) for rows in parts for text in single_texts(rows)])
        if self._windows:
            rows = text_rows(*map(np.concatenate, zip(*(it.inputs.values() for it in parts), strict=True)))
            return task.as_given(self.session(self.encoder(rows).feed(np.arange(len(rows)))))
        return task.as_given(np.concatenate([it for rows in parts for it in self._answers(rows)]))

    def columns(self, inputs: Any, *, text_column: Columns = None) -> Iterator[dict[str, NDArray[Any]]]:
        """Results as named columns, a few thousand rows at a time."""
        task, parts = self._read(inputs, text_column)
        return (task.columns(it) for rows in _read_ahead(parts) for it in self._answers(rows))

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
        if isinstance(self.encoder, TableEncoder):
            return iter([self.session(rows.inputs)])
        if isinstance(encoder := self.encoder, SequenceEncoder):
            return (encoder.answers(self.session, some, Sampling.max_new_tokens) for some in _in_chunks(rows))
        if self._writer:
            return (np.array([self.generate(text)], object) for text in single_texts(rows))
        if windows := self._windows:
            run = partial(run_rows, self.task.digesting(self.session), self.encoder)
            return (windows.answer(some, self.task, run) for some in _in_chunks(rows))
        return run_chunks(self.session, self.encoder, rows)

    def _task_for(self, rows: Rows) -> Task:
        """The shapes of several outputs may follow those of the inputs."""
        if not (self.task.outputs and self.task.outputs.shapes[1:]):
            return self.task
        outputs = self.session.all_outputs(self.encoder(rows.take(slice(1))).feed([0]))
        return replace(self.task, outputs=replace(self.task.outputs, shapes=tuple(it.shape[1:] for it in outputs)))

    def _read(self, inputs: Any, text_column: Columns) -> tuple[Task, Iterator[Rows]]:
        """The rows, of which a file's come in parts, and the task for them."""
        if isinstance(self.encoder, TableEncoder):
            return self.task, map(Rows, self.encoder.feeds(inputs))
        images = isinstance(self.encoder, ImageEncoder)
        if isinstance(inputs, dict) and all(isinstance(value, str) for value in inputs.values()):
            inputs = {name: [value] for name, value in inputs.items()}
        parts = stream_rows(
            [inputs] if isinstance(inputs, str) and not images else inputs,
            text_column=text_column,
            usual_columns=self.manifest.text_columns or self.task.usual_columns,
            labelled=False,
            images=images,
            arrays=len(self.encoder.inputs) if isinstance(self.encoder, ArrayEncoder) else 1,
        )
        if not len(first := next(parts)):
            raise InputError("There is nothing to predict: the inputs have no rows.")
        return self._task_for(first), chain([first], parts)


def _read_ahead(parts: Iterator[Rows]) -> Iterator[Rows]:
    """The next part is read while the model answers this one."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, parts, None)
        while (rows := coming.result()) is not None:
            coming = reader.submit(next, parts, None)
            yield rows


def _in_chunks(rows: Rows) -> Iterator[Rows]:
    return (rows.take(slice(at, at + _TEXTS_AT_ONCE)) for at in range(0, len(rows), _TEXTS_AT_ONCE))


def load(folder: str | os.PathLike[str], *, threads: int | None = None) -> Predictor:
    """Open an output folder in ONNX Runtime. This imports no torch."""
    return Predictor(Path(folder), threads)
