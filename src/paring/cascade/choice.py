"""Choosing the stages of a cascade among the models that a run has made, on the validation set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from paring.cascade.calibration import Calibrated, Choices, calibrate
from paring.cascade.path import Point, threshold_path, time_at
from paring.cascade.routing import numbered_feeds
from paring.data.rows import Rows
from paring.ir.cascade import Gate, Stage
from paring.ir.network import to_batch
from paring.passes.job import Job
from paring.serve.cascade import Exit
from paring.serve.recipe import Recipe


@dataclass(frozen=True)
class ChainConfig:
    most_early_stages: int = 3
    gain_of_a_stage: float = 1.04  # the least speed-up that is worth its size
    risks: tuple[float, ...] = (0.5, 1.0, 1.5)  # shares of the floor, at which cascades are compared


CONFIG = ChainConfig()


@dataclass(frozen=True, eq=False)
class Option:
    """A model that could be a stage."""

    name: str
    model: Stage
    file: Path
    recipe: Recipe | None  # if this run made it out of the original
    mean_ms: float


@dataclass(frozen=True)
class Chain:
    """Stages from the first to the last, the exits of all but the last, and their path."""

    stages: tuple[Option, ...]
    exits: tuple[Exit, ...]
    points: list[Point]


def best_chain(
    job: Job,
    gate: Gate,
    rows: Rows,
    early: Sequence[Option],
    last: Option,
    fits: Callable[[Sequence[Option]], bool],
    original_ms: float,
) -> Chain | None:
    """The fastest at about the floor among those that `fit` the budgets. `early` go from the fastest on.

    Its path has no point whose slow rows would take longer than the original's.
    """
    choices = {option: _choices(job, gate, option.file, rows) for option in (*early, last)}
    lengths = job.encoder(rows).lengths
    weights = (1 + lengths / lengths.mean()) / 2  # a part of a row's time doesn't grow with its length
    # The estimates are for single rows. A batch's time is a sum over many, which varies far less.
    longest_p95_ms = original_ms * np.percentile(weights, 95) if job.options.batch_size == 1 else np.inf
    floor = job.task.agreement().floor * job.floor / job.metric.floor / 100

    @cache
    def calibration(stages: tuple[Option, ...]) -> Calibrated:
        """Of the last of these, behind the others."""
        return calibrate(choices[stages[-1]], calibration(stages[:-1]) if len(stages) > 1 else None, choices[last])

    def chain_of(stages: tuple[Option, ...]) -> Chain:
        fitted = [calibration(stages[: number + 1]) for number in range(len(stages))]
        nothing = np.zeros(len(rows), np.float32)
        points = threshold_path(
            np.stack([*(stage.margins for stage in fitted), nothing]),
            np.stack([*(stage.risks for stage in fitted), nothing]),
            np.outer([option.mean_ms for option in (*stages, last)], weights),
        )
        quick = [point for point in points if point.p95_ms <= longest_p95_ms]
        return Chain((*stages, last), tuple(stage.exit for stage in fitted), quick)

    def cost(chain: Chain) -> float:
        times = [time_at(chain.points, share * floor, last.mean_ms) for share in CONFIG.risks]
        return float(np.exp(np.log(times).mean())) * CONFIG.gain_of_a_stage ** len(chain.stages)

    subsets = [stages for size in range(1, CONFIG.most_early_stages + 1) for stages in combinations(early, size)]
    chains = [chain_of(stages) for stages in subsets if fits([*stages, last])]
    return min((chain for chain in chains if chain.points), key=cost, default=None)


def _choices(job: Job, gate: Gate, file: Path, rows: Rows) -> Choices:
    session = job.backend.open(file)
    batches: list[tuple[Tensor, Tensor]] = []
    for numbers, feed in numbered_feeds(job.encoder, rows):
        logits, counted = gate.decisions(torch.from_numpy(session(feed)), to_batch(feed))
        batches.append((logits[counted], torch.from_numpy(numbers.copy())[:, None].expand_as(counted)[counted]))
    return Choices.joined(batches, len(rows))
