"""Everything that is read and checked before the long work starts."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paring.backends.backend import Backend
from paring.backends.latency_table import LatencyTable, read_table
from paring.backends.onnx.backend import OnnxBackend
from paring.data.rows import IMAGE_KEY, Rows, one_by_one, read_rows
from paring.data.split import FEWEST_TEST_ROWS, USUAL_PIXELS, Split, split_rows, to_judge
from paring.errors import InputError
from paring.evaluation.verdict import with_labels
from paring.ir.network import Batch
from paring.options import BudgetOptions, CompressOptions, DistillOptions, Options
from paring.passes.original import choose_task
from paring.serve.encoding import FEWEST_ROWS_TO_SHOW_A_TOKEN, Encoder
from paring.serve.images import ImageEncoder
from paring.serve.prompts import PromptEncoder, in_pieces, single_texts
from paring.serve.session import Feed
from paring.serve.timing import serving_feeds
from paring.sources.opening import Model, open_source
from paring.sources.source import Source
from paring.sources.wrappers import TEXT_TOWER
from paring.tasks import Embedding, Generation, ImageEmbedding, task_named
from paring.tasks.task import Array, Metric, Task
from paring.train.loader import shuffled_batches

_COUNTED_ROWS = 10_000
_SAMPLE_ROWS, _SAMPLE_BATCHES = 256, 6


@dataclass(frozen=True)
class Job:
    options: Options
    backend: Backend
    source: Source
    encoder: Encoder
    task: Task
    train: Rows
    validation: Rows
    test: Rows  # in random order
    labels: Array | None  # of `test`; None if the metric compares with the original instead
    test_is_given: bool
    metric: Metric
    floor: float
    trains_on_labels: bool
    target: LatencyTable | None
    notes: tuple[str, ...] = ()  # sentences on the rows and labels that were left out


def prepare(model: Model, data: Any, eval_data: Any, options: Options) -> Job:
    if options.task:
        task_named(options.task)
    target = read_table(Path(options.target)) if isinstance(options, BudgetOptions) and options.target else None
    wants_labels = bool(options.needs_labels) or (isinstance(options, DistillOptions) and options.alpha is None)
    source = _open(model, options.task, options)
    if source.origin.kind == TEXT_TOWER and hasattr(source.config, "vision_config") and _holds_images(data, options):
        source = _open(model, ImageEmbedding.name, options)
    generates, generator = source.task == Generation.name, np.random.default_rng(options.seed)
    usual = task_named(name) if (name := options.task or source.task) else Task
    read = partial(
        source.table.read if source.table else read_rows,
        text_column=options.text_column,
        label_column=options.label_column,
        encoding=options.encoding,
        no_header=options.no_header,
        usual_labels=usual.usual_labels,
        images=source.image_processor is not None,
        arrays=max(1, len(source.parameters(required=True))),
    )
    # Labels must be right where the checked rows come from, or if asked for. `compress` just uses those that are.
    likes_labels = isinstance(options, CompressOptions)
    needs_labels = eval_data is None or wants_labels
    try:
        rows = read(data, usual_columns=usual.usual_columns, labelled=(needs_labels or likes_labels) and not generates)
    except InputError:
        if needs_labels or not likes_labels:
            raise
        rows = read(data, usual_columns=usual.usual_columns, labelled=False)
    given = (
        None
        if eval_data is None
        else read(eval_data, usual_columns=rows.text_columns or usual.usual_columns, labelled=not generates)
    )
    if usual is Embedding:
        rows, given = one_by_one(rows), given and one_by_one(given)
    if given is not None and rows.is_text and given.inputs.keys() != rows.inputs.keys():
        raise InputError(f"{rows.origin} and {given.origin} must both hold single texts, or both pairs.")
    encoder = source.encoder(rows, options.max_length)
    if source.generates:
        single_texts(rows)
    if isinstance(encoder, PromptEncoder) and generates:
        pieces = split_rows(in_pieces(rows), given and in_pieces(given), generator, running_text=True)
        train, validation, test = map(encoder.passages, (pieces.train, pieces.validation, pieces.test))
        split = replace(pieces, train=train, validation=validation, test=to_judge(test, generator), sampled=0)
    else:
        pixels = math.prod(encoder.inputs.size) if isinstance(encoder, ImageEncoder) else USUAL_PIXELS
        split = split_rows(rows, None if given is None else to_judge(given, generator), generator, pixels=pixels)
    task = choose_task(source, options.task, encoder, split.train)
    if task.reads_offsets and source.task != task.name:
        source = replace(source, task=task.name)
        encoder = source.encoder(rows, options.max_length)
    has_loss = task.has_label_loss or (
        isinstance(options, DistillOptions) and bool(options.loss) and not task.reads_offsets
    )
    if option := options.needs_labels:
        _require_labels(option, split, task, has_loss)
    notes = _sampling_notes(rows, given, split, generates)
    if likes_labels and has_loss and not _labels_fit(split, task):
        notes.append(f"The labels in {rows.origin} don't fit the model's outputs, so they weren't used.")
        split = replace(
            split, train=replace(split.train, labels=None), validation=replace(split.validation, labels=None)
        )
    may_train = (wants_labels or likes_labels) and has_loss
    trains_on_labels = bool(option) or (may_train and with_labels(split.train, task)[1] is not None)
    test, labels = with_labels(split.test, task) if task.uses_labels(options.metric) else (split.test, None)
    if len(test) < FEWEST_TEST_ROWS:
        raise InputError(
            f"Too few labelled rows in {test.origin}: the check needs at least {FEWEST_TEST_ROWS}. "
            f"Add some, or give --metric {task.agreement().name}."
        )
    metric = task.choose_metric(options.metric, labelled=labels is not None)
    floor = metric.floor if options.max_drop is None else options.max_drop
    return Job(
        options,
        OnnxBackend(options.threads, options.serve_threads, isinstance(options, CompressOptions) and options.portable),
        source,
        encoder,
        task,
        split.train,
        split.validation,
        test,
        labels,
        given is not None,
        metric,
        floor,
        trains_on_labels,
        target,
        tuple(notes),
    )


def _open(model: Model, task: str | None, options: Options) -> Source:
    return open_source(
        model, task, options.tokenizer, options.image_processor, revision=options.revision, subfolder=options.subfolder
    )


def _holds_images(data: Any, options: Options) -> bool:
    try:
        rows = read_rows(data, encoding=options.encoding, no_header=options.no_header, labelled=False, images=True)
        if rows.is_images:
            rows.inputs[IMAGE_KEY][0].open()  # a column of texts would pass for one of paths
    except InputError:
        return False
    return not rows.is_text


def _labels_fit(split: Split, task: Task) -> bool:
    try:
        for rows in (split.train, split.validation):
            with_labels(rows, task)
    except InputError:
        return False
    return True


def _sampling_notes(data: Rows, given: Rows | None, split: Split, generates: bool) -> list[str]:
    used = [(data, split.sampled or len(data))]
    if given is not None:
        used.append((given, len(given) if generates else len(split.test) + split.duplicates))
    notes = [
        f"Of the {total:,} rows of {rows.origin}, a random sample of {count:,} was used."
        for rows, count in used
        if count < (total := rows.sampled_from or len(rows))
    ]
    if split.duplicates:
        notes.append(f"{split.duplicates:,} duplicates in {split.test.origin} were left out, so each row counts once.")
    return notes


def _require_labels(option: str, split: Split, task: Task, has_loss: bool) -> None:
    if not has_loss:
        raise InputError(f"{option} isn't available for {task.name}: its labels give no loss to train on.")
    if not isinstance(task, Generation) and any(
        with_labels(rows, task)[1] is None for rows in (split.train, split.validation)
    ):
        raise InputError(f"{option} needs labels, and {split.train.origin} has none or too few.")


def sample_batches(job: Job, device: torch.device) -> list[Batch]:
    """A few batches of the training rows, to fix scales and ranges by."""
    generator = np.random.default_rng(job.options.seed)
    rows = job.train.take(generator.permutation(len(job.train))[:_SAMPLE_ROWS])
    return list(islice(shuffled_batches(rows, job.encoder, generator, device), _SAMPLE_BATCHES))


def typical_feed(job: Job) -> Feed:
    """The serving batch that has the median number of real tokens."""
    feeds = serving_feeds(job.encoder, job.validation, job.options.batch_size)
    return sorted(feeds, key=lambda feed: np.sum(feed.get("attention_mask", 0)))[len(feeds) // 2]


def token_counts(job: Job, generator: np.random.Generator) -> Tensor | None:
    """For each token, how many distinct rows of a sample of the training rows hold it, if they are text."""
    counts = job.encoder.counts(job.train.take(generator.permutation(len(job.train))[:_COUNTED_ROWS]))
    return None if counts is None else torch.tensor(counts)


def common_tokens(job: Job) -> Tensor | None:
    """Marks the tokens that may get vectors of their own. A changed entry for a rare one would give a row away."""
    counts = token_counts(job, np.random.default_rng(job.options.seed))
    return None if counts is None else counts >= FEWEST_ROWS_TO_SHOW_A_TOKEN
