"""SCARF's pretraining: a row and its corrupted view are pulled together, and other rows pushed away."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from paring.serve.tables import Features
from paring.sources.table import Shape, TableNetwork
from paring.tabular.corruption import Marginals
from paring.tabular.examples import held_out_groups
from paring.tabular.schedule import HELD_OUT_SHARE, batches, train_for, with_patience
from paring.tabular.settings import Settings
from paring.tabular.sharing import Groups

_MOST_STEPS = 600
_MOST_EPOCHS = 1000
_VALIDATION_PASSES = 10
_MOST_VALIDATION_BATCHES = 100


def info_nce(anchors: Tensor, views: Tensor, temperature: float) -> Tensor:
    """The N x N loss on two batches of vectors (rows, size): each anchor picks its own view, by cosine."""
    similarities = functional.normalize(anchors) / temperature @ functional.normalize(views).T
    return functional.cross_entropy(similarities.float(), torch.arange(len(anchors)))


def default_steps(rows: int) -> int:
    """As many as the rows can teach something in, growing with their square root."""
    return min(round(7 * math.sqrt(rows)), _MOST_STEPS, rows)


def untrained(features: int, settings: Settings) -> TableNetwork:
    return TableNetwork(Shape(features, [settings.width] * settings.depth, []))


def pretrain(
    marginals: Marginals, settings: Settings, generator: np.random.Generator, groups: Groups | None = None
) -> tuple[TableNetwork, int]:
    """The encoder without its embedding head, and the steps that it was trained for."""
    pool, size = marginals.pool, settings.embedding_size
    restored = pool.shape[1] if settings.reconstruction else 0
    network = untrained(pool.shape[1], settings).with_head([settings.width, size + restored])
    network.scale.requires_grad_(False)  # only labels can tell which columns matter
    weight = settings.reconstruction / (float(pool[:: 1 + len(pool) // 5000].var(0).mean()) or 1)

    def pairs(rows: Features) -> Iterator[Tensor]:
        """(2 x batch, features): rows, and then their views."""
        for chosen in batches(len(rows), settings.batch_size, generator):
            anchors = rows[chosen]
            views = marginals.corrupt(anchors, settings.corruption_rate, generator)
            yield torch.from_numpy(np.concatenate([anchors, views]))

    def loss(network: TableNetwork, both: Tensor) -> Tensor:
        anchors, views = network.unscaled(both).chunk(2)
        contrast = info_nce(anchors[:, :size], views[:, :size], settings.temperature)
        return contrast + weight * functional.mse_loss(views[:, size:], both.chunk(2)[0]) if restored else contrast

    steps: float | None = settings.pretrain_steps
    training_batches = pairs(pool)
    if steps is None and settings.patience and HELD_OUT_SHARE * len(pool) >= 2:
        held = held_out_groups(np.arange(len(pool)) if groups is None else groups, HELD_OUT_SHARE, generator)
        validation, training = pool[held], pool[~held]
        count = min(_VALIDATION_PASSES * max(1, len(validation) // settings.batch_size), _MOST_VALIDATION_BATCHES)
        fixed = list(islice(pairs(validation), count))

        @torch.no_grad()
        def score() -> float:
            return sum(float(loss(network, both)) for both in fixed)

        steps, epoch = math.inf, max(1, len(training) // settings.batch_size)
        training_batches = with_patience(
            network, pairs(training), score, epoch=epoch, patience=settings.patience, most_epochs=_MOST_EPOCHS
        )
    steps = default_steps(len(pool)) if steps is None else steps
    taken = train_for(network, training_batches, loss, steps, settings.learning_rate)
    return network.with_head([]), taken
