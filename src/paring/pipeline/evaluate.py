"""The quality and speed of an output folder on this machine."""

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paring.data.rows import Rows, one_by_one, read_rows
from paring.data.split import to_judge, without_duplicates
from paring.errors import InputError
from paring.evaluation.preflight import make_judge, require_class_order
from paring.evaluation.verdict import with_labels
from paring.options import MeasuringOptions, Options, takes_options
from paring.report.measurements import Evaluation, Measured, describe_machine
from paring.serve.encoders import run_rows
from paring.serve.encoding import ArrayEncoder
from paring.serve.images import ImageEncoder
from paring.serve.manifest import MODEL_FILE
from paring.serve.predictor import Predictor, load
from paring.serve.prompts import PromptEncoder, in_pieces
from paring.serve.sequences import SequenceEncoder, with_answers
from paring.serve.session import Session, file_megabytes
from paring.serve.tables import TableEncoder
from paring.serve.timing import reported_sizes, time_serving
from paring.tasks import Generation

if TYPE_CHECKING:
    from paring.sources.opening import Model

_TIMING_SECONDS, _ANSWERING_SECONDS = 2.0, 60.0
_MOST_PASSAGES = 100  # each holds hundreds of predictions


@takes_options(MeasuringOptions)
def evaluate(
    folder: str | os.PathLike[str], data: Any, *, against: "Model | None" = None, **keywords: Any
) -> Evaluation:
    """Quality needs labels, a language model, or a model to compare `against`. Only the last imports torch."""
    options = MeasuringOptions(**keywords)
    metric, serve_threads = options.metric, options.serve_threads
    predictor = load(folder, threads=serve_threads)
    task, encoder = predictor.task, predictor.encoder
    rows = (encoder.read if isinstance(encoder, TableEncoder) else read_rows)(
        data,
        text_column=options.text_column,
        label_column=options.label_column,
        encoding=options.encoding,
        no_header=options.no_header,
        usual_columns=predictor.manifest.text_columns or task.usual_columns,
        usual_labels=task.usual_labels,
        arrays=len(encoder.inputs) if isinstance(encoder, ArrayEncoder) else 1,
        labelled=task.name != Generation.name,
        images=isinstance(encoder, ImageEncoder),
    )
    if predictor.embeds_singly:
        rows = one_by_one(rows)
    reads_passages = task.name == Generation.name
    generator = np.random.default_rng(0)
    rows = in_pieces(rows) if reads_passages else to_judge(rows, generator)
    if against is not None:
        rows = without_duplicates(rows, running_text=reads_passages)
    if reads_passages and isinstance(encoder, PromptEncoder):
        rows = to_judge(encoder.passages(rows), generator).take(slice(_MOST_PASSAGES))
    rows, labels = with_labels(rows, task) if task.uses_labels(metric) else (rows, None)
    if len(rows) < 2:
        raise InputError(f"Evaluating needs at least 2 rows; {rows.origin} has {len(rows)}.")
    measure = task.choose_metric(metric, labelled=labels is not None)
    if isinstance(encoder, SequenceEncoder) and labels is not None:
        rows = with_answers(rows, labels)
    with tempfile.TemporaryDirectory(prefix="paring-") as scratch:
        files = {"compressed": Path(folder) / MODEL_FILE}
        quality = score = None
        if against is not None:
            files["original"] = _export(against, options, predictor, rows, Path(scratch))
            if isinstance(encoder, SequenceEncoder) and labels is None:
                rows = encoder.answered(Session(files["original"], serve_threads), rows, _ANSWERING_SECONDS)
            wanted = run_rows(task.digesting(Session(files["original"], serve_threads)), encoder, rows)
            if metric is None and labels is not None:
                measure = task.default_metric(wanted, labels)
            promised = predictor.manifest.report.get("quality", {})
            floor = promised["floor"] if promised.get("metric") == measure.name else measure.floor
            judge = make_judge(task, measure, floor, wanted, labels, rows, Options(metric=metric))
            quality = judge(run_rows(task.digesting(predictor.session), encoder, rows))
            score = quality.compressed
        elif labels is not None or reads_passages:
            outputs = run_rows(task.digesting(predictor.session), encoder, rows)
            if labels is not None:
                require_class_order(task, outputs, labels, rows.origin)
                measure = task.default_metric(outputs, labels) if metric is None else measure
            score = measure.shown(measure.scorer(outputs, outputs if labels is None else labels)(np.arange(len(rows))))
        del predictor  # its threads would spin on into the timing
        sessions = {name: Session(file, serve_threads, takes_turns=True) for name, file in files.items()}
        speeds = time_serving(sessions, encoder, rows, reported_sizes(options.batch_size), _TIMING_SECONDS * len(files))
        measured = {
            name: Measured(name, file_megabytes(file), speeds[name], quality if name == "compressed" else None)
            for name, file in files.items()
        }
    name = None if score is None else measure.name
    return Evaluation(
        name,
        score,
        len(rows),
        measured["compressed"],
        measured.get("original"),
        describe_machine(serve_threads),
    )


def _export(model: "Model", options: MeasuringOptions, predictor: Predictor, rows: Rows, scratch: Path) -> Path:
    from paring.backends.onnx.backend import OnnxBackend
    from paring.passes.original import choose_task, export_original
    from paring.sources.opening import open_source

    source = open_source(model, predictor.task.name, revision=options.revision, subfolder=options.subfolder)
    if choose_task(source, predictor.task.name, predictor.encoder, rows) != predictor.task:
        raise InputError(
            f"--against must be the model that the folder was made from, {predictor.manifest.source.name}."
        )
    return export_original(OnnxBackend(), source, predictor.task, predictor.encoder, rows, scratch).file
