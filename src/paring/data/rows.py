"""Whatever the user gives as data, as rows."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from paring.data import columns, limits
from paring.data.files import read_sample
from paring.data.header import FileOptions
from paring.data.images import list_folder, looks_like_image, pictures
from paring.data.preview import preview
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
    groups: NDArray[Any] | None = None  # the name of each row's group, such as its customer; empty where it has none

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
        groups = None if self.groups is None else self.groups[chosen]
        return replace(self, inputs=inputs, labels=labels, groups=groups)


def text_rows(*texts: Iterable[Any]) -> Rows:
    """Rows from one list of texts, or two for pairs. A missing text is an empty one, and a list is of words."""

    def as_text(cell: Any) -> str:
        if type(cell) is str:
            return cell
        return " ".join(map(str, cell)) if isinstance(cell, list | np.ndarray) else "" if pd.isna(cell) else str(cell)

    def as_texts(column: Iterable[Any]) -> NDArray[Any]:
        cells = np.asarray(column.array, object).tolist() if isinstance(column, pd.Series) else list(column)
        return np.fromiter(cells if set(map(type, cells)) == {str} else map(as_text, cells), object, len(cells))

    return Rows(dict(zip(TEXT_KEYS, map(as_texts, texts), strict=False)))


def one_by_one(rows: Rows) -> Rows:
    """Each text of a pair as a row of its own, for a model that takes single texts. A pair's label is of neither."""
    if not rows.is_text or len(rows.inputs) == 1:
        return rows
    return replace(rows, inputs={TEXT_KEYS[0]: np.stack(list(rows.inputs.values()), 1).ravel()}, labels=None)


def read_rows(
    data: Any,
    *,
    text_column: str | Sequence[str] | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    no_header: bool = False,
    usual_columns: Sequence[str] = (),
    usual_labels: Sequence[str] = (),
    labelled: bool = True,
    images: bool = False,
    arrays: int = 1,
) -> Rows:
    """Rows from a path, data frame, Hugging Face dataset, list of texts or pairs, array, dict or loader.

    `usual_columns` are the text columns if the table has them and no others were asked for; likewise `usual_labels`.
    With `images`, the rows are pictures instead of texts, and a path may be a folder of them. In a tuple of arrays,
    the first `arrays` are inputs, and one more is the labels. Of a large file, only a sample is read.
    """
    folder, origin, listed, options = Path(), "the data", False, FileOptions()
    if images and looks_like_image(data):
        data = [data]
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        if listed := images and path.is_dir():
            folder, origin, data = path, path.resolve().name, list_folder(path)
        else:
            options = FileOptions(encoding, no_header).expecting(text_column, label_column, usual_columns, usual_labels)
            folder, origin, data = path.parent, path.name, read_sample(path, options)
    if (table := as_frame(data)) is None:
        if images and isinstance(data, Sequence | np.ndarray) and len(data) and looks_like_image(data[0]):
            return Rows({IMAGE_KEY: pictures(enumerate(data), folder, origin)})
        rows = _from_objects(data, arrays)
        return _checked(rows, range(len(rows)), origin) if rows.is_text else rows
    label_column = label_column or next((name for name in usual_labels if columns.find(table, name)), None)
    label = columns.pick_label(table, label_column, origin) if labelled else None
    chosen = choose_inputs(table, text_column, usual_columns, label, images, origin)
    if len(table) and not columns.hold_anything(table, chosen):
        raise empty_column(table, chosen, origin)
    if labelled and options.no_header and not label:
        label = columns.pick_unnamed_label(table, chosen)
    roles, labels = {"images" if images else "text": chosen}, None
    if label and label not in chosen and table[label].notna().any():
        roles["labels"] = [label]
        labels = columns.cells_of(table[label])
    elif labelled:
        roles["labels"] = []
    rows = rows_of_table(table.reset_index(drop=True), chosen, images, folder, origin)
    preview(origin, table, roles)
    return replace(rows, labels=labels, labels_are_folders=listed, sampled_from=table.attrs.get("sampled_from"))


def as_frame(data: Any) -> pd.DataFrame | None:
    """A data frame, a Hugging Face dataset or a dict of texts, with its columns named by strings."""
    if hasattr(data, "column_names") and hasattr(data, "to_pandas"):
        data = data.to_pandas()
    elif isinstance(data, Mapping) and any(map(_holds_text, data.values())):
        data = pd.DataFrame(dict(data))
    return data.rename(columns=str) if isinstance(data, pd.DataFrame) else None


def choose_inputs(
    table: pd.DataFrame,
    asked: str | Sequence[str] | None,
    usual: Sequence[str],
    label: str | None,
    images: bool,
    origin: str,
) -> list[str]:
    """The columns that the model reads. Another file's columns without a name say nothing of this one's."""
    if not asked and usual and all(columns.find(table, name) and not columns.is_unnamed(name) for name in usual):
        asked = usual
    return (columns.pick_images if images else columns.pick_texts)(table, asked, label, origin)


def empty_column(table: pd.DataFrame, chosen: list[str], origin: str) -> InputError:
    return InputError(
        f"The column {chosen[0]!r} of {origin} is empty. Choose among {columns.listed(table)} with --text-column."
    )


def rows_of_table(table: pd.DataFrame, chosen: list[str], images: bool, folder: Path, origin: str) -> Rows:
    """The table's index numbers its rows, from 0. Paths of images are relative to `folder`."""
    if images:
        found = pictures(zip(table.index.tolist(), table[chosen[0]], strict=True), folder, origin)
        return Rows({IMAGE_KEY: found}, origin=origin, text_columns=tuple(chosen))
    for name in chosen:
        first = next(iter(table[name].head(100).dropna()), None)
        inner = first[0] if isinstance(first, list | np.ndarray) and len(first) else first
        if isinstance(inner, Mapping | bytes | bytearray):
            raise InputError(
                f"The column {name!r} of {origin} holds {str(first)[:40]!r}, which is no text. "
                f"Choose among {columns.listed(table)} with --text-column."
            )
    rows = replace(text_rows(*(table[name] for name in chosen)), origin=origin, text_columns=tuple(chosen))
    return _checked(rows, table.index + 1, origin)


def _checked(rows: Rows, numbers: Any, origin: str) -> Rows:
    """Refuse the texts that a tokenizer would fail on. `numbers` are those of the rows, for a message."""
    for column in rows.inputs.values():
        texts = column.tolist()
        if (length := max(map(len, texts), default=0)) > limits.LONGEST_TEXT:
            row = numbers[list(map(len, texts)).index(length)]
            raise InputError(
                f"Row {row:,} of {origin} has a text of {length:,} characters, over the limit of "
                f"{limits.LONGEST_TEXT:,}. Split it into several rows."
            )
        try:
            for text in filterfalse(str.isascii, texts):
                text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"Row {numbers[texts.index(error.object)]:,} of {origin} holds {error.object[error.start]!a}, half of "
                "an emoji or another character. Remove that half."
            ) from error
    return rows


def _holds_text(values: Any) -> bool:
    """Whether the first value that isn't missing is a text."""
    if not isinstance(values, Iterable):
        return False
    present = (value for value in values if value is not None and value is not pd.NA and value is not np.nan)
    return isinstance(next(present, None), str)


def _from_objects(data: Any, arrays: int) -> Rows:
    if not isinstance(data, Iterable):
        raise InputError(f"Data must be a path, texts, a data frame, arrays or a loader; got {type(data).__name__}.")
    if isinstance(data, Mapping) or (hasattr(data, "shape") and not _holds_text(data)):
        return _from_batches([data], arrays)
    if (
        isinstance(data, tuple)
        and data
        and all(hasattr(part, "shape") or isinstance(part, tuple | Mapping) for part in data)
    ):
        return (
            _from_batches([data], arrays) if not _holds_text(data[0]) or isinstance(data[0], Mapping) else _pairs(data)
        )
    items = list(data)
    if not items or _holds_text(items):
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
