"""Before any long work: whether the test rows can tell a good candidate from a bad one."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paring.data.rows import Rows
from paring.errors import InputError
from paring.evaluation.chance import fitting_order, lead_over_chance
from paring.evaluation.verdict import Judge
from paring.options import CompressOptions, Options
from paring.tasks import Generation
from paring.tasks.task import Array, Metric, Task, all_finite

_CLEAR_LEAD, _SOME_LEAD = 3.0, 2.0  # over chance, in standard deviations
_FEWEST_ROWS_TO_BLAME = 50  # with fewer, a sound model can look like chance
_FEWEST_OTHER_LABELS = 5
_MOST_LISTED = 12
# A number with a short prefix, a hash or a UUID.
_IDENTIFIER = re.compile(r"[a-z]{0,10}[-_#:/ ]?\d[-_./\d]*|(?=.*\d)[-\da-f]{8,}", re.IGNORECASE)
_IDENTIFIER_SHARE = 0.9


def make_judge(
    task: Task, metric: Metric, floor: float, original: Array, labels: Array | None, rows: Rows, options: Options
) -> Judge:
    """The judge of a run, from the `original` outputs for the first of the test `rows`, or for all.

    Labels that don't fit the model are refused. So are rows that can give no verdict, if the run chooses by
    it; in any other run, each verdict is at best inconclusive, and says why.
    """
    if not all_finite(original):
        raise InputError(f"The original model gives NaN or infinity on rows of {rows.origin}. Repair it or them.")
    if labels is not None:
        labels = labels[: len(original)]
        if not _retrains_original(options):
            require_class_order(task, original, labels, rows.origin)
        if options.metric is None:
            metric = task.default_metric(original, labels)
    judge = Judge(task, metric, floor, original, labels)
    too_few = _too_few_rows(judge, rows, options.is_strict)
    if too_few and len(original) < _FEWEST_ROWS_TO_BLAME:
        doubt: str | None = too_few
    else:
        doubt = _uninformative(judge, rows, options) or too_few
    if doubt and isinstance(options, CompressOptions):
        raise InputError(f"No verdict is possible, and compress chooses by it. {doubt}")
    return replace(judge, doubt=doubt) if doubt else judge


def require_class_order(task: Task, outputs: Array, labels: Array, origin: str) -> None:
    """Refuses labels that fit the model's classes in another order."""
    confusion = task.confusion(outputs, labels)
    if confusion is None or (order := fitting_order(confusion)) is None:
        return
    names = task.classes
    meanings = [
        f"{names[number]!r} means {names[answer]!r}"
        for number, answer in enumerate(order)
        if answer != number and confusion[number].any()
    ]
    raise InputError(
        f"The labels in {origin} seem swapped: they fit the model's classes in the order "
        f"{_listed([names[answer] for answer in order])}, and not {_listed(names)}. So {_listed(meanings)}. "
        "Correct them, or write each label as the name of the model's class."
    )


def _retrains_original(options: Options) -> bool:
    """Such a run may start from a model that doesn't know the labels yet."""
    return options.needs_labels in ("--fine-tune", "--online")


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items[:_MOST_LISTED]) + (", ..." if len(items) > _MOST_LISTED else "")


def _too_few_rows(judge: Judge, rows: Rows, strict: bool) -> str | None:
    # No rows show a floor of 0. It asks for lossless candidates, which need none.
    needed = judge.rows_lacking("proven" if strict else "likely") if judge.floor else None
    if needed is None:
        return None
    problem = (
        f"Too few rows to say: {'--strict' if strict else 'the check'} can't {'prove' if strict else 'show'} a floor "
        f"of {judge.floor:g} in {judge.metric.name} on {len(judge.original):,} rows of {rows.origin}."
    )
    if math.isinf(needed):
        return f"{problem} Raise --max-drop."
    fix = "Allow more --time" if needed <= len(rows) else "Give --eval that many"
    return f"{problem} It needs about {needed:,} different ones. {fix}, or raise --max-drop."


def _uninformative(judge: Judge, rows: Rows, options: Options) -> str | None:
    """Why a model that ignores its input could pass, if it could."""
    task, metric, labels = judge.task, judge.metric, judge.labels
    without_labels = f"give --metric {task.agreement().name}"
    # A loose floor is the user's choice, and no fault of the rows.
    floor = min(judge.floor, metric.floor)
    if isinstance(task, Generation):
        if metric.relative or metric.shown(judge.original_score) > floor:
            return None
        return f"The original matches almost no label in {rows.origin}, so there is nothing to lose: {without_labels}."
    if labels is not None:
        if _rows_with_other_labels(labels) < _FEWEST_OTHER_LABELS:
            return (
                f"All or nearly all rows of {rows.origin} are of one class, so a model that always gives that "
                "answer would pass. Add rows of the other classes."
            )
        lead, chance = lead_over_chance(task, metric, judge.original, labels)
        if lead < _CLEAR_LEAD:
            cause = _identifiers(rows) or f"Check the labels and the input columns, or {without_labels}."
            doubt = (
                f"The original must clearly beat chance, and on {rows.origin} its {metric.name} is "
                f"{metric.shown(judge.original_score):.3g} where guessing gets {metric.shown(chance):.3g}. {cause}"
            )
            if lead < _SOME_LEAD and len(labels) >= _FEWEST_ROWS_TO_BLAME and not _retrains_original(options):
                raise InputError(doubt)
            return doubt
    elif identifiers := _identifiers(rows):
        return identifiers
    guessing = task.shuffled(judge.original, np.random.default_rng(0))
    if replace(judge, floor=floor)(guessing).verdict == "missed":
        return None
    return (
        f"The original gives nearly one answer to all rows of {rows.origin}, so a model that ignores its input "
        "would pass. Check the input columns, and add rows of other kinds."
    )


def _rows_with_other_labels(labels: Array) -> int:
    """Than the commonest."""
    keys = map(str, labels) if labels.dtype == object else (label.tobytes() for label in labels)
    return len(labels) - max(Counter(keys).values())


def _identifiers(rows: Rows) -> str | None:
    """A sentence if the texts are IDs. It quotes none, since a report can hold it."""
    if not rows.is_text:
        return None
    for texts in rows.inputs.values():
        if np.mean([bool(_IDENTIFIER.fullmatch(text[:100].strip())) for text in texts]) > _IDENTIFIER_SHARE:
            columns = f" (column {', '.join(rows.text_columns)})" if rows.text_columns else ""
            return f"The texts of {rows.origin}{columns} are IDs or numbers. Choose the text with --text-column."
    return None
