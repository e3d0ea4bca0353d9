"""The one run that every command makes: read, export the original, apply the passes, test, choose and report."""

import math
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import torch

from paring.options import DistillOptions, Options
from paring.passes.candidate import Candidate
from paring.passes.job import Job, prepare
from paring.passes.original import export_original
from paring.passes.run import Run
from paring.pipeline.checking import Checker
from paring.pipeline.identity import identity
from paring.pipeline.methods import plan_for
from paring.pipeline.needs import check_device_memory, check_memory
from paring.pipeline.plan import Plan
from paring.pipeline.recipes import recipe_to_repeat, with_schedule
from paring.pipeline.reporting import make_report
from paring.pipeline.request import Request
from paring.pipeline.result import Result
from paring.pipeline.rival import stock_int8
from paring.pipeline.selection import Selector
from paring.pruning.student import student_job
from paring.serve.folder import claimed, source_folders
from paring.serve.sequences import SequenceEncoder, with_answers
from paring.train.data_parallel import joined
from paring.train.devices import choose_device, limited_to, release_memory, working
from paring.train.schedule import Deadline, Schedule

# For the original's answers on the test set: a share of the time, within these limits.
_REFERENCE_SHARE, _LEAST_REFERENCE_SECONDS, _MOST_REFERENCE_SECONDS = 0.04, 20, 120
_SHORT_RUN_SHARE, _SHORT_RUN_SECONDS = 0.08, 5  # the least, where the time is short and Paring picked the rows
_RIVALS_SHARE = 0.05  # of the time; if the original's answers took more, the rival is only timed
_SAVING_SHARE = 0.3  # of the time that exporting the original took, for writing the output
_TRAINING_FACTOR = 2


def read_job(request: Request[Options]) -> Job:
    request.progress("Reading the data and the model")
    job = prepare(request.model, request.data, request.eval_data, request.options)
    check_memory(job)
    return job


def make(request: Request[Options], output: Path | None = None) -> Result:
    """The checkpoints go once the result is saved there, or else is handed over."""
    sources = source_folders(request.model, request.options)
    with joined(request.options.device), claimed(output, sources) if output else nullcontext():
        with limited_to(request.options.threads):
            result = _run(request, sources)
        if output:
            result.save(output)
        request.checkpoint.discard()
    return result


def _run(request: Request[Options], sources: list[Path]) -> Result:
    options, progress, checkpoint = request.options, request.progress, request.checkpoint
    recipe = recipe_to_repeat(options)
    device = choose_device(options.device)
    job = read_job(request)
    check_device_memory(job, device)
    student = student_job(job, options) if isinstance(options, DistillOptions) and options.student is not None else None
    with (
        checkpoint.opened(lambda: identity(job, *filter(None, [student])), request.started),
        tempfile.TemporaryDirectory(prefix="paring-") as scratch,
    ):
        started = request.started - checkpoint.spent
        schedule = Schedule(recipe.schedule if recipe else {}, Deadline(started + options.seconds), checkpoint.schedule)
        with working(options.threads):
            run, checker, rivals = _start(request, job, device, schedule, Path(scratch))
            with run.resources:
                plan = plan_for(run, student, recipe)
                candidates = _apply(plan, run, checker)
        progress("Checking the exported files")
        selector = Selector(run, checker, rivals)
        if plan.advice is None:
            selection = selector.best(candidates, plan.fallback)
        else:
            selection = selector.last(candidates, plan.advice)
        progress("Writing the output")
        report = make_report(run, checker, selection, rivals, time.monotonic() - started)
        report = replace(report, notes=[*plan.remarks(report), *report.notes])
        chosen = selection.chosen
        rows = checker.disagreements(chosen)
        if chosen is checker.original:
            chosen = replace(chosen, export=lambda: job.backend.copy_to_ship(run.original.file, run.new_file()))
        recipe = chosen.recipe and with_schedule(chosen.recipe, schedule, options)
        return Result(chosen.job or run.job, chosen, recipe, report, rows, sources)


def _start(
    request: Request[Options], job: Job, device: torch.device, schedule: Schedule, scratch: Path
) -> tuple[Run, Checker, list[Candidate]]:
    """The original is captured, exported and run on the test set, and so is the rival."""
    options, progress = request.options, request.progress
    folders = map(scratch.joinpath, map(str, count()))
    progress("Capturing and exporting the original")
    original = export_original(job.backend, job.source, job.task, job.encoder, job.train, next(folders))
    request.checkpoint.start_from(original.network, original.exporter.example)
    affordable = math.inf if job.test_is_given else max(_SHORT_RUN_SECONDS, _SHORT_RUN_SHARE * options.seconds)
    seconds = min(_MOST_REFERENCE_SECONDS, _REFERENCE_SHARE * options.seconds)
    seconds = max(seconds, min(_LEAST_REFERENCE_SECONDS, affordable))
    if isinstance(job.encoder, SequenceEncoder):
        progress("Writing the original's answers")
    job = answered(job, original.file, seconds)
    run = Run(job, original, device, folders, progress, request.checkpoint, schedule)
    progress("Running the original on the test rows")
    unchanged = Candidate(
        name="original", network=original.network, export=lambda: original.file, cascade=job.source.cascade
    )
    checker = Checker(job, unchanged, seconds, schedule)
    progress("Quantizing with the runtime's own tool, to compare")
    rivals = stock_int8(run, run.new_file())
    if checker.seconds <= _RIVALS_SHARE * options.seconds:
        checker.qualities |= {rival: checker.quality(rival) for rival in rivals}
    return run, checker, rivals


def _apply(plan: Plan, run: Run, checker: Checker) -> list[Candidate]:
    candidates: list[Candidate] = []
    for index, step in enumerate(plan.passes):
        if weight := step.weight():
            reserve = checker.seconds_needed(plan.test_passes()) + _SAVING_SHARE * run.original.seconds
            share = weight / (weight + sum(later.weight() for later in plan.passes[index + 1 :]))
            candidates = step.apply(candidates, run.schedule.deadline.earlier(reserve).share(share))
            release_memory()
    if plan.keeps_cascade and run.job.source.cascade:
        return [_behind_the_early_stages(run, candidate) for candidate in candidates]
    return candidates


def _behind_the_early_stages(run: Run, candidate: Candidate) -> Candidate:
    assert run.job.source.cascade
    cascade = run.job.source.cascade.ending_in(candidate.network)
    files = [*map(run.export, cascade.early), candidate.file]
    return replace(
        candidate,
        cascade=cascade,
        export=lambda: run.export_cascade(cascade, files),
        steps=[*candidate.steps, "This is the last stage of the source's cascade. Its earlier stages are unchanged."],
    )


def answered(job: Job, original: Path, seconds: float) -> Job:
    """An encoder-decoder model is led along the original's answers; or, to check it, along the labels."""
    encoder = job.encoder
    if not isinstance(encoder, SequenceEncoder):
        return job
    session = job.backend.open(original)
    shuffled = job.train.take(np.random.default_rng(job.options.seed).permutation(len(job.train)))
    test = encoder.answered(session, job.test, seconds) if job.labels is None else with_answers(job.test, job.labels)
    return replace(
        job,
        train=encoder.answered(session, shuffled, _TRAINING_FACTOR * seconds),
        validation=encoder.answered(session, job.validation, seconds / 5),
        test=test,
    )
