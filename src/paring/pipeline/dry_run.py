"""What `compress` would do, and what that needs."""

from paring.ir.experts import Experts
from paring.options import CompressOptions
from paring.passes.original import captured
from paring.pipeline.needs import gigabytes_here, gigabytes_needed
from paring.pipeline.recipes import recipe_to_repeat
from paring.pipeline.request import Request
from paring.pipeline.run import read_job
from paring.report.measurements import DryRun
from paring.serve.recipe import Recipe
from paring.train.devices import working


def dry_run(request: Request[CompressOptions]) -> DryRun:
    """The data is read and the model is captured, so most of what a run would refuse is refused here too."""
    options, recipe = request.options, recipe_to_repeat(request.options)
    job = read_job(request)
    with working(options.threads):
        network = captured(job.backend, job.source, job.task, job.encoder, job.train)[0]
    has_units = bool(network.channel_groups()) or any(network.sublayers())
    return DryRun(
        source=job.source.origin.name,
        task=job.task.name,
        recipe=recipe or Recipe(precision=job.backend.number_formats(network, job.task).widest),
        can_prune=has_units and not network.find(Experts) and (bool(options.limits) or not job.task.generates),
        can_cascade=job.task.decisions is not None and not options.no_cascade,
        minutes=options.seconds / 60,
        gigabytes=gigabytes_needed(job)[1],
        free_gigabytes=gigabytes_here(),
        rows=len(job.train),
        checked_rows=len(job.test),
    )
