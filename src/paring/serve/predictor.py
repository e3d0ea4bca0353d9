"""An output folder, ready to answer."""

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from paring.data.columns import as_names
from paring.data.header import FileOptions
from paring.data.parts import Part, kept_columns, read_parts
from paring.data.rows import Rows, one_by_one, text_rows
from paring.data.tables import Table
from paring.errors import InputError
from paring.serve.encoders import open_encoder, run_chunks, run_rows
from paring.serve.encoding import ArrayEncoder, TextEncoder
from paring.serve.folder import open_folder, reading
from paring.serve.generation import Prompt, Sampling, Writer
from paring.serve.images import ImageEncoder
from paring.serve.manifest import MODEL_FILE
from paring.serve.prompts import PromptEncoder, single_texts
from paring.serve.results import Predictions, line_up, with_gaps
from paring.serve.sequences import SequenceEncoder
from paring.serve.session import Session
from paring.serve.tables import FEATURES, TableEncoder, TableInputs
from paring.serve.windows import Windows
from paring.tasks import Embedding, Scoring, task_named
from paring.tasks.task import Task

Columns = str | Sequence[str] | None
_TEXTS_AT_ONCE = 1024


class Predictor:
    """Takes raw inputs: a text, texts, pairs of texts, images, a data frame, arrays, or a file as a `Path`."""

    def __init__(self, folder: Path, threads: int | None) -> None:
        self.manifest = open_folder(folder)
        self.task = task_named(self.manifest.task)(tuple(self.manifest.classes), self.manifest.outputs)
        if self.task.name == Scoring.name:
            self.task = Scoring(self.task.classes, sigmoid=self.manifest.source.sigmoid)
        with reading(folder):
            self.encoder = open_encoder(folder, self.manifest.inputs)
            self.session = Session(folder / MODEL_FILE, threads)
        self._writer = Writer(folder, self.session, self.encoder) if isinstance(self.encoder, PromptEncoder) else None
        self._windows = (
            Windows(self.encoder) if isinstance(self.encoder, TextEncoder) and self.task.reads_offsets else None
        )

    @property
    def embeds_singly(self) -> bool:
        """Whether each text of a pair gets an embedding of its own."""
        is_embedder = self.task.name == Embedding.name
        return is_embedder and isinstance(self.encoder, TextEncoder) and not self.encoder.inputs.pairs

    def with_prompt(self, name: str | None) -> "Predictor":
        """The same model with that one of its saved prompts before each text. None keeps the default."""
        if name is None:
            return self
        if not isinstance(self.encoder, TextEncoder):
            raise InputError(f"--prompt names an embedder's saved prompt, and this folder's task is {self.task.name}.")
        prompted = copy.copy(self)
        prompted.encoder = self.encoder.with_prompt(name)
        return prompted

    def predict(
        self,
        inputs: Any,
        *,
        prompt: str | None = None,
        text_column: Columns = None,
        encoding: str | None = None,
        no_header: bool = False,
    ) -> Any:
        """For each row its label, labels, score, embedding, entities, answer or continuation; or the tensors.

        A row of a file or a data frame that holds no input gets None, or NaN among numbers. `prompt` is the name of
        an embedder's saved prompt.
        """
        prompted = self.with_prompt(prompt)
        task, parts = self._read(inputs, text_column, FileOptions(encoding, no_header))
        masks: list[NDArray[np.bool_]] = []
        answers = [answer for rows in _rows_in(parts, masks) for answer in prompted._answers(rows)]
        return with_gaps(task.predict(np.concatenate(answers)), np.concatenate(masks))

    def outputs(
        self,
        inputs: Any,
        *,
        prompt: str | None = None,
        text_column: Columns = None,
        encoding: str | None = None,
        no_header: bool = False,
    ) -> Any:
        """The model's own output for each row: logits, or the embedding. A language model's are for the next token.

        Outputs for each token are padded to the longest row.
        """
        task, parts = self._read(inputs, text_column, FileOptions(encoding, no_header))
        masks: list[NDArray[np.bool_]] = []
        outputs = self.with_prompt(prompt)._outputs(task, _rows_in(parts, masks))
        return with_gaps(outputs, np.concatenate(masks))

    def columns(
        self,
        inputs: Any,
        *,
        text_column: Columns = None,
        keep_column: Columns = None,
        prompt: str | None = None,
        encoding: str | None = None,
        no_header: bool = False,
    ) -> Iterator[dict[str, NDArray[Any]]]:
        """Results as named columns, a few thousand rows at a time, followed by the input's own `keep_column`s."""
        results = self.with_prompt(prompt).results(inputs, text_column, keep_column, FileOptions(encoding, no_header))
        return map(Predictions.columns, results)

    def results(
        self, inputs: Any, text_column: Columns, keep_column: Columns, options: FileOptions
    ) -> Iterator[Predictions]:
        """What `columns` gives, in the form that tells a blank line from an empty row."""
        task, parts = self._read(inputs, text_column, options, as_names(keep_column))
        return line_up(_read_ahead(parts), partial(self._columns, task))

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

    def _outputs(self, task: Task, parts: Iterator[Rows]) -> Any:
        if writer := self._writer:
            return np.stack([writer.read(writer.tokens(text)) for rows in parts for text in single_texts(rows)])
        if self._windows:
            rows = text_rows(*map(np.concatenate, zip(*(part.inputs.values() for part in parts), strict=True)))
            return task.as_given(self.session(self.encoder(rows).feed(np.arange(len(rows)))))
        return task.as_given(np.concatenate([answer for rows in parts for answer in self._answers(rows)]))

    def _columns(self, task: Task, rows: Rows) -> Iterator[dict[str, NDArray[Any]]]:
        for answers in self._answers(rows):
            if not self._embeds_pairs(rows):
                yield task.columns(answers)
                continue
            sides = enumerate(rows.text_columns or rows.inputs)
            yield {
                f"{text}_{name}": column
                for side, text in sides
                for name, column in task.columns(answers[:, side]).items()
            }

    def _embeds_pairs(self, rows: Rows) -> bool:
        return self.embeds_singly and rows.is_text and len(rows.inputs) == 2

    def _answers(self, rows: Rows) -> Iterator[NDArray[Any]]:
        if self._embeds_pairs(rows):
            embeddings = (run_rows(self.session, self.encoder, one_by_one(some)) for some in _in_chunks(rows))
            return (some.reshape(len(some) // 2, 2, -1) for some in embeddings)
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
        return replace(
            self.task, outputs=replace(self.task.outputs, shapes=tuple(output.shape[1:] for output in outputs))
        )

    def _read(
        self, inputs: Any, text_column: Columns, options: FileOptions, keep: Sequence[str] = ()
    ) -> tuple[Task, Iterator[Part]]:
        """The rows, of which a file's come in parts, and the task for them."""
        if isinstance(self.encoder, TableEncoder):
            table = Table.of(inputs, options=options.expecting(self.encoder.inputs.order, keep))
            parts = _table_parts(self.encoder.inputs, table, keep)
        else:
            parts = read_parts(
                inputs,
                options,
                text_column=text_column,
                usual_columns=self.manifest.text_columns or self.task.usual_columns,
                keep=keep,
                images=isinstance(self.encoder, ImageEncoder),
                arrays=len(self.encoder.inputs) if isinstance(self.encoder, ArrayEncoder) else 1,
            )
        leading = [next(parts)]
        while (rows := leading[-1].rows) is None:
            leading.append(next(parts))
        return self._task_for(rows), chain(leading, parts)


def _table_parts(inputs: TableInputs, table: Table, keep: Sequence[str]) -> Iterator[Part]:
    for chunk, filled, piece in table.pieces():
        rows = None
        for features, _, spelling in inputs.encode(piece) if filled.any() else ():
            rows, inputs = Rows({FEATURES: features}), replace(inputs, spelling=spelling)
        yield Part(rows, filled, chunk.is_blank, kept_columns(chunk.cells, keep, table.origin))


def _rows_in(parts: Iterable[Part], masks: list[NDArray[np.bool_]]) -> Iterator[Rows]:
    """The rows that hold an input. Which those were is added to `masks`."""
    for part in parts:
        masks.append(part.has_input)
        if part.rows is not None:
            yield part.rows


def _read_ahead(parts: Iterator[Part]) -> Iterator[Part]:
    """The next part is read while the model answers this one."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, parts, None)
        while (part := coming.result()) is not None:
            coming = reader.submit(next, parts, None)
            yield part


def _in_chunks(rows: Rows) -> Iterator[Rows]:
    return (rows.take(slice(at, at + _TEXTS_AT_ONCE)) for at in range(0, len(rows), _TEXTS_AT_ONCE))


def load(folder: str | os.PathLike[str], *, threads: int | None = None) -> Predictor:
    """Open an output folder in ONNX Runtime. This imports no torch."""
    return Predictor(Path(folder), threads)
