from dataclasses import dataclass, field
from itertools import chain, count, islice, repeat
from types import SimpleNamespace

import models
import numpy as np
import pytest
import torch

from paring.data.rows import text_rows
from paring.passes.prices import Price, cost_of
from paring.pruning.cuts import Cutter, Exchange
from paring.pruning.run import Distillation
from paring.serve.encoding import TextEncoder, TextInputs
from paring.tasks import Classification
from paring.train import cache, devices, schedule
from paring.train.cache import TeacherBatch, TeacherCache
from paring.train.checkpoint import Checkpoint
from paring.train.devices import batch_tokens, mixed_precision
from paring.train.loader import TeacherLoader, shuffled_batches
from paring.train.loop import train
from paring.train.schedule import Deadline, Schedule, Steps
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
    monkeypatch.setattr(schedule.time, "monotonic", lambda: clock.now)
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
    return original, teacher, sample, lambda seed=0: TeacherLoader(teacher, rows, encoder, seed)


def test_batches_are_of_similar_length_and_bounded(setting):
    masks = [batch["attention_mask"] for batch in setting[2]]
    assert sum(len(mask) for mask in masks) == 600
    assert max(mask.numel() for mask in masks) <= batch_tokens(CPU)
    assert sum(mask.sum() for mask in masks) > 0.9 * sum(mask.numel() for mask in masks)


def test_a_seed_fixes_the_batches_and_augmentation_brings_unseen_words(setting):
    first, again, other = ([it.inputs["input_ids"].tolist() for it in islice(setting[3](s), 12)] for s in (0, 0, 1))
    assert first == again != other
    tokens = {token for ids in first for row in ids for token in row}
    assert max(tokens) > models.VOCABULARY.index(models.FILLER[200])
    assert all(row[0] == 2 and row.count(3) == 1 for ids in first for row in ids)


def test_repeated_batches_come_from_the_cache(setting):
    batches = setting[3]()
    assert len(list(islice(batches, 250))) == 250
    assert 100 < len(batches.cache) < 220


def test_the_cache_spills_to_disk_and_then_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(cache, "MEMORY_BYTES", 10_000)
    monkeypatch.setattr(cache, "DISK_BYTES", 20_000)
    store = TeacherCache()
    for number in range(20):
        store.add(
            TeacherBatch({"ids": torch.tensor([number])}, torch.full((1000,), number * 1.0), {"a": torch.ones(number)})
        )
    kept = [store.get(index, CPU) for index in range(len(store))]
    assert [int(batch.inputs["ids"]) for batch in kept] == [0, 1, 17, 18, 19]
    assert all((it.outputs == it.inputs["ids"]).all() and len(it.hints["a"]) == it.inputs["ids"] for it in kept)


def test_training_stops_on_time_and_a_nan_batch_does_no_harm(setting, clock):
    original, teacher, _, batches = setting
    network, steps = original.copy(), count()

    def loss(student, batch):
        return teacher.loss(student, batch) * (torch.nan if next(steps) == 3 else 1)

    train(network, batches(), loss, rate=lambda _: 1e-5, steps=Steps(99, Deadline.after(12)), progress=clock.step)
    assert len(clock.messages) == 12
    assert all(parameter.isfinite().all() for parameter in network.parameters())


def test_one_pass_shrinks_the_student_and_beats_cutting_alone(setting, clock):
    original, teacher, _, batches = setting

    def pricing(network):
        return {it: Price(0, 1, (48 if it.attends else 1) * it.width / 96) for it, _ in network.sublayers()}

    student, costs = original.copy(), []
    teacher.attach(student)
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
    guide = SimpleNamespace(limits=[], keep=keep, can_recover=lambda _: next(verdicts, True), must_cut=lambda: False)
    run = Distillation(student, batches(), Schedule(), Deadline.after(450), clock.step, Checkpoint(None), {}, rate=5e-4)
    list(run.prune(pricing, guide, lambda: 0.5, 10_000, 0))
    assert costs[0] == costs[1] > costs[2]
    assert cost_of(student, pricing) <= 0.45 * cost_of(original, pricing)
    cutter = Cutter(untrained, pricing, teacher, 0)
    while (share := cost_of(student, pricing) / cost_of(untrained, pricing)) < 1:
        cutter.cut(max(0.8, share), list(islice(batches(), 20)), Exchange(0.0, {}))
    unseen = list(islice(batches(seed=1), 20))
    with torch.no_grad(), mixed_precision(CPU):
        losses = [sum(float(teacher.loss(it, batch)) for batch in unseen) for it in (student, untrained)]
    assert losses[0] < 0.9 * losses[1]


def test_batches_that_were_labelled_ahead_come_first_and_are_not_labelled_again(setting):
    ahead, plain = setting[3](), setting[3]()
    ahead.label_ahead(Steps(5), lambda _: None)
    plain.label_ahead(Steps(5), lambda _: None)
    given = [batch.inputs["input_ids"].tolist() for batch in islice(ahead, 5)]
    assert given == [plain.cache.get(index, CPU).inputs["input_ids"].tolist() for index in range(5)]
    assert len(ahead.cache) == 5


def shares_done(steps, clock, seconds):
    """Each step takes the next of these `seconds`."""
    shares = []
    while steps.remain():
        shares.append(steps.done)
        clock.now += next(seconds)
        steps.taken += 1
    return shares


def test_steps_are_fixed_from_the_pace_of_the_first_and_the_clock_is_only_a_deadline(clock):
    steady = shares_done(Schedule().steps("a", Deadline.after(1000)), clock, repeat(1))
    assert 950 < len(steady) <= 1000
    assert steady[-1] > 0.99
    faster = shares_done(Schedule().steps("a", Deadline.after(1000)), clock, chain(repeat(1, 100), repeat(0.1)))
    slower = shares_done(Schedule().steps("a", Deadline.after(1000)), clock, chain(repeat(1, 100), repeat(3)))
    assert faster == steady
    assert slower == steady[:400]


@pytest.mark.parametrize("pace", [1, 3, 2000])
def test_a_schedule_repeats_its_steps_on_a_machine_of_any_speed(clock, pace):
    first = Schedule()
    shares = shares_done(
        first.steps("a", Deadline.after(1000)), clock, chain(repeat(1, 100 * (pace < 9)), repeat(pace))
    )
    again = Schedule(first.values).steps("a", Deadline.after(1000))
    assert shares_done(again, clock, repeat(50)) == shares


@pytest.mark.parametrize(("seconds", "expected"), [((1.0, 3.0), True), ((3.0, 1.0), False), ((1.0, 1.1), False)])
def test_bfloat16_is_used_only_where_it_is_timed_to_be_faster(monkeypatch, seconds, expected):
    times = iter(seconds)
    monkeypatch.setattr(devices.timeit, "repeat", lambda *_, **__: [next(times)])
    assert devices._bfloat16_is_faster.__wrapped__() is expected
