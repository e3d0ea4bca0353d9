"""Fine-tuning the float network on labels, before it becomes the teacher."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from paring.ir.network import Batch, Network
from paring.train.devices import mixed_precision
from paring.train.learning_rates import unfrozen
from paring.train.loop import Progress
from paring.train.retrain import retrain
from paring.train.schedule import Steps
from paring.train.teacher import Loss

Labelled = tuple[Batch, Tensor]

_RATE = 1e-3  # as a share of each tensor's typical value
_LEAST_TYPICAL_VALUE = 0.01


def fine_tune(
    original: Network,
    label_loss: Loss,
    batches: Iterator[Labelled],
    held_out: list[Labelled],
    steps: Steps,
    progress: Progress,
) -> Network | None:
    """A copy in the state with the lowest loss on `held_out`; None if no state beat the original."""
    network = unfrozen(original)

    def loss(batch: Labelled) -> Tensor:
        return label_loss(network(**batch[0]).float(), batch[1])

    @torch.no_grad()
    def error() -> float:
        with mixed_precision(network.device):
            return float(
                np.average([float(loss(batch)) for batch in held_out], weights=[len(batch[1]) for batch in held_out])
            )

    typical = {
        parameter: max(_LEAST_TYPICAL_VALUE, float(parameter.detach().abs().mean()))
        for parameter in network.parameters()
        if parameter.numel()
    }
    gained = retrain(
        network,
        batches,
        loss,
        error=error,
        rates={parameter: _RATE * value for parameter, value in typical.items()},
        steps=steps,
        progress=lambda step: progress(f"Fine-tuning on the labels: {step}"),
    )
    return network.requires_grad_(False) if gained else None
