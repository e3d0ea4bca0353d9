"""`distill`: a student of the size that was asked for, made in one pass, and a report on how it came out."""

import time as clock
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from paring.options import DistillOptions
from paring.pipeline.checking import make_report
from paring.pipeline.distilling import Distiller
from paring.pipeline.request import Request, request_of
from paring.pipeline.result import Result, made
from paring.pipeline.start import read_job, started
from paring.pipeline.student import student_job
from paring.source.opening import Model
from paring.train.devices import working
from paring.train.loop import Period, Progress

_REFERENCE_SHARE = 0.03  # of the time, for the original's answers on the checked rows
_MOST_REFERENCE_SECONDS, _MOST_TIMING_SECONDS = 60.0, 4.0


def distill(
    model: Model,
    data: Any,
    eval_data: Any = None,
    *,
    keep: float | None = DistillOptions.keep,
    sparsity: float | str | None = DistillOptions.sparsity,
    student: Model | None = DistillOptions.student,
    online: bool = DistillOptions.online,
    fine_tune: str | float | None = DistillOptions.fine_tune,
    alpha: float | None = DistillOptions.alpha,
    beta: float = DistillOptions.beta,
    loss: Callable[[Any, Any], Any] | None = DistillOptions.loss,
    divergence: Callable[[Any, Any], Any] | None = DistillOptions.divergence,
    parameters: int | None = DistillOptions.parameters,
    size: float | None = DistillOptions.size,
    memory: float | None = DistillOptions.memory,
    latency: float | None = DistillOptions.latency,
    speedup: float | None = DistillOptions.speedup,
    target: str | Path | None = DistillOptions.target,
    max_drop: float | None = DistillOptions.max_drop,
    metric: str | Callable[[Any, Any], float] | None = DistillOptions.metric,
    batch_size: int = DistillOptions.batch_size,
    serve_threads: int | None = DistillOptions.serve_threads,
    max_length: int | None = DistillOptions.max_length,
    time: str | float | None = DistillOptions.time,
    threads: int | None = DistillOptions.threads,
    device: str | None = DistillOptions.device,
    seed: int = DistillOptions.seed,
    task: str | None = DistillOptions.task,
    text_column: str | Sequence[str] | None = DistillOptions.text_column,
    label_column: str | None = DistillOptions.label_column,
    checkpoint: str | Path | None = None,
    tokenizer: Any = None,
    image_processor: Any = None,
    progress: Progress | None = None,
) -> Result:
    """Distil `model` into a student while pruning that, in one epoch or in `time`.

    Neither model is changed. `loss(outputs, labels)` and `divergence(outputs, teacher's outputs)` replace the
    task's own.
    `tokenizer` and `image_processor` are for a module that has none of its own.
    `progress` is called with a line about what is going on, and `checkpoint` is a folder from which the same call
    goes on after an interruption. The other options are those of `paring distill`.
    """
    return made(run, request_of(DistillOptions, locals()))


def run(request: Request[DistillOptions]) -> Result:
    options, job = request.options, read_job(request)
    own = None if options.student is None else student_job(job, options)
    reference_seconds = min(_MOST_REFERENCE_SECONDS, options.seconds * _REFERENCE_SHARE)
    with started(request, job, reference_seconds, *filter(None, [own])) as (run, checker):
        timing_seconds = min(_MOST_TIMING_SECONDS, options.seconds * 0.025)
        end = run.period.end - checker.seconds_needed(timing_seconds) - run.original.seconds
        with working(options.threads):
            distiller = Distiller(run, own, options)
            student = distiller.candidate(Period(clock.monotonic(), end))
        run.progress("Checking the exported file")
        student = replace(student, encoder=own.encoder if own else None)
        missed = checker.quality(student).verdict == "missed" and options.max_drop is not None
        checker.time([student], timing_seconds)
        report = replace(
            make_report(run.job, checker, [student], student, distiller.notes, run.period, distiller.uncut),
            method="distill",
            unmet=distiller.unmet
            or (f"--max-drop {options.max_drop:g} isn't met. Keep more, or allow more time." if missed else None),
        )
        run.progress("Writing the output")
        return Result(own or run.job, student, report, checker)
