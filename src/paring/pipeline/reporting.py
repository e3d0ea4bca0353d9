"""The report on a run."""

from paring.ir.network import Network
from paring.passes import describe
from paring.passes.candidate import Candidate
from paring.passes.run import Run
from paring.pipeline.checking import Checker
from paring.pipeline.evidence import evidence
from paring.pipeline.selection import Selection
from paring.report.measurements import Report, describe_machine


def make_report(run: Run, checker: Checker, selection: Selection, rivals: list[Candidate], seconds: float) -> Report:
    job, chosen, notes = run.job, selection.chosen, list(run.notes)
    quality = checker.qualities[chosen]
    if (late := seconds - job.options.seconds) >= 1:
        notes.append(f"Exporting and checking took {late:.0f} s longer than --time allowed.")
    if job.source.cascade and not chosen.cascade:
        notes.append("The source is a cascade, and this is a single model, made from its last stage.")
    return Report(
        source=job.source.origin.name,
        task=job.task.name,
        method=job.options.command,
        verdict=quality.verdict,
        improved=chosen is not checker.original,
        speedup=checker.speedup(chosen),
        quality=quality,
        original=checker.measured(checker.original),
        compressed=checker.measured(chosen),
        rival=next(map(checker.measured, rivals), None),
        candidates=[checker.measured(candidate) for candidate in selection.candidates],
        stages=checker.stage_uses(chosen),
        steps=chosen.steps,
        layers=describe.layers(chosen.uncut or run.original.network, _most_pruned(chosen)),
        modules=chosen.modules,
        mixtures=chosen.mixtures,
        evidence=evidence(job, len(checker.rows)),
        notes=[*notes, *chosen.network.untouched],
        unmet=" ".join(selection.unmet) or None,
        machine=describe_machine(job.options.serve_threads),
        seconds=seconds,
    )


def _most_pruned(candidate: Candidate) -> Network:
    return candidate.cascade.networks[0] if candidate.cascade else candidate.network
