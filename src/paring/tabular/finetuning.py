"""Fine-tuning the encoder under an output head, for as long as cross-validation says."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from paring.sources.table import TableNetwork
from paring.tabular.blending import calibrated_loss
from paring.tabular.corruption import RowNumbers
from paring.tabular.examples import Examples, Scores, held_out_groups
from paring.tabular.model import network_outputs
from paring.tabular.schedule import HELD_OUT_SHARE, batches, train_for, with_patience
from paring.tabular.settings import Settings

FEWEST_STEPS, _MOST_STEPS = 40, 200  # of the first round, which is otherwise three epochs
MOST_ROUNDS = 4  # each doubles the steps so far
_ROUNDS_UNMEASURED = 2
_LEAST_GAIN = 0.01  # of the loss, for another round to be tried
_MOST_EPOCHS = 200
_FEW_LABELS = 200
# Multiples of the learning rate.
_HEAD_RATE, _SCALE_RATE, _GENTLE_RATE, _FULL_RATE = 2.5, 7.5, 0.125, 0.5


@dataclass(frozen=True)
class FineTuner:
    encoder: TableNetwork  # never changed
    pretrained: bool
    settings: Settings
    generator: np.random.Generator

    def cross_validate(self, examples: Examples, folds: list[RowNumbers]) -> tuple[int, Scores]:
        """The best number of rounds, and the scores that it gives the folds' rows."""
        parts = [examples.without(rows) for rows in folds]
        networks = list(map(self._start, parts))
        held = examples.take(np.concatenate(folds))
        tried: list[tuple[float, int, Scores]] = []
        for number in range(1 if self.settings.patience else MOST_ROUNDS):
            outputs = []
            for network, part, rows in zip(networks, parts, folds, strict=True):
                self._round(network, part, number)
                outputs.append(network_outputs(network, examples.features[rows]))
            scores = np.concatenate(outputs)
            tried.append((calibrated_loss(scores, held), number + 1, scores))
            if number and tried[-1][0] > (1 - _LEAST_GAIN) * tried[-2][0]:
                break
        return min(tried, key=lambda pair: pair[0])[1:]

    def fit(self, examples: Examples, rounds: int | None) -> TableNetwork:
        network = self._start(examples)
        for number in range(1 if self.settings.patience else rounds or _ROUNDS_UNMEASURED):
            self._round(network, examples, number)
        return network.eval()

    def _start(self, examples: Examples) -> TableNetwork:
        settings = self.settings
        network = self.encoder.with_head([*[settings.width] * (settings.head_depth - 1), examples.classes or 1])
        network.scale.requires_grad_(settings.sparsity > 0)
        if settings.head_depth == 1:  # a random head would scramble the encoder in its first steps
            torch.nn.init.zeros_(network.head[-1].get_parameter("weight"))
        if not examples.classes:
            network.gain.fill_(examples.values.std())
            network.shift.fill_(examples.values.mean())
        return network

    def _round(self, network: TableNetwork, examples: Examples, number: int) -> None:
        settings, rows = self.settings, len(examples)
        shift, gain = float(network.shift), float(network.gain) or 1.0

        def training_batches(part: Examples, size: int) -> Iterator[tuple[Tensor, Tensor]]:
            values = part.values if part.classes else ((part.values - shift) / gain).astype(np.float32)[:, None]
            for chosen in batches(len(part), size, self.generator):
                yield torch.from_numpy(part.features[chosen]), torch.from_numpy(values[chosen])

        def loss(network: TableNetwork, batch: tuple[Tensor, Tensor]) -> Tensor:
            outputs = network.unscaled(batch[0]).float()
            error = (functional.cross_entropy if examples.classes else functional.mse_loss)(outputs, batch[1])
            return error + settings.sparsity / max(rows, _FEW_LABELS) * network.scale.abs().sum()

        if settings.patience:
            held = np.flatnonzero(held_out_groups(examples.groups, HELD_OUT_SHARE, self.generator))
            training, validation = examples.without(held) if len(held) < rows else examples, examples.take(held)
            stream = with_patience(
                network,
                training_batches(training, settings.batch_size),
                lambda: _error(network, validation),
                epoch=math.ceil(len(training) / settings.batch_size),
                patience=settings.patience,
                most_epochs=_MOST_EPOCHS,
            )
            train_for(network, stream, loss, math.inf, settings.learning_rate)
            return
        size = settings.batch_size if rows > 8 * settings.batch_size else max(2, settings.batch_size // 2)
        steps = int(np.clip(3 * rows / size, FEWEST_STEPS, _MOST_STEPS)) * 2 ** max(0, number - 1)
        # The fewer the labels, the more of what pretraining learned is kept.
        rate = min(_FULL_RATE, _GENTLE_RATE * math.sqrt(max(1, rows / _FEW_LABELS))) if self.pretrained else _FULL_RATE
        rates = {"encoder": rate, "head": _HEAD_RATE, "scale": _SCALE_RATE}
        stream = training_batches(examples, size)
        train_for(network, stream, loss, steps, settings.learning_rate, lambda name: rates[name.partition(".")[0]])


def _error(network: TableNetwork, examples: Examples) -> float:
    scores = network_outputs(network, examples.features)
    misses = scores.argmax(1) != examples.values if examples.classes else (scores[:, 0] - examples.values) ** 2
    return float(misses.mean())
