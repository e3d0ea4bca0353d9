"""The main job: the fastest model that holds the quality floor, or the best that also meets the budgets."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from paring.errors import InputError
from paring.options import CompressOptions, Options
from paring.pipeline.candidates import Workshop
from paring.pipeline.checking import make_report
from paring.pipeline.choosing import Chooser
from paring.pipeline.forecast import dry_run
from paring.pipeline.request import Request, request_of
from paring.pipeline.result import Result, made
from paring.pipeline.start import read_job, started
from paring.report.measurements import Forecast
from paring.runtime.manifest import MANIFEST_FILE, read_manifest
from paring.runtime.recipe import Recipe
from paring.source.opening import Model
from paring.train.devices import working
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
    speedup: float | None = CompressOptions.speedup,
    latency: float | None = CompressOptions.latency,
    size: float | None = CompressOptions.size,
    memory: float | None = CompressOptions.memory,
    recipe: str | Path | None = CompressOptions.recipe,
    portable: bool = CompressOptions.portable,
    ray: str | None = CompressOptions.ray,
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
    checkpoint: str | Path | None = None,
    tokenizer: Any = None,
    image_processor: Any = None,
    progress: Progress | None = None,
) -> Result:
    """Prune, distil and quantize `model` within `time`: as far as `max_drop` allows, or as the budgets need.

    `model` is never changed. `tokenizer` and `image_processor` are for a module that has none of its own.
    `progress` is called with a line about what is going on, and `checkpoint` is a folder from which the same call
    goes on after an interruption. The other options are those of `paring compress`.
    """
    return made(run, request_of(CompressOptions, locals()))


def run(request: Request[CompressOptions]) -> Result:
    options, recipe = request.options, _recipe(request.options)
    with started(request, read_job(request), options.seconds * _REFERENCE_SHARE) as (run, checker):
        run.original.exporter.portable = options.portable
        timing_seconds = min(10.0, options.seconds * 0.025)
        with working(options.threads):
            workshop, milliseconds = Workshop(run, options, recipe), 0.0
            if options.latency:
                checker.time([], timing_seconds / 5)
                milliseconds = checker.measured(checker.original).speeds[0].median_ms * workshop.slowdown(
                    checker.original
                )
            mildest = [workshop.exact()] if options.limits else []
            reserve = checker.seconds_needed(timing_seconds, 1 + len(mildest)) + _SPARE_SHARE * options.seconds
            period = Period(run.period.start, run.period.end - reserve)
            candidates = mildest + workshop.candidates(workshop.plain(), milliseconds, period)

        run.progress("Checking the exported candidates")
        chooser, holding = Chooser(run.job, options, checker, workshop.slowdown), checker.holding(candidates)
        checker.time(candidates[: len(holding) + 1], timing_seconds)
        if (chosen := chooser.best(holding)) is None and not mildest:
            candidates.insert(0, workshop.exact())
            holding = checker.holding(candidates[:1]) + holding
            checker.time(candidates[: len(holding) + 1], timing_seconds)
            chosen = chooser.best(holding)
        chosen = chosen or checker.original
        run.progress("Writing the output")
        report = make_report(run.job, checker, candidates, chosen, workshop.notes, run.period)
        return Result(run.job, chosen, replace(report, unmet=chooser.unmet(chosen, candidates)), checker)


def forecast(request: Request[CompressOptions]) -> Forecast:
    recipe = _recipe(request.options)
    return dry_run(read_job(request), request.options, recipe)


def _recipe(options: CompressOptions) -> Recipe | None:
    if options.recipe is None:
        return None
    path = Path(options.recipe)
    recipe = read_manifest(path.parent if path.name == MANIFEST_FILE else path).recipe
    if recipe is None:
        raise InputError(f"{path} holds no recipe. Give a folder in which paring compress made a smaller model.")
    if options.portable and recipe.precision and recipe.precision.group:
        raise InputError(f"The recipe in {path} has weights in groups, which --portable can't write. Leave one out.")
    return recipe
