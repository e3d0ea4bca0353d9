"""Picking a table's text, image and label columns."""

from collections.abc import Sequence

import pandas as pd

from paring.data.images import looks_like_image
from paring.errors import InputError

_PAIR_NAMES = [
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("query", "passage"),
    ("query", "document"),
]
_TEXT_NAMES = ["text", "sentence"]
_LABEL_NAMES = ["label", "labels", "target", "class", "category", "intent", "sentiment", "score"]


def pick_texts(table: pd.DataFrame, asked: str | Sequence[str] | None, label: str | None, origin: str) -> list[str]:
    """One column, or two for pairs."""
    if asked:
        names = [asked] if isinstance(asked, str) else list(asked)
        if len(names) > 2:
            raise InputError(f"--text-column is given once, or twice for pairs; got {', '.join(names)}.")
        return [require(table, name, "--text-column", origin) for name in names]
    for known in [*_PAIR_NAMES, *((name,) for name in _TEXT_NAMES)]:
        found = [column for name in known if (column := find(table, name))]
        if len(found) == len(known):
            return found
    prose = [column for column in table.columns if column != label and _is_prose(table[column])]
    if len(prose) != 1:
        raise InputError(
            f"{origin} has {'several columns' if prose else 'no column'} of text among {_listed(table)}. "
            "Choose one with --text-column, or give it twice for pairs."
        )
    if len(prose[0].split()) > 3:
        raise InputError(
            f"{origin} seems to have no header: it starts with {prose[0][:40]!r}. Add one, such as 'text'."
        )
    return prose


def pick_images(table: pd.DataFrame, asked: str | Sequence[str] | None, label: str | None, origin: str) -> list[str]:
    """One column of paths or bytes."""
    if asked:
        return [require(table, asked if isinstance(asked, str) else asked[0], "--image-column", origin)]
    found = [name for name in table.columns if name != label and any(map(looks_like_image, table[name].head(500)))]
    # A table that holds the images often names their files too.
    found = [name for name in found if not isinstance(table[name].dropna().iloc[0], str)] or found
    if len(found) != 1:
        raise InputError(
            f"The model takes images, and {origin} has {'several columns' if found else 'no column'} of image files "
            f"or bytes among {_listed(table)}. Choose one with --image-column."
        )
    if looks_like_image(found[0]):
        raise InputError(
            f"{origin} seems to have no header: it starts with {found[0][:40]!r}. Add one, such as 'file'."
        )
    return found


def pick_label(table: pd.DataFrame, asked: str | None, origin: str) -> str | None:
    if asked:
        return require(table, asked, "--label-column", origin)
    found = [column for name in _LABEL_NAMES if (column := find(table, name))]
    if len(found) > 1 and found[0].casefold() != "label":
        raise InputError(f"{origin} has several possible label columns: {', '.join(found)}. Use --label-column.")
    return found[0] if found else None


def find(table: pd.DataFrame, name: str) -> str | None:
    """The column with this name, in any letter case."""
    if name in table.columns:
        return name
    return next((column for column in table.columns if column.strip().casefold() == name.strip().casefold()), None)


def require(table: pd.DataFrame, name: str, option: str, origin: str) -> str:
    if (column := find(table, name)) is None:
        raise InputError(f"{origin} has no column {name!r}; it has {_listed(table)}. Choose one with {option}.")
    return column


def _listed(table: pd.DataFrame) -> str:
    return ", ".join(repr(column[:40]) for column in table.columns[:20])


def _is_prose(column: pd.Series) -> bool:
    """Mostly different values, with letters, of several words or in a script without spaces."""
    sample = [value for value in column.dropna().head(500) if isinstance(value, str)]
    wordy = sum(any(map(str.isalpha, value)) and (" " in value.strip() or not value.isascii()) for value in sample)
    return wordy > len(sample) / 2 and len(set(sample)) > len(sample) / 4
