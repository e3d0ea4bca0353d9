"""`quantize`: the bit widths that were asked for, retrained without labels, and a report on how it came out."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from paring.options import QuantizeOptions
from paring.plan.checking import Candidate, Checker, make_report
from paring.plan.job import prepare
from paring.plan.quantizing import Quantizer
from paring.plan.result import Result
from paring.plan.start import start
from paring.source.opening import Model
from paring.train.devices import choose_device, working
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
    tokenizer: Any = None,
    image_processor: Any = None,
    progress: Progress | None = None,
) -> Result:
    """Give `model` integer weights and activations of 2 to 8 bits, and retrain it on its own float outputs.

    `model` is never changed. `tokenizer` and `image_processor` are for a module that has none of its own, and
    `progress` is called with a line about what is going on. The other options are those of `paring quantize`.
    """
    options = QuantizeOptions.among(locals())
    period = Period.lasting(options.seconds)
    return run(model, data, eval_data, options, period, progress or (lambda _: None), tokenizer, image_processor)


def run(
    model: Model,
    data: Any,
    eval_data: Any,
    options: QuantizeOptions,
    period: Period,
    progress: Progress,
    tokenizer: Any = None,
    image_processor: Any = None,
) -> Result:
    device = choose_device(options.device)
    progress("Reading the data and the model")
    job = prepare(model, data, eval_data, options, tokenizer, image_processor)
    with tempfile.TemporaryDirectory(prefix="paring-") as folder:
        with working(options.threads):
            job, original, checker = start(job, Path(folder), options.seconds * _REFERENCE_SHARE, progress)
            original.exporter.prepare(original.network)
            timing_seconds = min(_TIMING_SECONDS, options.seconds * 0.025)
            quantizer = Quantizer(job, options, original, device, Path(folder), progress)
            end = period.end - checker.seconds_needed(timing_seconds, passes=2)
            candidates, chosen = quantizer.candidates(Period(period.start, end))
        progress("Checking the exported files")
        for candidate in candidates:
            checker.quality(candidate)
        checker.fastest([chosen], timing_seconds)
        report = make_report(job, checker, candidates, chosen, quantizer.notes, period)
        report = replace(report, method="quantize", modules=quantizer.modules, unmet=_unmet(options, checker, chosen))
        progress("Writing the output")
        return Result(job, chosen, report)


def _unmet(options: QuantizeOptions, checker: Checker, chosen: Candidate) -> str | None:
    measured, quality = checker.measured(chosen), checker.quality(chosen)
    if options.size and measured.megabytes > options.size:
        return f"--size {options.size:g} can't be met: at the narrowest widths the file is {measured.megabytes:.3g} MB."
    if options.max_drop is not None and quality.verdict == "missed":
        return f"--max-drop {options.max_drop:g} isn't met. Allow more bits or more time."
    return None
