"""Picking a table's text, image and label columns."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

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
_WORDS_NAME = "tokens"
USUAL_NAMES = frozenset(
    {*_TEXT_NAMES, *_LABEL_NAMES, *(name for pair in _PAIR_NAMES for name in pair), _WORDS_NAME, "id", "image", "file"}
)
_UNNAMED = re.compile(r"column \d+")
# A name of several words for a file's only column has one of these, as in "Customer review". A first text rarely has.
_WORD_OF_A_NAME = re.compile(
    r"\b(?:text|sentence|review|comment|message|feedback|title|headline|subject|body|content|description|summary|"
    r"question|answer|response|query|prompt|tweet|post|note|name|input|utterance|document)s?\b",
    re.IGNORECASE,
)


def unnamed_column(place: int) -> str:
    return f"column {place + 1}"


def is_unnamed(name: str) -> bool:
    return bool(_UNNAMED.fullmatch(name))


def as_names(asked: str | Sequence[str] | None) -> list[str]:
    return [asked] if isinstance(asked, str) else [str(name) for name in asked or ()]


def pick_texts(table: pd.DataFrame, asked: str | Sequence[str] | None, label: str | None, origin: str) -> list[str]:
    """One column, or two for pairs."""
    if asked:
        names = as_names(asked)
        if len(names) > 2:
            raise InputError(f"--text-column is given once, or twice for pairs; got {', '.join(names)}.")
        return [require(table, name, "--text-column", origin) for name in names]
    for known in [*_PAIR_NAMES, *((name,) for name in _TEXT_NAMES)]:
        found = [column for name in known if (column := find(table, name))]
        if len(found) == len(known):
            return found
    if (words := find(table, _WORDS_NAME)) and _holds_words(table[words]):
        return [words]
    is_alone = table.shape[1] == 1
    prose = [column for column in table.columns if column != label and _is_prose(table[column], is_alone)]
    if len(prose) != 1:
        raise InputError(
            f"{origin} has {'several columns' if prose else 'no column'} of text among {listed(table)}. "
            "Choose one with --text-column, or give it twice for pairs."
        )
    if _reads_like_a_text(prose[0], is_alone):
        raise InputError(
            f"{origin} seems to have no header: it starts with {prose[0][:40]!r}. Give --no-header, remove that "
            "line if it is a title, or name the column with --text-column."
        )
    return prose


def pick_images(table: pd.DataFrame, asked: str | Sequence[str] | None, label: str | None, origin: str) -> list[str]:
    """One column of paths or bytes."""
    if asked:
        return [require(table, as_names(asked)[0], "--image-column", origin)]
    found = [name for name in table.columns if name != label and any(map(looks_like_image, table[name].head(500)))]
    # A table that holds the images often names their files too.
    found = [name for name in found if not isinstance(table[name].dropna().iloc[0], str)] or found
    if len(found) != 1:
        raise InputError(
            f"The model takes images, and {origin} has {'several columns' if found else 'no column'} of image files "
            f"or bytes among {listed(table)}. Choose one with --image-column."
        )
    if looks_like_image(found[0]):
        raise InputError(
            f"{origin} seems to have no header: it starts with {found[0][:40]!r}. Give --no-header, or add one."
        )
    return found


def pick_label(table: pd.DataFrame, asked: str | None, origin: str) -> str | None:
    if asked:
        return require(table, asked, "--label-column", origin)
    found = [column for name in _LABEL_NAMES if (column := find(table, name))]
    if len(found) > 1 and found[0].casefold() != "label":
        raise InputError(f"{origin} has several possible label columns: {', '.join(found)}. Use --label-column.")
    return found[0] if found else None


def pick_unnamed_label(table: pd.DataFrame, inputs: list[str]) -> str | None:
    """In a file without a header, the one column beside the inputs whose values repeat."""
    others = {name: table[name].dropna().astype(str) for name in table.columns if name not in inputs}
    repeating = [name for name, cells in others.items() if 0 < cells.nunique() <= len(cells) / 2]
    return repeating[0] if len(repeating) == 1 else None


def cells_of(column: pd.Series) -> NDArray[Any]:
    """With None for each missing one."""
    return column.astype(object).where(column.notna(), None).to_numpy()


def hold_anything(table: pd.DataFrame, names: list[str]) -> bool:
    """Whether any cell of these columns is more than spaces."""
    return any(not isinstance(cell, str) or cell.strip() for name in names for cell in table[name].dropna())


def find(table: pd.DataFrame, name: str) -> str | None:
    """The column with this name, in any letter case. A column without a name answers to its number, from 1."""
    if name in table.columns:
        return name
    if name.isdecimal() and (unnamed := unnamed_column(int(name) - 1)) in table.columns:
        return unnamed
    return next((column for column in table.columns if column.strip().casefold() == name.strip().casefold()), None)


def require(table: pd.DataFrame, name: str, option: str, origin: str) -> str:
    if (column := find(table, name)) is None:
        raise InputError(f"{origin} has no column {name!r}; it has {listed(table)}. Choose one with {option}.")
    return column


def listed(table: pd.DataFrame) -> str:
    return ", ".join(repr(column[:40]) for column in table.columns[:20])


def _holds_words(column: pd.Series) -> bool:
    """A list of words in each cell, or words between spaces; not their count."""
    return any(isinstance(cell, list | np.ndarray) or " " in str(cell) for cell in column.dropna().head(500))


def _is_prose(column: pd.Series, is_alone: bool) -> bool:
    """Mostly different values, with letters, of several words or in a script without spaces.

    A table's only column needs just the letters.
    """
    sample = [value for value in column.dropna().head(500) if isinstance(value, str)]
    lettered = [value for value in sample if any(map(str.isalpha, value))]
    if is_alone:
        return len(lettered) > len(sample) / 2
    wordy = sum(" " in value.strip() or not value.isascii() for value in lettered)
    return wordy > len(sample) / 2 and len(set(sample)) > len(sample) / 4


def _reads_like_a_text(name: str, is_alone: bool) -> bool:
    words = name.split()
    if len(words) > 3:
        return True
    is_sentence = len(words) > 1 or name.endswith((".", "!", "\u3002")) or (len(name) > 5 and name[0] >= "\u3040")
    return is_alone and is_sentence and not is_unnamed(name) and not _WORD_OF_A_NAME.search(name)
