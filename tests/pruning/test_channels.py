import copy

import models
import pytest
import torch
from torch import nn
from torch.nn import functional

from paring.ir.capture.program import capture, recapture
from paring.ir.counting import count_weights
from paring.ir.layers import Convolution
from paring.passes.prices import cost_of
from paring.passes.pricing import weight_prices
from paring.pruning.importance import observe
from paring.pruning.momentum import drop, regrow
from paring.pruning.reserve import Reserve
from paring.sources.edits import put_together, take_apart
from paring.tasks.classification import Classification
from paring.train.teacher import Teacher


def block(inputs, outputs, reach=3, **settings):
    convolution = nn.Conv2d(inputs, outputs, reach, padding=reach // 2, bias=False, **settings)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.a, self.b, self.head = block(3, 32), block(32, 48), block(48, 32), nn.Linear(32 * 4, 5)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.b(self.a(x))
        return self.head(functional.adaptive_avg_pool2d(x, 2).view(-1, 128))


class Concatenated(nn.Module):
    """As in a DenseNet, the norm comes after the concatenation."""

    def __init__(self):
        super().__init__()
        self.stem, self.a, self.norm = block(3, 32), block(32, 48), nn.BatchNorm2d(80)
        self.b, self.head = block(80, 32, 1), nn.Linear(32, 5)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.b(self.norm(torch.cat([x, self.a(x)], 1)).relu()).mean((2, 3)))


class Depthwise(nn.Module):
    """An inverted residual, with squeeze and excitation."""

    def __init__(self):
        super().__init__()
        self.stem, self.widen, self.each = block(3, 32), block(32, 96, 1), block(96, 96, groups=96)
        self.squeeze, self.excite, self.narrow = nn.Linear(96, 32), nn.Linear(32, 96), nn.Conv2d(96, 32, 1)
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        x = self.stem(x)
        wide = functional.hardswish(self.each(self.widen(x)))
        gates = self.excite(functional.silu(self.squeeze(wide.mean((2, 3))))).sigmoid()
        return self.head((x + self.narrow(wide * gates.view(-1, 96, 1, 1))).amax((2, 3)))


def grouped():
    layers = block(3, 64), block(64, 96, groups=4), block(96, 32, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, 5))


class Shuffled(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.a, self.norm = block(3, 32), block(32, 48), nn.GroupNorm(4, 48)
        self.b, self.head = block(48, 32), nn.Linear(32, 5)

    def forward(self, x):
        x = self.stem(x).unflatten(1, (2, 16)).transpose(1, 2).flatten(1, 2)
        return self.head(self.b(self.norm(self.a(x))).mean((2, 3)))


def images(rows=3):
    return {"x": torch.randn(rows, 3, 8, 8)}


def pricing(network):
    return weight_prices(network, tables=False)


def cut(network, share, batches):
    statistics = observe(network, Classification(), batches, torch.Generator().manual_seed(0))
    return drop(network, Reserve.of(network), statistics, pricing(network), share * cost_of(network, pricing))


def error(network, original, inputs):
    with torch.no_grad():
        expected = original(**inputs)
        return float((network(**inputs) - expected).norm() / (expected - expected.mean(0)).norm())


@pytest.mark.parametrize(
    ("make", "widths"),
    [
        (Residual, [32, 48]),
        (Concatenated, [32, 48, 32]),
        (Depthwise, [32, 96, 32]),
        (grouped, [64, 96, 32]),
        (Shuffled, [32]),
    ],
)
def test_coupled_channels_go_together_on_fast_widths_and_export_and_reopen(make, widths, tmp_path):
    model = models.with_statistics(make())
    original = models.captured(model, images())
    assert [group.units for group in original.channel_groups()] == widths
    network = original.copy()
    cut(network, -9, [images(32)])
    assert {group.units for group in network.channel_groups()} == {4}
    network = original.copy()
    cut(network, 0.63, [images(32)])
    assert count_weights(network, tables=True) < 0.8 * count_weights(original, tables=True)
    assert all(group.units % 16 == 0 or group.units in (4, 8) for group in network.channel_groups())
    inputs = images(5)
    file = models.exported(original, network, tmp_path, images())
    torch.testing.assert_close(models.run_file(file, inputs), network(**inputs), atol=1e-4, rtol=1e-4)
    reopened = recapture(make().eval(), images(), [])
    put_together(reopened, *take_apart(network), {})
    torch.testing.assert_close(reopened(**inputs), network(**inputs))
    torch.testing.assert_close(original(**inputs), model(inputs["x"]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("groups", [1, 4])
@torch.no_grad()
def test_of_twin_channels_one_is_kept_and_the_refit_does_the_work_of_both(groups):
    first, second = nn.Conv2d(16, 32, 3), nn.Conv2d(32, 4, 3, padding=1, groups=groups)
    first.weight[1::2], first.bias[1::2] = 2 * first.weight[::2], 2 * first.bias[::2]
    batches = [{"input": torch.randn(64, 16, 6, 6)} for _ in range(3)]
    original = models.captured(nn.Sequential(first, nn.ReLU(), second, nn.Flatten()), batches[0])
    network = original.copy()
    cut(network, 0.51, batches[1:])
    kept = next(iter(network.find(Convolution).values())).weight.flatten(1)
    assert len(functional.normalize(kept).round(decimals=4).unique(dim=0)) == len(kept) == 16
    assert error(network, original, batches[0]) < 0.1


@pytest.mark.parametrize("make", [Residual, Concatenated, Depthwise, grouped])
def test_channels_of_an_earlier_cut_regrow_within_the_budget_and_change_no_answer(make, device):
    original = models.captured(models.with_statistics(make()), images()).to(device)
    batches = [{"x": images(32)["x"].to(device)} for _ in range(2)]
    network, teacher = original.copy(), Teacher(original, Classification(), batches)
    reserve = cut(network, 0.3, batches)
    for parameter in network.parameters():  # as training would
        parameter.data *= 1.02
    before, budget = network.copy(), 0.9 * cost_of(original, pricing)
    shares = {group.name: 1.0 for group in network.channel_groups()}
    regrow(network, reserve, shares, pricing, budget, list(map(teacher.label, batches)), teacher.loss)
    assert cost_of(before, pricing) < cost_of(network, pricing) <= budget
    assert error(network, before, batches[0]) < 1e-4


def test_the_channels_that_regrow_are_those_with_a_gradient_in_the_group_with_the_momentum():
    model, batches = models.perceptron(8, 64, 64, 3), [{"input": torch.randn(256, 8)}]
    model[0].bias.data[:16] = -100  # these never fire
    original = models.captured(model, batches[0])
    network, teacher = original.copy(), Teacher(original, Classification(), batches)
    reserve, (first, second) = cut(network, 0.1, batches), network.channel_groups()
    shares = {first.name: 1.0, second.name: 1e-6}
    budget = cost_of(network, pricing) + 17 * pricing(network)[first].per_unit
    regrow(network, reserve, shares, pricing, budget, [teacher.label(batches[0])], teacher.loss)
    assert [group.units for group in network.channel_groups()] == [first.units + 16, second.units]
    writer = getattr(network.body, next(iter(network.coupling.writers)))
    assert writer.bias.min() > -100
    assert all((model[0].weight == row).all(1).any() for row in writer.weight)


def test_a_wrong_reading_of_the_graph_is_caught_by_a_trial_cut(monkeypatch):
    monkeypatch.setattr("paring.ir.capture.coupling.POINTWISE", {"flip"})

    class Flipped(Residual):
        def forward(self, x):
            return self.b(self.a(self.stem(x)).flip(1)).mean((2, 3))

    network = capture(copy.deepcopy(models.with_statistics(Flipped())), images(), [])[0]
    assert not network.channel_groups()
    assert any("trial cut" in note for note in network.untouched)
