"""`quantize`: the bit widths that were asked for, retrained without labels, and a report on how it came out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from paring.options import QuantizeOptions
from paring.pipeline.checking import Candidate, Checker, make_report
from paring.pipeline.quantizing import Quantizer
from paring.pipeline.request import Request, request_of
from paring.pipeline.result import Result, made
from paring.pipeline.start import read_job, started
from paring.source.opening import Model
from paring.train.devices import working
from paring.train.loop import Period, Progress

_REFERENCE_SHARE = 0.02  # of the time, for the original's answers on the checked rows
_TIMING_SECONDS = 6.0


def quantize(
    model: Model,
    data: Any,
    eval_data: Any = None,
    *,
    weight_bits: int = QuantizeOptions.weight_bits,
    activation_bits: int | str | None = QuantizeOptions.activation_bits,
    group_size: int | None = QuantizeOptions.group_size,
    size: float | None = QuantizeOptions.size,
    effort: str | None = QuantizeOptions.effort,
    loss_threshold: float = QuantizeOptions.loss_threshold,
    fine_tune: str | float | None = QuantizeOptions.fine_tune,
    max_drop: float | None = QuantizeOptions.max_drop,
    metric: str | Callable[[Any, Any], float] | None = QuantizeOptions.metric,
    batch_size: int = QuantizeOptions.batch_size,
    serve_threads: int | None = QuantizeOptions.serve_threads,
    max_length: int | None = QuantizeOptions.max_length,
    time: str | float | None = QuantizeOptions.time,
    threads: int | None = QuantizeOptions.threads,
    device: str | None = QuantizeOptions.device,
    seed: int = QuantizeOptions.seed,
    task: str | None = QuantizeOptions.task,
    text_column: str | Sequence[str] | None = QuantizeOptions.text_column,
    label_column: str | None = QuantizeOptions.label_column,
    checkpoint: str | Path | None = None,
    tokenizer: Any = None,
    image_processor: Any = None,
    progress: Progress | None = None,
) -> Result:
    """Give `model` integer weights and activations of 2 to 8 bits, and retrain it on its own float outputs.

    `model` is never changed. `tokenizer` and `image_processor` are for a module that has none of its own.
    `progress` is called with a line about what is going on, and `checkpoint` is a folder from which the same call
    goes on after an interruption. The other options are those of `paring quantize`.
    """
    return made(run, request_of(QuantizeOptions, locals()))


def run(request: Request[QuantizeOptions]) -> Result:
    options = request.options
    with started(request, read_job(request), options.seconds * _REFERENCE_SHARE) as (run, checker):
        timing_seconds = min(_TIMING_SECONDS, options.seconds * 0.025)
        with working(options.threads):
            run.original.exporter.prepare(run.original.network)
            quantizer = Quantizer(run, options)
            end = run.period.end - checker.seconds_needed(timing_seconds, passes=2)
            candidates, chosen = quantizer.candidates(Period(run.period.start, end))
        run.progress("Checking the exported files")
        for candidate in candidates:
            checker.quality(candidate)
        checker.time([chosen], timing_seconds)
        report = make_report(run.job, checker, candidates, chosen, quantizer.notes, run.period)
        report = replace(report, method="quantize", modules=quantizer.modules, unmet=_unmet(options, checker, chosen))
        run.progress("Writing the output")
        return Result(run.job, chosen, report, checker)


def _unmet(options: QuantizeOptions, checker: Checker, chosen: Candidate) -> str | None:
    measured, quality = checker.measured(chosen), checker.quality(chosen)
    if options.size and measured.megabytes > options.size:
        return f"--size {options.size:g} can't be met: at the narrowest widths the file is {measured.megabytes:.3g} MB."
    if options.max_drop is not None and quality.verdict == "missed":
        return f"--max-drop {options.max_drop:g} isn't met. Allow more bits or more time."
    return None
