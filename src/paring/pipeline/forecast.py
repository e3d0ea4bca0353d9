"""What `compress` expects before it trains, and the dry run that only says so."""

import tempfile
import time
from pathlib import Path

from paring.graph.experts import Experts
from paring.graph.network import Network
from paring.options import CompressOptions
from paring.pipeline.formats import measure_costs
from paring.pipeline.job import Job, sample_batches
from paring.pipeline.needs import gigabytes_here, gigabytes_needed
from paring.pipeline.original import captured
from paring.pipeline.outlook import FEWEST_BATCHES, Outlook
from paring.pipeline.pricing import typical_feed
from paring.report.measurements import Forecast
from paring.runtime.recipe import Recipe
from paring.train.devices import choose_device, run_network, working
from paring.train.teacher import Teacher

_TRAINING_SHARE = 0.85  # of the time


def why_not_pruned(network: Network, batches: float) -> str | None:
    if network.find(Experts):
        return "Nothing was pruned: it is a mixture of experts."
    if not network.bundles() and not any(layer.units for layer, _ in network.sublayers()):
        return "Nothing was pruned: it has no heads, neurons or channels that are free to go."
    return "Nothing was pruned: --time left no room for training. Allow more." if batches < FEWEST_BATCHES else None


def outlook_for(
    network: Network, job: Job, options: CompressOptions, milliseconds: float, batches: float, scratch: Path
) -> Outlook:
    costs = measure_costs(network, job, options, scratch)
    leeway = (job.metric.floor / max(job.floor, 1e-3)) ** job.metric.power
    can_prune = why_not_pruned(network, FEWEST_BATCHES) is None
    return Outlook(options, costs, milliseconds, batches, can_prune, bool(network.caches), leeway)


def dry_run(job: Job, options: CompressOptions, recipe: Recipe | None) -> Forecast:
    """Nothing is exported, so a `--latency` is set against the original's time in torch."""
    with working(options.threads), tempfile.TemporaryDirectory(prefix="paring-") as scratch:
        network, feed = captured(job.source, job.task, job.encoder, job.train)[0], typical_feed(job)
        run_network(network, feed)
        started = time.monotonic()
        run_network(network, feed)
        milliseconds, device = 1000 * (time.monotonic() - started), choose_device(options.device)
        sample = sample_batches(job, device)[:2]
        batches = _TRAINING_SHARE * options.seconds / Teacher(network.to(device), job.task, sample).seconds_per_batch
        outlook = outlook_for(network, job, options, milliseconds, batches, Path(scratch))
    best = outlook.at(recipe.precision, recipe.cost) if recipe else outlook.ranked()[0]
    return Forecast(
        source=job.source.origin.name,
        task=job.task.name,
        recipe=recipe or Recipe(cost=round(best.cost, 2), precision=best.format),
        speedup=best.speedup,
        megabytes=best.megabytes,
        original_megabytes=outlook.costs.megabytes(None),
        within_floor=best.load <= 1,
        within_budgets=best.shortfall <= 1,
        minutes=options.seconds / 60,
        gigabytes=gigabytes_needed(job)[1],
        free_gigabytes=gigabytes_here(),
        rows=len(job.train),
        checked_rows=len(job.test),
    )
