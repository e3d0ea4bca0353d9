"""The main job: the fastest model that holds the quality floor."""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from paring.options import Options
from paring.plan import describe
from paring.plan.candidates import Workshop
from paring.plan.checking import Candidate, Checker
from paring.plan.job import Job, prepare
from paring.plan.original import export_original
from paring.plan.result import Result
from paring.report.measurements import Report, describe_machine
from paring.source.opening import Model
from paring.train.devices import choose_device, working
from paring.train.loop import Period, Progress

_REFERENCE_SHARE = 0.05  # of the time, for the original's answers on the checked rows
_LEAST_REFERENCE_SECONDS = 20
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
    time: str | float = Options.time,
    threads: int | None = Options.threads,
    device: str | None = Options.device,
    seed: int = Options.seed,
    task: str | None = Options.task,
    text_column: str | Sequence[str] | None = Options.text_column,
    label_column: str | None = Options.label_column,
    tokenizer: Any = None,
    progress: Progress | None = None,
) -> Result:
    """Prune, distil and quantize `model` as far as `max_drop` allows, within `time`.

    `model` is never changed. `tokenizer` is for a module that has none of its own, and `progress` is
    called with a line about what is going on. The other options are those of `paring compress`.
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
    )


def run(
    model: Model,
    data: Any,
    eval_data: Any,
    options: Options,
    period: Period,
    progress: Progress,
    tokenizer: Any = None,
) -> Result:
    device = choose_device(options.device)
    progress("Reading the data and the model")
    job = prepare(model, data, eval_data, tokenizer, options)
    with tempfile.TemporaryDirectory(prefix="paring-") as folder:
        with working(options.threads):
            progress("Capturing and exporting the original")
            original = export_original(job.source, job.task, job.encoder, job.train, Path(folder) / "original")
            progress("Running the original on the checked rows")
            unchanged = Candidate("original", original.network, original.file, [])
            checker = Checker(job, unchanged, max(_LEAST_REFERENCE_SECONDS, options.seconds * _REFERENCE_SHARE))
            timing_seconds = min(10.0, options.seconds * 0.025)
            workshop = Workshop(job, original, device, Path(folder), progress)
            reserve = checker.seconds_needed(timing_seconds) + _SPARE_SHARE * options.seconds
            candidates = workshop.candidates(Period(period.start, period.end - reserve))

        progress("Checking the exported candidates")
        holding = checker.holding(candidates)
        chosen = checker.fastest(holding, timing_seconds) if holding else None
        if chosen is None:
            candidates.insert(0, workshop.exact())
            chosen = checker.fastest(checker.holding(candidates[:1]) + holding, timing_seconds) or unchanged
        progress("Writing the output")
        return Result(job, chosen, _report(job, checker, candidates, chosen, workshop.notes, period))


def _report(
    job: Job,
    checker: Checker,
    candidates: list[Candidate],
    chosen: Candidate,
    notes: list[str],
    period: Period,
) -> Report:
    original, quality = checker.original, checker.quality(chosen)
    if (late := -period.left()) > 0:
        notes = [*notes, f"Exporting and checking alone took {late:.0f} s longer than --time allowed."]
    return Report(
        source=job.source.origin.name,
        task=job.task.name,
        verdict=quality.verdict,
        improved=chosen is not original,
        speedup=checker.speedup(chosen),
        quality=quality,
        original=checker.measured(original),
        compressed=checker.measured(chosen),
        candidates=[checker.measured(candidate) for candidate in candidates],
        steps=chosen.steps,
        layers=describe.layers(original.network, chosen.network),
        evidence=describe.evidence(job, len(checker.rows)),
        notes=[*notes, *original.network.untouched],
        machine=describe_machine(job.options.serve_threads),
        seconds=time.monotonic() - period.start,
    )
