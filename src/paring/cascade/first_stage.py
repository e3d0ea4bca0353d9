"""Training the first stage, on the teacher's cached answers and on the user's labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from paring.ir.first_stage import FirstStage
from paring.ir.network import Batch
from paring.ir.quantized import QuantizedEmbedding
from paring.ir.seeds import seeded
from paring.passes.job import Job, common_tokens
from paring.passes.labels import labeller_of
from paring.serve.cascade import FirstStageSizes
from paring.train.cache import TeacherBatch, TeacherCache
from paring.train.loader import numbered_batches
from paring.train.loop import Progress, train
from paring.train.schedule import Deadline, Schedule


@dataclass(frozen=True)
class FirstStageConfig:
    width: int = 96
    layers: int = 2
    rank: int = 256  # at which it reads the teacher's embeddings
    rate: float = 3e-3
    dropped_words: float = 0.1
    answer_weight: float = 2.0  # how much more often a batch with the teacher's answers comes than one with labels
    least_labelled_share: float = 0.3  # of the steps, if there are labels
    most_epochs: int = 20


CONFIG = FirstStageConfig()
_ENTRIES_FOR_THE_DIRECTIONS = 8192
_FEWEST_BATCHES_IN_AN_EPOCH = 50


class _Words(nn.Module):
    """Word vectors while they train: a linear map of the teacher's embeddings, which carries over to unseen words.

    Common words add a vector of their own. Rare ones must not, or the table would tell which the rows held.
    """

    features: Tensor
    slots: Tensor

    def __init__(self, embeddings: Tensor, is_common: Tensor) -> None:
        super().__init__()
        self.register_buffer("features", _main_components(embeddings, CONFIG.rank))
        self.register_buffer("slots", is_common.cumsum(0) * is_common)
        self.project = nn.Linear(self.features.shape[1], CONFIG.width)
        self.own = nn.Embedding(int(is_common.sum()) + 1, CONFIG.width, padding_idx=0)
        nn.init.zeros_(self.own.weight)

    def forward(self, ids: Tensor) -> Tensor:
        vectors = self.project(self.features[ids]) + self.own(self.slots[ids])
        return vectors * (torch.rand_like(vectors[..., :1]) >= CONFIG.dropped_words) if self.training else vectors

    @torch.no_grad()
    def as_table(self) -> QuantizedEmbedding:
        vectors = self.eval()(torch.arange(len(self.slots), device=self.slots.device))
        mean = vectors.mean(0)
        scale = (vectors - mean).abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        return QuantizedEmbedding(((vectors - mean) / scale).round(), scale, mean, bits=8)


def _main_components(embeddings: Tensor, rank: int) -> Tensor:
    """(entries, rank), with a mean variance of 1. Each entry has the same length first, as after the teacher's norm."""
    unit = functional.normalize(embeddings - embeddings.mean(0))
    some = unit[:: 1 + len(unit) // _ENTRIES_FOR_THE_DIRECTIONS]
    directions = torch.linalg.eigh((some.T @ some).cpu()).eigenvectors[:, -rank:]
    components = unit @ directions.to(unit.device)
    return components / components.std().clamp(min=1e-12)


def train_first_stage(
    job: Job,
    embeddings: Tensor,
    cache: TeacherCache,
    *,
    use_labels: bool,
    schedule: Schedule,
    deadline: Deadline,
    progress: Progress,
) -> FirstStage:
    """`embeddings` (vocabulary, width) are the teacher's, and `cache` holds its answers."""
    device, generator, task = embeddings.device, np.random.default_rng(job.options.seed), job.task
    answered = [_without_hints(cache.get(index, device)) for index in range(len(cache))]
    first, common = answered[0], common_tokens(job)
    assert common is not None
    pairs = len(job.train.inputs) == 2 and "token_type_ids" in first.inputs
    sizes = FirstStageSizes(
        len(embeddings), CONFIG.width, CONFIG.layers, first.outputs.shape[-1], first.outputs.ndim == 3, pairs
    )
    labelled_batches = use_labels * len(job.train) / np.mean([len(teacher_batch.outputs) for teacher_batch in answered])
    labelled_share = labelled_batches / (labelled_batches + CONFIG.answer_weight * len(answered))
    labelled_share = max(labelled_share, use_labels * CONFIG.least_labelled_share)
    labelled = _labelled_batches(job, generator, device)
    answers = (answered[index] for _ in count() for index in generator.permutation(len(answered)))
    teacher_batches = (next(labelled if generator.random() < labelled_share else answers) for _ in count())

    def loss(stage: FirstStage, teacher_batch: TeacherBatch) -> Tensor:
        outputs = stage(**teacher_batch.inputs).float()
        if not teacher_batch.outputs.numel():
            return task.label_loss(outputs[teacher_batch.labels["rows"]], teacher_batch.labels["values"])
        return task.divergence(
            *(task.counted(logits, teacher_batch.inputs) for logits in (outputs, teacher_batch.outputs))
        )

    most_steps = CONFIG.most_epochs * max(len(answered) + labelled_batches, _FEWEST_BATCHES_IN_AN_EPOCH)
    with seeded(job.options.seed, device):
        stage = FirstStage(sizes)
        stage.words = words = _Words(embeddings, common.to(device))
        train(
            stage.to(device),
            teacher_batches,
            loss,
            rate=lambda done: CONFIG.rate * min(1.0, 2 * (1 - done)),
            steps=schedule.steps("first stage", deadline, most_steps),
            progress=lambda line: progress(f"Training the first stage of a cascade: {line}"),
        )
    stage.words = words.as_table()
    return stage.eval().requires_grad_(False)


def _without_hints(teacher_batch: TeacherBatch) -> TeacherBatch:
    return TeacherBatch(teacher_batch.inputs, teacher_batch.outputs, {})


def _labelled_batches(job: Job, generator: np.random.Generator, device: torch.device) -> Iterator[TeacherBatch]:
    """The rows with their labels, without end. They are tokenized only once."""
    labeller, seen = labeller_of(job, job.train), list[TeacherBatch]()
    assert labeller
    for batch, numbers in numbered_batches(job.train, job.encoder, generator, device):
        labels: Batch = labeller(batch, numbers)
        if labels:
            seen.append(TeacherBatch(batch, torch.empty(0), {}, labels))
            yield seen[-1]
    while True:
        yield from (seen[index] for index in generator.permutation(len(seen)))
