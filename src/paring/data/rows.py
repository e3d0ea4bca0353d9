"""Whatever the user gives as data, as rows."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from paring.data import columns
from paring.data.files import read_chunks, read_sample
from paring.data.images import list_folder, looks_like_image, pictures
from paring.errors import InputError

TEXT_KEYS = ("text", "text_pair")
IMAGE_KEY = "image"
UNNAMED = ""  # the key of an array that came without a name


@dataclass(frozen=True)
class Rows:
    """Texts under `TEXT_KEYS`, pictures under `IMAGE_KEY`, or numeric arrays by name: one entry for each row."""

    inputs: dict[str, NDArray[Any]]
    labels: NDArray[Any] | None = None
    origin: str = "the data"
    text_columns: tuple[str, ...] = ()
    labels_are_folders: bool = False  # which needn't be classes at all
    sampled_from: int | None = None  # the rows of the file, if only a sample of them was read

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())))

    @property
    def is_text(self) -> bool:
        return TEXT_KEYS[0] in self.inputs and self.inputs[TEXT_KEYS[0]].dtype == object

    @property
    def is_images(self) -> bool:
        return IMAGE_KEY in self.inputs and self.inputs[IMAGE_KEY].dtype == object

    def take(self, chosen: NDArray[Any] | slice) -> "Rows":
        labels = None if self.labels is None else self.labels[chosen]
        inputs = {name: values[chosen] for name, values in self.inputs.items()}
        return replace(self, inputs=inputs, labels=labels)


def text_rows(*texts: Iterable[Any]) -> Rows:
    """Rows from one list of texts, or two for pairs. A missing text is an empty one, and a list is of words."""

    def as_text(cell: Any) -> str:
        if type(cell) is str:
            return cell
        return " ".join(map(str, cell)) if isinstance(cell, list | np.ndarray) else "" if pd.isna(cell) else str(cell)

    listed = (column.tolist() if isinstance(column, pd.Series) else column for column in texts)
    cells = (np.fromiter(map(as_text, column), object) for column in listed)
    return Rows(dict(zip(TEXT_KEYS, cells, strict=False)))


def read_rows(
    data: Any,
    *,
    text_column: str | Sequence[str] | None = None,
    label_column: str | None = None,
    usual_columns: Sequence[str] = (),
    usual_labels: Sequence[str] = (),
    labelled: bool = True,
    images: bool = False,
    arrays: int = 1,
    folder: Path = Path(),
    origin: str = "the data",
) -> Rows:
    """Rows from a path, data frame, Hugging Face dataset, list of texts or pairs, array, dict or loader.

    `usual_columns` are the text columns if the table has them and no others were asked for; likewise `usual_labels`.
    With `images`, the rows are pictures instead of texts, and a path may be a folder of them. In a tuple of arrays,
    the first `arrays` are inputs, and one more is the labels. Of a large file, only a sample is read.
    A data frame may say which `folder` and file it came from.
    """
    listed = False
    if images and looks_like_image(data):
        data = [data]
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        origin, listed = path.resolve().name if path.is_dir() else path.name, images and path.is_dir()
        folder, data = (path, list_folder(path)) if listed else (path.parent, read_sample(path))
    elif hasattr(data, "column_names") and hasattr(data, "to_pandas"):
        data = data.to_pandas()
    elif isinstance(data, Mapping) and any(map(_holds_text, data.values())):
        data = pd.DataFrame(dict(data))
    if not isinstance(data, pd.DataFrame):
        if images and isinstance(data, Sequence | np.ndarray) and len(data) and looks_like_image(data[0]):
            return Rows({IMAGE_KEY: pictures(data, folder, origin)})
        return _from_objects(data, arrays)
    table = data.rename(columns=str)
    label_column = label_column or next((name for name in usual_labels if columns.find(table, name)), None)
    label = columns.pick_label(table, label_column, origin) if labelled else None
    if not text_column and usual_columns and all(columns.find(table, name) for name in usual_columns):
        text_column = usual_columns
    texts = (columns.pick_images if images else columns.pick_texts)(table, text_column, label, origin)
    labels = None
    if label and label not in texts and table[label].notna().any():
        labels = table[label].astype(object).where(table[label].notna(), None).to_numpy()
    if images:
        first = table.index.start if isinstance(table.index, pd.RangeIndex) else 0
        inputs = {IMAGE_KEY: pictures(table[texts[0]], folder, origin, first)}
    else:
        inputs = text_rows(*(table[name] for name in texts)).inputs
    return Rows(inputs, labels, origin, tuple(texts), listed, data.attrs.get("sampled_from"))


def stream_rows(data: Any, **reading: Any) -> Iterator[Rows]:
    """All of the rows, as `read_rows` takes them. A file's come in chunks, and the first of those picks the columns."""
    is_file = isinstance(data, str | os.PathLike) and not Path(data).is_dir()
    if not is_file or (reading.get("images") and looks_like_image(data)):
        yield read_rows(data, **reading)
        return
    path, start = Path(data), 0
    for chunk in read_chunks(path):
        numbered = chunk.set_axis(pd.RangeIndex(start, start := start + len(chunk)))
        yield (rows := read_rows(numbered, **reading, folder=path.parent, origin=path.name))
        reading["text_column"] = rows.text_columns


def _holds_text(values: Any) -> bool:
    return isinstance(values, Iterable) and isinstance(next(iter(values), None), str)


def _from_objects(data: Any, arrays: int) -> Rows:
    if not isinstance(data, Iterable):
        raise InputError(f"Data must be a path, texts, a data frame, arrays or a loader; got {type(data).__name__}.")
    if isinstance(data, Mapping) or (hasattr(data, "shape") and not _holds_text(data)):
        return _from_batches([data], arrays)
    if isinstance(data, tuple) and data and all(hasattr(it, "shape") or isinstance(it, tuple | Mapping) for it in data):
        return (
            _from_batches([data], arrays) if not _holds_text(data[0]) or isinstance(data[0], Mapping) else _pairs(data)
        )
    items = list(data)
    if not items or isinstance(items[0], str):
        return text_rows(items)
    if _holds_text(items[0]) and not isinstance(items[0], Mapping):
        return _pairs(items)
    # A list holds examples; anything else that can be iterated is a loader, and yields batches.
    return _from_batches([np.stack([_array(item) for item in items])] if isinstance(data, list) else items, arrays)


def _pairs(items: Sequence[Any]) -> Rows:
    if odd := [index for index, item in enumerate(items) if len(item) != 2 or isinstance(item, str)]:
        raise InputError(f"Each pair must hold two texts; row {odd[0]} doesn't.")
    return text_rows(*zip(*items, strict=True))


def _named(batch: Any, arrays: int) -> dict[str, Any]:
    """Arrays that came in a tuple are named by their places."""
    items = list(batch) if isinstance(batch, tuple | list) else [batch]
    nested = isinstance(items[0], Mapping | tuple | list)
    labels = {"labels": items.pop()} if len(items) > (1 if nested else arrays) else {}
    if isinstance(items[0], Mapping):
        return dict(items[0]) | labels
    items = list(items[0]) if nested else items
    return ({str(place): item for place, item in enumerate(items)} if items[1:] else {UNNAMED: items[0]}) | labels


def _from_batches(batches: list[Any], arrays: int) -> Rows:
    """Each batch is an array, a tuple or dict of them, or (inputs, labels)."""
    named = [_named(batch, arrays) for batch in batches]
    joined = {name: _join([_array(batch[name]) for batch in named], name, named[0]) for name in named[0]}
    labels = joined.pop("labels", joined.pop("label", None))
    if len({len(values) for values in joined.values()}) != 1:
        raise InputError(f"All inputs need the same number of rows; got {[len(v) for v in joined.values()]}.")
    for name, values in joined.items():
        if values.dtype.kind not in "biuf":
            raise InputError(f"Input {name!r} must hold numbers; got {values.dtype}.")
        if (bad := np.argwhere(~np.isfinite(values))).size:
            raise InputError(f"Row {bad[0][0]} of the data holds NaN or infinity. Repair or remove it.")
    return Rows(joined, labels)


def _array(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    array = np.asarray(values)
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def _join(parts: list[NDArray[Any]], name: str, batch: Mapping[str, Any]) -> NDArray[Any]:
    if len({part.shape[1:] for part in parts}) > 1:
        if "attention_mask" not in batch or parts[0].ndim != 2:
            raise InputError(f"Batches of input {name!r} differ in shape, and have no attention_mask to pad by.")
        longest = max(part.shape[1] for part in parts)
        parts = [np.pad(part, ((0, 0), (0, longest - part.shape[1]))) for part in parts]
    return np.concatenate(parts)
