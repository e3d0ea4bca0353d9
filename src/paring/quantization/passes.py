"""The quantizing passes of `compress`: the original first, and the pruned snapshots later."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from paring.ir.blocks import split_into_blocks
from paring.ir.network import Network
from paring.passes.candidate import Candidate
from paring.passes.run import Run
from paring.quantization.bit_widths import BitWidths, as_asked
from paring.quantization.quantizer import NetworkQuantizer
from paring.serve.precision import Precision
from paring.serve.recipe import Recipe
from paring.tasks.task import Task
from paring.train.checkpoint import Checkpoint
from paring.train.schedule import Deadline


@dataclass(frozen=True)
class QuantizationConfig:
    wide_shares: tuple[float, ...] = (0.75, 0.5, 0.25)  # of the blocks that keep 8 bits, in the milder candidates
    table_divergence: float = 1.05  # times its own, up to which a pruned model's tables take 4 bits


CONFIG = QuantizationConfig()


@dataclass(frozen=True)
class Quantization:
    run: Run

    def rounded(self, network: Network, recipe: Recipe) -> Network:
        """With each weight at its nearest integer. It has the speed and the size of a finished one."""
        if recipe.precision is None:
            return network
        return NetworkQuantizer(self.run, network, "rounding").rounded(_widths(network, self.run.job.task, recipe))

    def preview(self, network: Network, recipe: Recipe) -> Path:
        return self.run.export(self.rounded(network, recipe))

    def quantized(
        self,
        network: Network,
        recipe: Recipe,
        deadline: Deadline,
        *,
        retrains: bool,
        checkpoint: Checkpoint | None = None,
    ) -> Candidate:
        """With as much effort as the time allows."""
        if recipe.precision is None:
            return self.run.candidate(network, recipe)
        quantizer = NetworkQuantizer(self.run, network, recipe.name, checkpoint)
        result, retrained = quantizer.quantize(
            _widths(network, self.run.job.task, recipe), deadline, math.inf if retrains else 0
        )
        return self.run.candidate(result, recipe, retrained=retrained)

    def snapshots(self, snapshots: list[Candidate], recipe: Recipe, deadline: Deadline) -> list[Candidate]:
        """The smallest is the likeliest to be shipped, and narrow weights need most care, so it gets most time."""
        made = []
        for index, snapshot in enumerate(snapshots):
            assert snapshot.recipe
            self.run.progress("Quantizing the pruned models")
            own = replace(recipe, cost=snapshot.recipe.cost, keep=snapshot.recipe.keep)
            left = len(snapshots) - index
            if own.precision and own.table_bits == 8 and self._low_bit_tables_will_do(snapshot.network):
                own = replace(own, table_bits=4)
            made.append(self.quantized(snapshot.network, own, deadline.share(1 / left**2), retrains=own.is_low_bit))
        return made

    def between(self, wide: Candidate, narrow: Candidate) -> Iterator[Candidate]:
        """Each block made up for the errors of those before it, so it is the last ones that can be widened."""
        assert narrow.recipe
        blocks = split_into_blocks(self.run.network)
        starts = {round(len(blocks) * (1 - share)): share for share in CONFIG.wide_shares}
        for start, share in starts.items():
            if 0 < start < len(blocks) - 1:
                mixed = narrow.network.copy(sharing=narrow.network)
                for path in (path for block in blocks[start:-1] for path in block.layers):
                    mixed.set_submodule(path, wide.network.get_submodule(path))
                yield self.run.candidate(mixed, replace(narrow.recipe, wide_share=share))

    def _low_bit_tables_will_do(self, network: Network) -> bool:
        """They buy size and no speed, so they may cost next to nothing."""
        tables = as_asked(network, split_into_blocks(network), self.run.job.task, Precision(4)).tables
        if not tables:
            return False
        trial = NetworkQuantizer(self.run, network, "tables").rounded(BitWidths({}, tables))
        divergence = self.run.validation.divergence
        return divergence(trial) <= CONFIG.table_divergence * divergence(network)


def _widths(network: Network, task: Task, recipe: Recipe) -> BitWidths:
    assert recipe.precision
    widths = as_asked(network, split_into_blocks(network), task, recipe.precision)
    return replace(widths, tables={path: min(bits, recipe.table_bits) for path, bits in widths.tables.items()})
