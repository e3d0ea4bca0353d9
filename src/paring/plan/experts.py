"""`to_experts`: feed-forward layers as mixtures with a given share on, and a report on how it came out."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from paring.options import ExpertOptions, RouterKind
from paring.plan.checking import make_report
from paring.plan.job import prepare
from paring.plan.result import Result
from paring.plan.splitting import Splitter
from paring.plan.start import start
from paring.source.opening import Model
from paring.train.devices import choose_device, working
from paring.train.loop import Period, Progress

_REFERENCE_SHARE = 0.03  # of the time, for the original's answers on the checked rows
_TIMING_SECONDS = 6.0


def to_experts(
    model: Model,
    data: Any,
    eval_data: Any = None,
    *,
    active: float = ExpertOptions.active,
    router: RouterKind = ExpertOptions.router,
    refine: str | float | None = ExpertOptions.refine,
    expert_size: int | None = ExpertOptions.expert_size,
    max_drop: float | None = ExpertOptions.max_drop,
    metric: str | Callable[[Any, Any], float] | None = ExpertOptions.metric,
    batch_size: int = ExpertOptions.batch_size,
    serve_threads: int | None = ExpertOptions.serve_threads,
    max_length: int | None = ExpertOptions.max_length,
    time: str | float | None = ExpertOptions.time,
    threads: int | None = ExpertOptions.threads,
    device: str | None = ExpertOptions.device,
    seed: int = ExpertOptions.seed,
    task: str | None = ExpertOptions.task,
    text_column: str | Sequence[str] | None = ExpertOptions.text_column,
    label_column: str | None = ExpertOptions.label_column,
    tokenizer: Any = None,
    image_processor: Any = None,
    progress: Progress | None = None,
) -> Result:
    """Split `model`'s feed-forward layers into experts, of which the share `active` runs for each token.

    `model` is never changed. `tokenizer` and `image_processor` are for a module that has none of its own, and
    `progress` is called with a line about what is going on. The other options are those of `paring experts`.
    """
    options = ExpertOptions.among(locals())
    period = Period.lasting(options.seconds)
    return run(model, data, eval_data, options, period, progress or (lambda _: None), tokenizer, image_processor)


def run(
    model: Model,
    data: Any,
    eval_data: Any,
    options: ExpertOptions,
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
            splitter = Splitter(job, options, original, device, Path(folder), progress)
            dense, timing_seconds = splitter.unsplit(), min(_TIMING_SECONDS, options.seconds * 0.025)
            mixture = splitter.candidate(Period(period.start, period.end - checker.seconds_needed(timing_seconds)))
        progress("Checking the exported file")
        missed = checker.quality(mixture).verdict == "missed" and options.max_drop is not None
        checker.fastest([dense, mixture], timing_seconds)
        gain = checker.speedup(mixture) / checker.speedup(dense)
        notes = [f"Against the dense model with the same exact savings, the experts give {gain:.2f}x.", *splitter.notes]
        report = replace(
            make_report(job, checker, [dense, mixture], mixture, notes, period),
            method="experts",
            mixtures=splitter.mixtures,
            unmet=f"--max-drop {options.max_drop:g} isn't met. Raise --active, or refine longer." if missed else None,
        )
        progress("Writing the output")
        return Result(job, mixture, report)
