import itertools
import math

import models
import numpy as np
import pytest
import torch
from torch import nn

from paring.ir.blocks import run_blocks, split_into_blocks
from paring.ir.quantized import QuantizedLayer
from paring.ir.quantizers import ActivationQuantizer
from paring.quantization.bit_widths import Sensitivity, as_asked, weight_bytes
from paring.quantization.stages import Stages, rounded
from paring.quantization.weights import spanning
from paring.serve.precision import Precision
from paring.tasks import Classification
from paring.train import retrain as retraining
from paring.train.retrain import retrain
from paring.train.schedule import Deadline, Schedule

AMPLE = 1e5  # seconds


def stages_for(model, draw, progress=lambda _: None):
    float_model = models.captured(model, draw()).requires_grad_(False)
    batches = (draw() for _ in itertools.count())
    held_out = [draw() for _ in range(4)]
    return Stages(
        float_model,
        split_into_blocks(float_model),
        Classification(),
        batches,
        math.inf,
        held_out,
        np.random.default_rng(0),
        progress,
    )


def correlated(width):
    mixing = torch.randn(12, width) / 3
    return lambda: {"input": torch.randn(64, 12) @ mixing + 0.1 * torch.randn(64, width)}


def error(stages, network, batch):
    return float(stages.task.divergence(network(**batch), stages.float_model(**batch)))


def test_scales_span_the_values_and_weights_are_symmetric_without_groups():
    weight, least = torch.tensor([[-1.0, 0.5, 2.0, 0.0] * 4]), torch.tensor(0.0)
    assert float(spanning(weight, Precision(4, 8, 16), least).log_scale.exp()) == pytest.approx(3 / 15)
    symmetric = spanning(weight, Precision(2), least)
    levels = symmetric.values(torch.arange(4.0)[None])
    torch.testing.assert_close(levels, torch.tensor([[-2, -2 / 3, 2 / 3, 2]]))


def test_the_range_gives_exact_integers_and_the_gradients_of_the_plain_formula():
    quantizer = ActivationQuantizer(3, torch.tensor(-1.0), torch.tensor(2.2))
    inputs, direction = torch.randn(500, requires_grad=True), torch.randn(500)
    scale, zero = quantizer.log_scale.exp(), quantizer.offset + (quantizer.offset.round() - quantizer.offset).detach()
    steps = inputs / scale + zero
    rounded = steps + (steps.round() - steps).detach()
    expected = (rounded.where((rounded > -0.5) & (rounded < 7.5), rounded.detach().clamp(0, 7)) - zero) * scale
    torch.testing.assert_close(quantizer(inputs), expected)
    leaves = [inputs, quantizer.log_scale, quantizer.offset]
    torch.testing.assert_close(*(torch.autograd.grad(it, leaves, direction) for it in (quantizer(inputs), expected)))


def test_blocks_are_residual_branches_and_together_are_the_network():
    network, inputs = models.captured(models.bert()), models.batch(9, 4, 7)
    blocks = split_into_blocks(network)
    assert [len(block.layers) for block in blocks] == [2, 2, 2, 2, 1, 1]
    torch.testing.assert_close(run_blocks(blocks, network, inputs), network(**inputs), atol=0, rtol=0)


def test_a_layer_that_runs_twice_lies_in_one_block():
    shared, inputs = nn.Linear(8, 8), {"input": torch.randn(3, 8)}
    network = models.captured(nn.Sequential(shared, nn.Tanh(), nn.Linear(8, 8), shared, nn.Linear(8, 2)), inputs)
    assert [len(block.layers) for block in split_into_blocks(network)] == [2, 1]


@pytest.mark.parametrize("precision", [Precision(3, 4), Precision(3, None, 16)])
def test_compensation_beats_nearest_rounding_and_retraining_beats_both(precision):
    draw = correlated(48)
    stages = stages_for(models.perceptron(48, 64, 64, 64, 10), draw)
    widths = as_asked(stages.float_model, stages.blocks, stages.task, precision)
    nearest, calibrated = (
        rounded(stages.float_model, widths, None, stages.take(4)),
        stages.calibrate(widths, None, AMPLE),
    )
    retrained = stages.retrain(calibrated, Deadline.after(AMPLE), 150, 0.0)
    unseen = {"input": torch.cat([draw()["input"] for _ in range(50)])}
    errors = [error(stages, network, unseen) for network in (nearest, calibrated, retrained)]
    assert errors[1] < 0.6 * errors[0]
    assert errors[2] < 0.98 * errors[1]


def test_only_one_block_is_unfrozen_at_a_time_and_the_float_model_never_changes(monkeypatch):
    stages = stages_for(models.bert(), lambda: models.batch(9, 4, 7))
    before = {name: tensor.clone() for name, tensor in stages.float_model.state_dict().items()}
    unfrozen, most = set(), []
    unfreeze, freeze = QuantizedLayer.unfreeze, QuantizedLayer.freeze
    monkeypatch.setattr(
        QuantizedLayer, "unfreeze", lambda it: (unfreeze(it), unfrozen.add(it), most.append(len(unfrozen)))
    )
    monkeypatch.setattr(QuantizedLayer, "freeze", lambda it: (freeze(it), unfrozen.remove(it)))
    calibrated = stages.calibrate(as_asked(stages.float_model, stages.blocks, stages.task, Precision(3)), None, 0)
    network = stages.retrain(calibrated, Deadline.after(AMPLE), 3, 0.0)
    assert (max(most), len(most)) == (2, 10)
    assert {layer.weight.dtype for layer in network.find(QuantizedLayer).values()} == {torch.uint8}
    torch.testing.assert_close(stages.float_model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("size", [0.0, 1.0, 1e6])
def test_four_identical_samples_and_a_dead_channel_break_no_factorisation(size):
    inputs = {"input": (size * torch.randn(1, 32) * (torch.arange(32) > 0)).repeat(4, 1)}
    stages = stages_for(models.perceptron(32, 32, 32, 4), lambda: inputs)
    network = stages.calibrate(as_asked(stages.float_model, stages.blocks, stages.task, Precision(4)), None, 0)
    wanted = stages.float_model(**inputs)
    assert (network(**inputs) - wanted).norm() < 0.05 * wanted.norm()


def test_a_huge_negative_mask_poisons_no_range():
    stages = stages_for(models.stirred(models.HandWritten()), lambda: models.batch(*range(2, 30)))
    network = stages.calibrate(as_asked(stages.float_model, stages.blocks, stages.task, Precision(8)), None, 0)
    assert max(float(quantizer.scale()) for quantizer in network.find(ActivationQuantizer).values()) < 1
    assert error(stages, network, models.batch(3, 25, 9)) < 1e-3


class Walker(nn.Module):
    """Training moves it steadily from 0 past 1."""

    def __init__(self):
        super().__init__()
        self.place = nn.Parameter(torch.zeros(()))
        self.steps = 0

    def walk(self, error, steps=math.inf, seconds=math.inf, threshold=0.0):
        def loss(_):
            self.steps += 1
            return -self.place

        limits = {"steps": Schedule().steps("walk", Deadline.after(seconds), steps), "threshold": threshold}
        common = {"error": lambda: error(self.place.item()), "progress": lambda _: None} | limits
        return retrain(self, itertools.repeat(0), loss, rates={self.place: 0.02}, **common)


def test_the_closest_state_is_kept_not_the_last():
    walker, seen = Walker(), []
    assert walker.walk(lambda place: seen.append(place) or abs(place - 1), steps=200)
    assert walker.steps == 200
    assert walker.place.item() == min(seen, key=lambda place: abs(place - 1)) != seen[-1]


def test_retraining_stops_at_the_threshold():
    walker = Walker()
    walker.walk(lambda place: max(0.0, 1 - place), steps=400, threshold=0.5)
    assert walker.steps == 400 / retraining._CHECKS
    untouched = Walker()
    assert not untouched.walk(lambda _: 0.1, steps=400, threshold=0.5)
    assert untouched.steps == 0


def test_retraining_stops_at_the_time_limit(monkeypatch):
    walker = Walker()
    monkeypatch.setattr("paring.train.schedule.time.monotonic", lambda: walker.steps)
    walker.walk(lambda place: 9 - place, seconds=100)
    assert 95 <= walker.steps <= 100


class Lopsided(nn.Module):
    """Two branches of one size, of which one hardly reaches the output."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet = models.perceptron(64, 64, 64), models.perceptron(64, 64, 64)

    def forward(self, input):
        return self.loud(input) + 0.01 * self.quiet(input.flip(1))


def test_a_size_budget_gives_the_bits_to_the_sensitive_layers():
    stages = stages_for(Lopsided(), lambda: {"input": torch.randn(64, 64)})
    asked = as_asked(stages.float_model, stages.blocks, stages.task, Precision(4))
    budget = weight_bytes(stages.float_model, asked)
    widths = Sensitivity(
        stages.float_model, stages.blocks, stages.task, asked, stages.take(2), lambda _: None
    ).widths_within(budget)
    assert weight_bytes(stages.float_model, widths) <= budget
    assert [precision.weight_bits for precision in widths.layers.values()] == [6, 6, 2, 2]
