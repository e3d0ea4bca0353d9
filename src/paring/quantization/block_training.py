"""Retraining one block against its float counterpart. Only that block holds any training state."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from paring.ir.blocks import Block
from paring.ir.quantized import QuantizedLayer
from paring.quantization.influence import Influence
from paring.quantization.learning_rates import Rates
from paring.tasks.task import Task
from paring.train.devices import mixed_precision
from paring.train.layerwise import Pair, Sample
from paring.train.loop import Progress
from paring.train.retrain import retrain
from paring.train.schedule import Steps

_LAYER_WEIGHT = 0.1  # of the layers' own errors, beside that of the block's output
_RATES = Rates(integers=0.03, scales=2e-3, activations=3e-3)


@dataclass(frozen=True)
class BlockTraining:
    """`influence` weighs the error of the block's output. The last block has none, and the task judges it."""

    pair: Pair
    block: Block
    influence: Influence | None
    task: Task

    def loss(self, sample: Sample) -> Tensor:
        found = self.pair.compare(self.block, sample)
        if self.influence:
            error = self.influence.error(found.output, found.float_output, sample.batch)
        else:
            given = self.task.counted(found.output.float(), sample.batch)
            error = self.task.divergence(given, self.task.counted(found.float_output.float(), sample.batch))
        return error + _LAYER_WEIGHT * torch.stack(list(found.errors.values())).mean()

    def run(
        self,
        batches: Iterator[Sample],
        held_out: list[Sample],
        fixed: set[Tensor],
        steps: Steps,
        threshold: float,
        progress: Progress,
    ) -> None:
        """Train all of the block's parameters but the `fixed` ones, which they then join."""
        network = self.pair.network
        parts = nn.ModuleList(network.get_submodule(path) for path in (*self.block.layers, *self.block.sums))
        own = [parameter for parameter in parts.parameters() if parameter not in fixed]
        layers = [part for part in parts if isinstance(part, QuantizedLayer) and part.bias not in fixed]
        fixed.update(own)
        if not own or steps.deadline.left() <= 0:
            return

        @torch.no_grad()
        def error() -> float:
            with mixed_precision(network.device):
                return float(np.mean([float(self.loss(sample)) for sample in held_out]))

        for parameter in own:
            parameter.requires_grad_()
        for layer in layers:
            layer.unfreeze()
        retrain(
            parts,
            batches,
            self.loss,
            error=error,
            rates=_RATES.of(parts),
            steps=steps,
            threshold=threshold,
            progress=progress,
        )
        for layer in layers:
            layer.freeze()
        parts.requires_grad_(False)
