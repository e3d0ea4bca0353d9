"""`to_experts`: feed-forward layers as mixtures with a given share on, and a report on how it came out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from paring.options import ExpertOptions, RouterKind
from paring.pipeline.checking import make_report
from paring.pipeline.request import Request, request_of
from paring.pipeline.result import Result, made
from paring.pipeline.splitting import Splitter
from paring.pipeline.start import read_job, started
from paring.source.opening import Model
from paring.train.devices import working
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
    checkpoint: str | Path | None = None,
    tokenizer: Any = None,
    image_processor: Any = None,
    progress: Progress | None = None,
) -> Result:
    """Split `model`'s feed-forward layers into experts, of which the share `active` runs for each token.

    `model` is never changed. `tokenizer` and `image_processor` are for a module that has none of its own.
    `progress` is called with a line about what is going on, and `checkpoint` is a folder from which the same call
    goes on after an interruption. The other options are those of `paring experts`.
    """
    return made(run, request_of(ExpertOptions, locals()))


def run(request: Request[ExpertOptions]) -> Result:
    options = request.options
    with started(request, read_job(request), options.seconds * _REFERENCE_SHARE) as (run, checker):
        timing_seconds = min(_TIMING_SECONDS, options.seconds * 0.025)
        with working(options.threads):
            splitter = Splitter(run, options)
            dense = splitter.unsplit()
            mixture = splitter.candidate(
                Period(run.period.start, run.period.end - checker.seconds_needed(timing_seconds))
            )
        run.progress("Checking the exported file")
        missed = checker.quality(mixture).verdict == "missed" and options.max_drop is not None
        checker.time([dense, mixture], timing_seconds)
        gain = checker.speedup(mixture) / checker.speedup(dense)
        notes = [f"Against the dense model with the same exact savings, the experts give {gain:.2f}x.", *splitter.notes]
        report = replace(
            make_report(run.job, checker, [dense, mixture], mixture, notes, run.period),
            method="experts",
            mixtures=splitter.mixtures,
            unmet=f"--max-drop {options.max_drop:g} isn't met. Raise --active, or refine longer." if missed else None,
        )
        run.progress("Writing the output")
        return Result(run.job, mixture, report, checker)
