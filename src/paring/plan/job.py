"""Everything that is read and checked before the long work starts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from paring.data.rows import Rows, read_rows
from paring.data.split import FEWEST_CHECK_ROWS, split_rows, to_judge
from paring.errors import InputError
from paring.options import Options
from paring.plan.original import choose_task
from paring.plan.verdict import margin, rows_to_prove, with_labels
from paring.runtime.encoding import Encoder
from paring.source.opening import Model, open_source
from paring.source.source import Source
from paring.tasks import task_named
from paring.tasks.task import Array, Metric, Task


@dataclass(frozen=True)
class Job:
    options: Options
    source: Source
    encoder: Encoder
    task: Task
    train: Rows
    steer: Rows
    check: Rows  # in random order
    labels: Array | None  # of `check`; None if the metric compares with the original instead
    check_is_given: bool
    metric: Metric
    floor: float


def prepare(model: Model, data: Any, eval_data: Any, tokenizer: Any, options: Options) -> Job:
    if options.task:
        task_named(options.task)
    columns: dict[str, Any] = {"text_column": options.text_column, "label_column": options.label_column}
    # Training needs no labels, so they matter only where the checked rows come from.
    rows = read_rows(data, labelled=eval_data is None, **columns)
    given = None if eval_data is None else read_rows(eval_data, usual_columns=rows.text_columns, **columns)
    if given is not None and rows.is_text and given.inputs.keys() != rows.inputs.keys():
        raise InputError(f"{rows.origin} and {given.origin} must both hold single texts, or both pairs.")
    generator = np.random.default_rng(options.seed)
    if given is not None:
        given = to_judge(given, generator)
    source = open_source(model, options.task, tokenizer)
    split = split_rows(rows, given, generator)
    encoder = source.encoder(rows, options.max_length)
    task = choose_task(source, options.task, encoder, split.train)
    check, labels = (split.check, None) if options.metric == task.likeness().name else with_labels(split.check, task)
    if len(check) < FEWEST_CHECK_ROWS:
        raise InputError(
            f"Too few labelled rows in {check.origin}: the check needs at least {FEWEST_CHECK_ROWS}. "
            f"Add some, or give --metric {task.likeness().name}."
        )
    metric = task.choose_metric(options.metric, labelled=labels is not None)
    floor = metric.floor if options.max_drop is None else options.max_drop
    if options.strict and margin(0, len(check)) > floor:
        needed = rows_to_prove(0, 0, len(check), floor)
        raise InputError(
            f"--strict can't prove a floor of {floor:g} points on {len(check)} rows. "
            + (f"Give --eval at least {needed:,}." if needed else "Raise --max-drop.")
        )
    return Job(
        options,
        source,
        encoder,
        task,
        split.train,
        split.steer,
        check,
        labels,
        given is not None,
        metric,
        floor,
    )
