"""The main job: the fastest model that holds the quality floor."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from paring.errors import InputError
from paring.options import Options
from paring.plan.candidates import Workshop
from paring.plan.checking import make_report
from paring.plan.job import prepare
from paring.plan.result import Result
from paring.plan.start import start
from paring.source.opening import Model
from paring.tasks import Generation
from paring.train.devices import choose_device, working
from paring.train.loop import Period, Progress

_REFERENCE_SHARE = 0.05  # of the time, for the original's answers on the checked rows
_SPARE_SHARE = 0.015


def compress(
    model: Model,
    data: Any,
    eval_data: Any = None,
    *,
    max_drop: float | None = Options.max_drop,
    metric: str | Callable[[Any, Any], float] | None = Options.metric,
    strict: bool = Options.strict,
    batch_size: int = Options.batch_size,
    serve_threads: int | None = Options.serve_threads,
    max_length: int | None = Options.max_length,
    target: str | Path | None = Options.target,
    time: str | float | None = Options.time,
    threads: int | None = Options.threads,
    device: str | None = Options.device,
    seed: int = Options.seed,
    task: str | None = Options.task,
    text_column: str | Sequence[str] | None = Options.text_column,
    label_column: str | None = Options.label_column,
    tokenizer: Any = None,
    image_processor: Any = None,
    progress: Progress | None = None,
) -> Result:
    """Prune, distil and quantize `model` as far as `max_drop` allows, within `time`.

    `model` is never changed. `tokenizer` and `image_processor` are for a module that has none of its own, and
    `progress` is called with a line about what is going on. The other options are those of `paring compress`.
    """
    options = Options.among(locals())
    return run(
        model,
        data,
        eval_data,
        options,
        Period.lasting(options.seconds),
        progress or (lambda _: None),
        tokenizer,
        image_processor,
    )


def run(
    model: Model,
    data: Any,
    eval_data: Any,
    options: Options,
    period: Period,
    progress: Progress,
    tokenizer: Any = None,
    image_processor: Any = None,
) -> Result:
    device = choose_device(options.device)
    progress("Reading the data and the model")
    job = prepare(model, data, eval_data, options, tokenizer, image_processor)
    if isinstance(job.task, Generation):
        raise InputError(
            f"{job.source.origin.name} is a language model, which compress can't do. Use paring quantize or distill."
        )
    with tempfile.TemporaryDirectory(prefix="paring-") as folder:
        with working(options.threads):
            job, original, checker = start(job, Path(folder), options.seconds * _REFERENCE_SHARE, progress)
            timing_seconds = min(10.0, options.seconds * 0.025)
            workshop = Workshop(job, original, device, Path(folder), progress)
            reserve = checker.seconds_needed(timing_seconds) + _SPARE_SHARE * options.seconds
            candidates = workshop.candidates(Period(period.start, period.end - reserve))

        progress("Checking the exported candidates")
        holding = checker.holding(candidates)
        chosen = checker.fastest(holding, timing_seconds) if holding else None
        if chosen is None:
            candidates.insert(0, workshop.exact())
            chosen = checker.fastest(checker.holding(candidates[:1]) + holding, timing_seconds) or checker.original
        progress("Writing the output")
        return Result(job, chosen, make_report(job, checker, candidates, chosen, workshop.notes, period))
