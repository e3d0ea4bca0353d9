"""A float network, whole or pruned, to a candidate in a recipe's number format."""

from dataclasses import replace
from typing import Literal

import numpy as np

from paring.distillation.folding import fold_entries
from paring.graph.blocks import split_into_blocks
from paring.graph.capture import Batch
from paring.graph.integers import IntegerTable
from paring.graph.network import Network
from paring.options import QuantizeOptions
from paring.pipeline import describe
from paring.pipeline.checking import Candidate
from paring.pipeline.job import token_counts
from paring.pipeline.quantizing import Quantizer
from paring.pipeline.start import Run
from paring.pipeline.steering import Steering
from paring.quantization.calibrate import quantize_products
from paring.quantization.retrain import retrain_at_once
from paring.quantization.stages import rounded
from paring.quantization.tables import quantize_tables
from paring.quantization.widths import as_asked
from paring.runtime.manifest import MODEL_FILE
from paring.runtime.recipe import Recipe
from paring.train.journal import Journal
from paring.train.lessons import Lessons
from paring.train.loop import Period

# Tables go to 4 bits if that alone causes no more strain than this. It buys size and no speed, so tables
# that are small at 8 bits get less leeway.
_TABLE_STRAIN, _SMALL_TABLE_STRAIN = 0.6, 0.1
_SMALL_TABLE_BYTES = 16_000_000
_WIDE_SHARES = (0.25, 0.5, 0.75)
_WIDENED_STRAIN = 0.85


class Finisher:
    def __init__(self, run: Run, sample: list[Batch], steering: Steering) -> None:
        self._run, self._sample, self._steering = run, sample, steering
        self._token_counts = token_counts(run.job, np.random.default_rng(run.job.options.seed))

    def table_bits(self) -> Literal[4, 8]:
        trial = self._run.original.network.copy()
        quantize_tables(trial, 4, self._token_counts)
        if not (size := sum(table.codes.numel() for table in trial.find(IntegerTable).values())):
            return 8
        allowed = _SMALL_TABLE_STRAIN if size < _SMALL_TABLE_BYTES else _TABLE_STRAIN
        return 4 if self._steering.strain(trial) <= allowed else 8

    def rounded(self, network: Network, recipe: Recipe) -> Network:
        """A copy with each weight at its nearest code. It has the speed and size of a finished one."""
        network = self._folded(network)
        if recipe.precision and recipe.is_plain and not network.ties():
            quantize_tables(network, recipe.table_bits, self._token_counts)
            quantize_products(network, self._sample, recipe.precision)
        elif recipe.precision:
            widths = as_asked(network, split_into_blocks(network), recipe.precision)
            network = rounded(network, widths, self._token_counts, self._sample)
        return network

    def retrains(self, recipe: Recipe, lessons: Lessons, period: Period) -> bool:
        """Whether a plain recipe is worth it. A language model is too large to thaw at once."""
        has_time = period.left() >= 20 * lessons.teacher.seconds_per_batch
        return recipe.is_plain and has_time and not self._run.original.network.caches

    def finished(
        self, network: Network, recipe: Recipe, lessons: Lessons, period: Period, journal: Journal
    ) -> list[Candidate]:
        """Retrained for as long as the period lasts. A milder mix of widths may come before it."""
        precision, run = recipe.precision, self._run
        if precision is None or not precision.is_narrow:
            network = self.rounded(network, recipe)
            retrained = self.retrains(recipe, lessons, period) and retrain_at_once(
                network, lessons, error=self._steering.divergence, period=period, progress=run.progress
            )
            return [self.export(network, recipe, retrained)]
        options = QuantizeOptions(
            weight_bits=precision.weight_bits,
            group_size=precision.group,
            seed=run.job.options.seed,
            threads=run.job.options.threads,
        )
        own = replace(run, original=replace(run.original, network=self._folded(network)), journal=journal)
        narrow = Quantizer(own, options).candidates(period)[1]
        retrained = narrow.name == "retrained"
        made = [self.export(narrow.network, replace(recipe, wide_share=0), retrained)]
        if recipe.wide_share or self._steering.strain(narrow.network) > _WIDENED_STRAIN:
            wide = self.rounded(network, replace(recipe, precision=replace(precision, weight_bits=8)))
            for share in [recipe.wide_share] if recipe.wide_share else _WIDE_SHARES:
                mixed = _widened(narrow.network, wide, share)
                if self._steering.strain(mixed) <= _WIDENED_STRAIN:
                    break
            made[: bool(recipe.wide_share)] = [self.export(mixed, replace(recipe, wide_share=share), retrained)]
        return made

    def export(self, network: Network, recipe: Recipe, retrained: bool = False) -> Candidate:
        network.drop_readouts()
        original = self._run.original
        file = original.exporter.write(network, next(self._run.folders) / MODEL_FILE)
        steps = describe.steps(original.network, network, retrained=retrained)
        return Candidate(recipe.name, network, file, steps, recipe=recipe)

    def _folded(self, network: Network) -> Network:
        network = network.copy()
        fold_entries(network, self._sample)
        return network


def _widened(narrow: Network, wide: Network, share: float) -> Network:
    """Each block made up for the errors of those before it, so it is the last ones that can be swapped."""
    mixed, blocks = narrow.copy(sharing=narrow), split_into_blocks(narrow)
    for block in blocks[round(len(blocks) * (1 - share)) : -1]:
        for path in block.products:
            mixed.set_submodule(path, wide.get_submodule(path))
    return mixed
