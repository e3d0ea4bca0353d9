"""Splitting rows into training, validation and test sets, with near-duplicates kept on one side."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paring.data.rows import IMAGE_KEY, Rows
from paring.errors import InputError

FEWEST_DATA_ROWS = 50
FEWEST_TEST_ROWS = 20
MOST_GIVEN_ROWS = 20_000
_MOST_TEST_ROWS = 2000
_AMPLE_TEST_ROWS = 300  # which can prove a floor of 1 point; up to half of a small file goes to reach them
_FEWEST_VALIDATION_ROWS, _MOST_VALIDATION_ROWS = 12, 1200
# Hours of training see less text than this, so of a larger file a random sample serves as well.
_MOST_CHARACTERS = 20_000_000
_MOST_IMAGES, USUAL_PIXELS = 10_000, 224 * 224  # of smaller ones, up to ten times as many
# Words, and single characters of the scripts that don't separate words.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W\u0e00-\u0e7f\u3040-\u9fff]+")


@dataclass(frozen=True)
class Split:
    train: Rows
    validation: Rows  # shapes the candidates
    test: Rows  # gives the verdict, and takes no part in anything else
    sampled: int = 0  # the rows of the data that were drawn to be split, if not all
    duplicates: int = 0  # that were left out of the given test rows


def split_rows(
    data: Rows,
    evaluation: Rows | None,
    generator: np.random.Generator,
    running_text: bool = False,
    pixels: int = USUAL_PIXELS,
) -> Split:
    """Rows of `running_text` are joined into passages later. `pixels` are those that the model takes of an image."""
    given: list[set[int]] = []
    duplicates = 0
    if evaluation is not None:
        given = _keys(evaluation)
        evaluation = _without_duplicates(evaluation, given, running_text)
        duplicates = len(given) - len(evaluation)
        if len(evaluation) < FEWEST_TEST_ROWS and not running_text:
            raise InputError(
                f"Too few rows to say anything: the check needs at least {FEWEST_TEST_ROWS} different ones, and "
                f"{evaluation.origin} has {len(evaluation)}. Add some."
            )
    count = len(data)
    data = _sample(data, generator, pixels)
    family, free = _families(_keys(data), given)
    family = _with_groups(data, family, free)
    if (distinct := len(np.unique(family[free]))) < FEWEST_DATA_ROWS:
        besides = f" that aren't also in {evaluation.origin}" if evaluation else ""
        raise InputError(
            f"Too few rows: at least {FEWEST_DATA_ROWS} clearly different ones are needed, and {data.origin} has "
            f"{distinct}{besides}. They need no labels."
        )

    def hold_out(eligible: NDArray[np.bool_], wanted: float) -> Rows:
        """Whole families leave the training rows, and the longest row of each stands for it."""
        drawn = family[generator.permutation(np.flatnonzero(free & eligible))]
        heads = drawn[np.sort(np.unique(drawn, return_index=True)[1])]
        heads = heads[: round(wanted)]
        free[np.isin(family, heads)] = False
        return data.take(heads)

    anywhere = np.ones(len(data), bool)
    if evaluation is None:
        labelled = anywhere if data.labels is None else np.array([label is not None for label in data.labels])
        enough = len(np.unique(family[labelled[family]])) >= FEWEST_TEST_ROWS
        wanted = np.clip(_AMPLE_TEST_ROWS, 0.25 * distinct, 0.5 * distinct)
        evaluation = hold_out(labelled[family] if enough else anywhere, min(wanted, _MOST_TEST_ROWS))
    validation = hold_out(anywhere, np.clip(0.15 * distinct, _FEWEST_VALIDATION_ROWS, _MOST_VALIDATION_ROWS))
    return Split(data.take(free), validation, evaluation, len(data) if len(data) < count else 0, duplicates)


def without_duplicates(rows: Rows, running_text: bool = False) -> Rows:
    """Copies of a row are no new evidence. Texts are copies if they differ only in letter case or punctuation."""
    return _without_duplicates(rows, _keys(rows), running_text)


def _without_duplicates(rows: Rows, keys: list[set[int]], running_text: bool) -> Rows:
    kept: dict[frozenset[int], int] = {}
    for index, row in enumerate(map(frozenset, keys)):
        first = kept.setdefault(row, index)
        if rows.labels is not None and rows.labels[first] is None:
            kept[row] = index
    # Running text repeats short lines by nature, so it stays whole unless most of it is copies.
    if running_text and 2 * sum(map(len, kept)) > sum(map(len, keys)):
        return rows
    return rows if len(kept) == len(rows) else rows.take(np.sort(list(kept.values())))


def to_judge(rows: Rows, generator: np.random.Generator) -> Rows:
    """The rows in random order; of very many, a sample that is ample for any floor."""
    return rows.take(generator.permutation(len(rows))[:MOST_GIVEN_ROWS])


def _sample(rows: Rows, generator: np.random.Generator, pixels: int) -> Rows:
    if rows.is_images:
        most = int(_MOST_IMAGES * np.clip(USUAL_PIXELS / pixels, 1, 10))
        return rows.take(np.sort(generator.permutation(len(rows))[:most]))
    if not rows.is_text:
        return rows
    order = generator.permutation(len(rows))
    sizes = sum(np.fromiter(map(len, column), int) for column in rows.inputs.values())
    fits = np.cumsum(np.minimum(sizes, 20_000)[order]) <= _MOST_CHARACTERS
    return rows.take(np.sort(order[fits]))


def _keys(rows: Rows) -> list[set[int]]:
    """Each row's runs of three words, hashed. A shorter text, or an array, is one key as a whole."""
    if rows.is_images:
        return [picture.fingerprint() for picture in rows.inputs[IMAGE_KEY]]
    if not rows.is_text:
        return [{hash(tuple(part.tobytes() for part in row))} for row in zip(*rows.inputs.values(), strict=True)]
    keys = []
    for row in zip(*rows.inputs.values(), strict=True):
        words = _WORD.findall(" ".join(text[:20_000] for text in row).casefold())
        keys.append(set(map(hash, zip(words, words[1:], words[2:], strict=False))) or {hash(tuple(words) or row)})
    return keys


def _with_groups(rows: Rows, family: NDArray[np.intp], free: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Each group is one family, for which a labelled row stands; unless there are too few groups to split."""
    if rows.groups is None:
        return family
    joined = family.copy()
    heads: dict[str, int] = {}
    members = np.flatnonzero(free & (rows.groups != "")).tolist()
    for index in sorted(members, key=lambda index: rows.labels is None or rows.labels[index] is None):
        joined[index] = heads.setdefault(rows.groups[index], index)
    joined = joined[joined]  # a row in no group follows its twin into one
    return joined if len(np.unique(joined[free])) >= FEWEST_DATA_ROWS else family


def _families(keys: list[set[int]], given: list[set[int]]) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """For each row, the longest row of its family; and whether it is clear of all the `given` rows.

    A row joins the family of a longer one that holds at least half of its runs of words. Runs found in
    many rows are boilerplate, and tie no rows together.
    """
    rows = keys + given
    counts = Counter(key for row in rows for key in row)
    common = min(50, 5 + len(rows) // 200)
    family = np.arange(len(rows))
    owners: dict[int, list[int]] = {}
    twins: dict[int, int] = {}
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
        row = rows[index]
        telling = [key for key in row if counts[key] <= common]
        votes = Counter(owner for key in telling for owner in owners.get(key, ()))
        closest, shared = min(votes.items(), key=lambda vote: (-vote[1], vote[0]), default=(index, 0))
        family[index] = twins.setdefault(hash(frozenset(row)), closest if 2 * shared >= len(row) else index)
        if family[index] == index:
            for key in telling:
                owners.setdefault(key, []).append(index)
    own = family[: len(keys)]
    free = ~np.isin(own, family[len(keys) :])
    return np.where(free, own, np.arange(len(keys))), free
