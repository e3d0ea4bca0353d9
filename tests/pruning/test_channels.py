import copy

import models
import pytest
import torch
from torch import nn
from torch.nn import functional

from paring.ir.capture.program import capture, recapture
from paring.ir.counting import count_weights
from paring.ir.layers import Convolution
from paring.passes.prices import Price, cost_of
from paring.passes.pricing import weight_prices
from paring.pruning.importance import observe
from paring.pruning.momentum import Pruner
from paring.sources.decoder import Decoder
from paring.sources.edits import put_together, take_apart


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


def cut(network, share, batches, **regrowth):
    moments = observe(network, batches, torch.Generator().manual_seed(0))
    Pruner(network).drop(moments, pricing(network), share * cost_of(network, pricing), **regrowth)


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


def test_channels_with_the_most_momentum_regrow_in_the_bundle_that_has_it():
    original = models.captured(models.perceptron(8, 64, 64, 3), {"input": torch.randn(3, 8)})
    network, (first, second) = original.copy(), original.channel_groups()
    readers = [network.coupling.readers_of(it.name)[0] for it in (first, second)]
    layer = getattr(network.body, readers[0])
    layer.weight.data[:, 5] = 0
    momenta = {readers[0]: torch.ones(64, 64), readers[1]: torch.full((3, 64), 1e-6)}
    momenta[readers[0]][:, 5] = 100
    moments = observe(network, [{"input": torch.randn(256, 8)}], torch.Generator().manual_seed(0))
    plain = network.copy()
    prices = dict.fromkeys((first, second), Price(0, 0, 1))
    Pruner(plain).drop(moments, prices, 48)
    Pruner(network).drop(moments, prices, 48, 0.7, momenta)
    assert [a.units - b.units for a, b in zip(network.channel_groups(), plain.channel_groups(), strict=True)] == [16, 0]
    useless = next(original.parameters())[5]
    assert [bool((next(it.parameters()) == useless).all(1).any()) for it in (plain, network)] == [False, True]


@pytest.mark.parametrize(("family", "sizes"), [("llama", {(4, 16, 2), (160, 1, 1)}), ("gpt2", {(256, 1, 1)})])
def test_a_decoders_gated_neurons_and_shared_heads_are_cut_and_its_cache_still_works(family, sizes, tmp_path):
    model = Decoder(models.language_model(family))

    def step(length, past):
        cache = {name: torch.randn(3, heads, past, size) for name, (heads, size) in model.caches().items()}
        return models.batch(*[length] * 3) | {"attention_mask": torch.ones(3, length + past).long()} | cache

    original = models.captured(model, step(5, 7))
    assert {(it.units, it.size, it.parts) for it in original.channel_groups()} == sizes
    assert any("Attention is not pruned" in note for note in original.untouched) == (family == "gpt2")
    network = original.copy()
    cut(network, -9, [step(30, 0)])
    assert {it.units for it in network.channel_groups()} == ({2, 4} if family == "llama" else {4})
    inputs = step(2, 9)
    file = models.exported(original, network, tmp_path, step(5, 7))
    torch.testing.assert_close(models.run_file(file, inputs), network(**inputs), atol=1e-4, rtol=1e-4)


def test_a_wrong_reading_of_the_graph_is_caught_by_a_trial_cut(monkeypatch):
    monkeypatch.setattr("paring.ir.capture.coupling._POINTWISE", {"flip"})

    class Flipped(Residual):
        def forward(self, x):
            return self.b(self.a(self.stem(x)).flip(1)).mean((2, 3))

    network = capture(copy.deepcopy(models.with_statistics(Flipped())), images(), [])[0]
    assert not network.channel_groups()
    assert any("trial cut" in note for note in network.untouched)
