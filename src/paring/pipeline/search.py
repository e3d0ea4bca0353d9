"""Choosing a number format by short trials, where the outlook alone leaves it open."""

import math
import time
from dataclasses import dataclass, replace

import optuna

from paring.graph.blocks import split_into_blocks
from paring.graph.capture import Batch
from paring.graph.network import Network
from paring.pipeline.formats import Format
from paring.pipeline.outlook import Outlook
from paring.pipeline.steering import Steering
from paring.quantization.stages import rounded
from paring.quantization.widths import Widths, as_asked
from paring.runtime.precision import Precision
from paring.tuning.api import tune
from paring.tuning.history import metrics_of

_LEFT_AFTER_RETRAINING = 0.3  # of the load of plain rounding to narrow weights
_DOUBT = 4.0  # a guessed load may be this many times too high or too low


@dataclass(frozen=True)
class Trials:
    """The objective. Each trial rounds the whole model to one format, and measures its harm on the steering rows."""

    network: Network
    sample: list[Batch]
    steering: Steering
    outlook: Outlook
    formats: dict[str, tuple[Precision, Widths]]
    deadline: float  # on the wall clock, which other machines have too

    def __call__(self, trial: optuna.Trial) -> dict[str, float]:
        format, widths = self.formats[trial.suggest_categorical("format", list(self.formats))]
        if time.time() > self.deadline:
            raise optuna.TrialPruned
        load = min(1e6, self.steering.load(rounded(self.network, widths, None, self.sample[:2])))
        load *= _LEFT_AFTER_RETRAINING if format.is_narrow else 1.0
        prospect = replace(self.outlook, tried={format: load}).prospect(format)
        return {"score": prospect.badness(bool(self.outlook.options.limits)), "load": load}


def contenders(outlook: Outlook) -> list[Format]:
    """The formats that would be best if their harm turned out low, and that of all others high."""
    has_budgets, formats = bool(outlook.options.limits), list(outlook.costs.times)

    def badness(format: Format, factor: float) -> float:
        load = outlook.rounding_load(format) * (1.0 if format in outlook.tried else factor)
        return replace(outlook, tried={format: load}).prospect(format).badness(has_budgets)

    bar = min(badness(format, _DOUBT) for format in formats)
    return [format for format in formats if badness(format, 1 / _DOUBT) <= bar]


def search(outlook: Outlook, network: Network, sample: list[Batch], steering: Steering, seconds: float) -> Outlook:
    """The outlook with what trials found in about this long."""
    rivals = contenders(outlook)
    untried = [it for it in rivals if it and it not in outlook.tried]
    if not (untried and rivals[1:] and 0 < seconds < math.inf):
        return outlook
    blocks = split_into_blocks(network)  # a network that was sent to a worker has lost the names that this needs
    formats = {repr(it): (it, as_asked(network, blocks, it)) for it in untried}
    trials = Trials(network, sample, steering, outlook, formats, time.time() + seconds)
    options = outlook.options
    results = tune(trials, len(formats), seed=options.seed, ray=options.ray).results
    found: dict[Format, float] = {
        formats[it.params["format"]][0]: metrics_of(it)["load"] for it in results.trials if "load" in metrics_of(it)
    }
    return replace(outlook, tried={**outlook.tried, **found})
