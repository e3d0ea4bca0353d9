"""An output folder, ready to answer."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from tokenizers import Tokenizer

from paring.data.rows import Rows, read_rows
from paring.errors import InputError, first_line
from paring.runtime.encoding import ArrayEncoder, Encoder, TextEncoder, TextInputs, run_chunks, run_rows
from paring.runtime.manifest import MODEL_FILE, Manifest, read_manifest
from paring.runtime.session import Session
from paring.tasks import task_named

Columns = str | Sequence[str] | None


class Predictor:
    """Takes raw inputs: a text, texts, pairs of texts, a data frame, arrays, or a file as a `Path`."""

    def __init__(self, folder: Path, threads: int | None) -> None:
        self.manifest = read_manifest(folder)
        self.task = task_named(self.manifest.task)(tuple(self.manifest.classes))
        try:
            self.encoder = open_encoder(folder, self.manifest)
            self.session = Session(folder / MODEL_FILE, threads)
        except Exception as error:  # neither library's errors have a common base
            raise InputError(f"{folder} is damaged: {first_line(error)}. Copy or make it again.") from error

    def predict(self, inputs: Any, *, text_column: Columns = None) -> NDArray[Any]:
        """For each row its label, list of labels, score or embedding."""
        return self.task.predict(self.outputs(inputs, text_column=text_column))

    def outputs(self, inputs: Any, *, text_column: Columns = None) -> NDArray[Any]:
        """The model's own output for each row: logits, or the embedding."""
        return run_rows(self.session, self.encoder, self._rows(inputs, text_column))

    def columns(self, inputs: Any, *, text_column: Columns = None) -> Iterator[dict[str, NDArray[Any]]]:
        """Results as named columns, a few thousand rows at a time."""
        return map(self.task.columns, run_chunks(self.session, self.encoder, self._rows(inputs, text_column)))

    def _rows(self, inputs: Any, text_column: Columns) -> Rows:
        inputs = [inputs] if isinstance(inputs, str) else inputs
        rows = read_rows(inputs, text_column=text_column, usual_columns=self.manifest.text_columns, labelled=False)
        if not len(rows):
            raise InputError("There is nothing to predict: the inputs have no rows.")
        return rows


def open_encoder(folder: Path, manifest: Manifest) -> Encoder:
    if isinstance(manifest.inputs, TextInputs):
        return TextEncoder(Tokenizer.from_file(str(folder / "tokenizer.json")), manifest.inputs)
    return ArrayEncoder(manifest.inputs)


def load(folder: str | os.PathLike[str], *, threads: int | None = None) -> Predictor:
    """Open an output folder in ONNX Runtime. This imports no torch."""
    return Predictor(Path(folder), threads)
