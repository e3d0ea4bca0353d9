from dataclasses import dataclass, field
from itertools import count, islice
from types import SimpleNamespace

import models
import numpy as np
import pytest
import torch

from paring.data.rows import text_rows
from paring.distillation.budget import Price, cost_of
from paring.distillation.cuts import Cutter
from paring.distillation.momentum import Momenta
from paring.distillation.run import distill
from paring.graph.integers import IntegerProduct
from paring.quantization.calibrate import quantize_products
from paring.quantization.retrain import retrain_at_once
from paring.runtime.encoding import TextEncoder, TextInputs
from paring.tasks import Classification
from paring.train import cache, loop
from paring.train.cache import Lesson, LessonCache
from paring.train.devices import mixed_precision
from paring.train.lessons import BATCH_TOKENS, Lessons, shuffled_batches
from paring.train.loop import Period, train
from paring.train.teacher import Teacher

CPU = torch.device("cpu")


@dataclass
class Clock:
    """Time that passes only when a training step reports, so that no test depends on the machine's speed."""

    now: float = 0.0
    messages: list = field(default_factory=list)

    def step(self, message):
        self.now += 1
        self.messages.append(message)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(loop.time, "monotonic", lambda: clock.now)
    return clock


@pytest.fixture(scope="module")
def setting():
    torch.manual_seed(0)
    encoder = TextEncoder(
        models.tokenizer().backend_tokenizer, TextInputs(["input_ids", "attention_mask"], 40, 0, False, False)
    )
    rows, original = text_rows(models.reviews(600)[0]), models.captured(models.bert())
    sample = list(shuffled_batches(rows, encoder, np.random.default_rng(0), CPU))
    teacher = Teacher(original, Classification(), sample)
    return original, teacher, sample, lambda seed=0: Lessons(teacher, rows, encoder, seed)


def divergence(setting, network):
    _, teacher, sample, _ = setting
    with torch.no_grad():
        return sum(float(teacher.divergence(network(**b), teacher.lesson(b))) for b in sample)


def test_batches_are_of_similar_length_and_bounded(setting):
    masks = [batch["attention_mask"] for batch in setting[2]]
    assert sum(len(mask) for mask in masks) == 600
    assert max(mask.numel() for mask in masks) <= BATCH_TOKENS
    assert sum(mask.sum() for mask in masks) > 0.9 * sum(mask.numel() for mask in masks)


def test_a_seed_fixes_the_lessons_and_augmentation_brings_unseen_words(setting):
    first, again, other = ([it.inputs["input_ids"].tolist() for it in islice(setting[3](s), 12)] for s in (0, 0, 1))
    assert first == again != other
    tokens = {token for ids in first for row in ids for token in row}
    assert max(tokens) > models.VOCABULARY.index(models.FILLER[200])
    assert all(row[0] == 2 and row.count(3) == 1 for ids in first for row in ids)


def test_repeated_lessons_come_from_the_cache(setting):
    lessons = setting[3]()
    assert len(list(islice(lessons, 250))) == 250
    assert 100 < len(lessons.cache) < 220


def test_the_cache_spills_to_disk_and_then_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(cache, "MEMORY_BYTES", 10_000)
    monkeypatch.setattr(cache, "DISK_BYTES", 20_000)
    store = LessonCache()
    for number in range(20):
        store.add(Lesson({"ids": torch.tensor([number])}, torch.full((1000,), number * 1.0), {"a": torch.ones(number)}))
    kept = [store.get(index, CPU) for index in range(len(store))]
    assert [int(lesson.inputs["ids"]) for lesson in kept] == [0, 1, 17, 18, 19]
    assert all((it.outputs == it.inputs["ids"]).all() and len(it.hints["a"]) == it.inputs["ids"] for it in kept)


def test_training_stops_on_time_and_a_nan_batch_does_no_harm(setting, clock):
    original, teacher, _, lessons = setting
    network, steps = original.copy(), count()

    def loss(student, lesson):
        return teacher.loss(student, lesson) * (torch.nan if next(steps) == 3 else 1)

    train(network, lessons(), loss, rate=lambda: 1e-5, period=Period.lasting(12), progress=clock.step)
    assert len(clock.messages) == 12
    assert all(parameter.isfinite().all() for parameter in network.parameters())


def test_one_pass_shrinks_the_student_and_beats_cutting_alone(setting, clock):
    original, teacher, _, lessons = setting

    def pricing(network):
        return {it: Price(0, 1, (48 if it.attends else 1) * it.width / 96) for it, _ in network.sublayers()}

    student, costs = original.copy(), []
    teacher.enrol(student)
    # On so small a model the refit leaves little to mend, so the student starts a little off.
    for layer, _ in student.sublayers():
        layer.project.bias.data += 0.3 * torch.randn(layer.width)
    untrained = student.copy()

    def keep(*_):
        share = min(1.0, 0.45 * cost_of(original, pricing) / cost_of(student, pricing))
        costs.append(cost_of(student, pricing))
        return share

    # The first cut is refused, and must leave no trace.
    verdicts = iter([False])
    guide = SimpleNamespace(keep=keep, can_mend=lambda _: next(verdicts, True), owes=lambda: False)
    run = {
        "period": Period.lasting(250),
        "batches": 10_000,
        "stages": 3,
        "seed": 0,
        "progress": clock.step,
        "rate": 5e-4,
    }
    assert len(list(distill(student, lessons(), pricing=pricing, guide=guide, **run))) == 3
    assert costs[0] == costs[1] > costs[2]
    assert cost_of(student, pricing) <= 0.45 * cost_of(original, pricing)
    cutter = Cutter(untrained, pricing, teacher, 0)
    while (share := cost_of(student, pricing) / cost_of(untrained, pricing)) < 1:
        cutter.cut(max(0.8, share), list(islice(lessons(), 20)), 0.0, Momenta())
    unseen = list(islice(lessons(seed=1), 20))
    with torch.no_grad(), mixed_precision(CPU):
        losses = [sum(float(teacher.loss(it, lesson)) for lesson in unseen) for it in (student, untrained)]
    assert losses[0] < 0.9 * losses[1]


def test_retraining_mends_bad_ranges_without_labels_and_never_keeps_a_worse_state(setting, clock):
    original, _, sample, lessons = setting
    network = original.copy()
    quantize_products(network, sample)
    for product in network.find(IntegerProduct).values():
        product.input.log_scale.data -= 1.0
    before = divergence(setting, network)
    common = {"lessons": lessons(), "progress": clock.step}
    assert retrain_at_once(network, error=lambda it: divergence(setting, it), period=Period.lasting(120), **common)
    after = divergence(setting, network)
    assert after < 0.8 * before
    rising = iter(range(1, 99))
    assert not retrain_at_once(network, error=lambda _: next(rising), period=Period.lasting(3), **common)
    assert divergence(setting, network) == after
