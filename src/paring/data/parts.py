"""The inputs of a prediction, a few thousand at a time, with what it takes for the results to line up with them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from paring.data import columns
from paring.data.chunks import Chunk
from paring.data.files import SUFFIXES, read_every_row, suffix_of
from paring.data.header import FileOptions
from paring.data.images import list_folder, looks_like_image
from paring.data.preview import preview
from paring.data.rows import Rows, as_frame, choose_inputs, empty_column, read_rows, rows_of_table
from paring.errors import InputError

FILE_COLUMN = "file"
_LONGEST_PATH = 255


@dataclass(frozen=True)
class Part:
    """Some of the input's rows. The masks and the `kept` columns have an entry for each."""

    rows: Rows | None  # those that hold an input, if any do
    has_input: NDArray[np.bool_]
    is_blank: NDArray[np.bool_]  # a blank line of a file
    kept: dict[str, NDArray[Any]] = field(default_factory=dict)

    @classmethod
    def whole(cls, rows: Rows) -> "Part":
        return cls(rows, np.ones(len(rows), bool), np.zeros(len(rows), bool))

    def cut(self, start: int, end: int) -> "Part":
        """The masks and kept columns of these rows."""
        kept = {name: cells[start:end] for name, cells in self.kept.items()}
        return Part(None, self.has_input[start:end], self.is_blank[start:end], kept)


def kept_columns(table: pd.DataFrame, names: Sequence[str], origin: str) -> dict[str, NDArray[Any]]:
    found = [columns.require(table, name, "--keep-column", origin) for name in names]
    return {name: columns.cells_of(table[name]) for name in found}


def read_parts(
    data: Any,
    options: FileOptions,
    *,
    text_column: str | Sequence[str] | None = None,
    usual_columns: Sequence[str] = (),
    keep: Sequence[str] = (),
    images: bool = False,
    arrays: int = 1,
) -> Iterator[Part]:
    """All rows of what `read_rows` takes, or one text, pair or image. At least one holds an input."""
    if images and looks_like_image(data):
        data = [data]
    elif isinstance(data, str) and not images:
        data = [_as_text(data)]
    elif isinstance(data, dict) and all(isinstance(value, str) for value in data.values()):
        data = {name: [value] for name, value in data.items()}

    def parts(chunks: Iterable[Chunk], folder: Path, origin: str) -> Iterator[Part]:
        return _parts_of_table(chunks, folder, origin, text_column, usual_columns, keep, images)

    if isinstance(data, str | os.PathLike):
        path = Path(data)
        if images and path.is_dir():
            listed = list_folder(path)
            found = parts([Chunk.of(listed)], path, path.resolve().name)
            files = {FILE_COLUMN: listed["image"].to_numpy(object)}
            return (replace(part, kept=part.kept | files) for part in found)
        options = options.expecting(text_column, usual_columns, keep)
        return parts(read_every_row(path, options), path.parent, path.name)
    if isinstance(data, pd.Series) and data.isna().any() and not images:
        data, text_column = data.to_frame("text"), "text"
    if (frame := as_frame(data)) is not None and len(frame):
        return parts([Chunk.of(frame)], Path(), "the data")
    if keep:
        raise InputError(f"keep_column needs a file or a data frame; got {type(data).__name__}.")
    _refuse_missing(data)
    if frame is not None or not len(rows := read_rows(data, labelled=False, images=images, arrays=arrays)):
        raise InputError("There is nothing to predict: the inputs have no rows.")
    return iter([Part.whole(rows)])


def _as_text(text: str) -> str:
    has_suffix = len(text.encode(errors="replace")) <= _LONGEST_PATH and suffix_of(Path(text)) in SUFFIXES
    if has_suffix and (" " not in text or Path(text).is_file()):
        raise InputError(
            f"A string is a text to answer, and {text!r} looks like the name of a file. "
            f"Give pathlib.Path({text!r}) to read that file, or [{text!r}] to answer the name itself."
        )
    return text


def _refuse_missing(data: Any) -> None:
    is_sequence = isinstance(data, list | tuple) or (isinstance(data, np.ndarray) and data.dtype == object)
    for index, item in enumerate(data if is_sequence else ()):
        if type(item) is not str and pd.api.types.is_scalar(item) and pd.isna(item):
            raise InputError(f"Each row needs an input, and row {index} is missing ({item}). Remove it, or fill it in.")


def _parts_of_table(
    chunks: Iterable[Chunk],
    folder: Path,
    origin: str,
    text_column: str | Sequence[str] | None,
    usual_columns: Sequence[str],
    keep: Sequence[str],
    images: bool,
) -> Iterator[Part]:
    """The first chunk picks the columns. Parts without any input wait for one that has some."""
    chosen: list[str] = []
    waiting: list[Part] | None = []
    start = 0
    for chunk in chunks:
        table = chunk.cells.set_axis(pd.RangeIndex(start, start + len(chunk.cells)))
        start += len(table)
        if not chosen:
            chosen = choose_inputs(table, text_column, usual_columns, None, images, origin)
        has_input = np.logical_or.reduce([table[name].notna().to_numpy() for name in chosen])
        inputs = table if has_input.all() else table[has_input]
        rows = rows_of_table(inputs, chosen, images, folder, origin) if len(inputs) else None
        part = Part(rows, has_input, chunk.is_blank, kept_columns(table, keep, origin))
        could_be_another = len(table) > 1 and table.shape[1] > len(chosen)
        if waiting is None:
            yield part
        elif rows is None or (could_be_another and not columns.hold_anything(inputs, chosen)):
            waiting.append(part)
        else:
            preview(origin, inputs, {"images" if images else "text": chosen})
            yield from [*waiting, part]
            waiting = None
    if waiting:
        raise empty_column(table, chosen, origin)
