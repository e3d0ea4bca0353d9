"""A model's answers, lined up with the rows of its input."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paring.data.parts import Part
from paring.data.rows import Rows

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Predictions:
    """The `answers` are for those rows of the `part` that hold an input."""

    answers: Columns
    part: Part

    @property
    def kept(self) -> Columns:
        """The input's own columns. One that is named like a result gets `input_` before its name."""
        return {f"input_{name}" if name in self.answers else name: cells for name, cells in self.part.kept.items()}

    def columns(self) -> Columns:
        return with_gaps(self.answers, self.part.has_input) | self.kept


def line_up(parts: Iterable[Part], answer: Callable[[Rows], Iterator[Columns]]) -> Iterator[Predictions]:
    """Results for every row, as soon as `answer` gives a few."""
    no_answers: Columns = {}
    waiting: list[Part] = []  # rows without an input, before any answer has named the columns
    for part in parts:
        if part.rows is None:
            waiting.append(part)
            continue
        places = np.append(np.flatnonzero(part.has_input), len(part.has_input))
        start = answered = 0
        for answers in answer(part.rows):
            no_answers = {name: column[:0] for name, column in answers.items()}
            yield from (Predictions(no_answers, earlier) for earlier in waiting)
            waiting = []
            answered += len(next(iter(answers.values())))
            end = int(places[answered])
            yield Predictions(answers, part.cut(start, end))
            start = end
    yield from (Predictions(no_answers, last) for last in waiting)


def with_gaps(answers: Any, has_input: NDArray[np.bool_]) -> Any:
    """An array, or a tuple or dict of them, with NaN or None for each row that held no input."""
    if has_input.all():
        return answers
    if isinstance(answers, dict):
        return {name: with_gaps(values, has_input) for name, values in answers.items()}
    if isinstance(answers, tuple):
        return tuple(with_gaps(values, has_input) for values in answers)
    shape = (len(has_input), *answers.shape[1:])
    whole = np.full(shape, np.nan, answers.dtype) if answers.dtype.kind == "f" else np.full(shape, None, object)
    whole[has_input] = answers
    return whole
