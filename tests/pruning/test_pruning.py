import models
import numpy as np
import pytest
import torch
from models import quantize_layers, quantize_tables

from paring.ir.capture.program import recapture
from paring.ir.stack import Stack
from paring.passes.prices import Price, cost_of
from paring.pruning.allocation import units_to_keep
from paring.pruning.cuts import Cutter, Exchange
from paring.pruning.folding import fold_entries
from paring.pruning.importance import observe
from paring.pruning.momentum import drop, momentum_shares, regrow
from paring.pruning.reserve import Reserve
from paring.pruning.width import prune_width
from paring.sources.edits import put_together, take_apart
from paring.tasks import Classification
from paring.train.teacher import Teacher


def pricing(network):
    return {
        layer: Price(0.0, 1.0, (48.0 if layer.attends else 1.0) * layer.width / 96) for layer, _ in network.sublayers()
    }


def batches(count=6):
    return [models.batch(*range(6, 38)) for _ in range(count)]


def layers(network):
    return [layer for layer, _ in network.sublayers()]


def observed(network):
    return observe(network, Classification(), batches(), torch.Generator().manual_seed(0))


def cut(network, budget):
    drop(network, Reserve.of(network), observed(network), pricing(network), budget)


def error(network, original):
    inputs = batches(1)[0]
    with torch.no_grad():
        expected = original(**inputs)
        return float((network(**inputs) - expected).norm() / (expected - expected.mean(0)).norm())


@pytest.fixture(scope="module", params=[models.bert, lambda: models.stirred(models.HandWritten())], ids=["post", "pre"])
def source(request):
    torch.manual_seed(0)
    model = request.param()
    return model, models.captured(model)


@pytest.fixture
def original(source):
    return source[1].copy()


@torch.no_grad()
def test_twin_and_dead_neurons_go_first_and_the_refit_makes_up_for_them(original):
    layer = layers(original)[1]
    half = layer.units // 2
    layer.expand.weight[half:], layer.expand.bias[half:] = layer.expand.weight[:half], layer.expand.bias[:half]
    layer.expand.weight[0], layer.expand.bias[0] = 0, -50
    layer.project.weight[:, half:] = layer.project.weight[:, :half]
    network = original.copy()
    twins = layers(network)[1]
    drop(network, Reserve.of(network), {twins: observed(network)[twins]}, {twins: Price(0, 0, 1)}, half)
    assert twins.expand.weight.shape == (half, 96)
    assert len(twins.expand.weight.unique(dim=0)) >= 0.85 * half
    assert error(network, original) < 0.1


def test_the_dearer_of_two_equal_layers_is_cut_more(original):
    cheap, dear = layers(original)[1::2]
    saliencies = np.linspace(1, 2, cheap.units) ** 4
    prices = {cheap: Price(0, 0, 1), dear: Price(0, 0, 3)}
    kept = units_to_keep({cheap: saliencies, dear: saliencies}, prices, budget=2 * cheap.units)
    assert kept[cheap] > kept[dear]
    assert kept[cheap] % 16 == kept[dear] % 16 == 0
    assert 2 * cheap.units - 48 < kept[cheap] + 3 * kept[dear] <= 2 * cheap.units


def test_a_block_with_a_high_fixed_cost_goes_as_a_whole(original):
    light, heavy = layers(original)[1::2]
    saliencies = np.ones(light.units)
    kept = units_to_keep({light: saliencies, heavy: saliencies}, {light: Price(0, 0, 1), heavy: Price(0, 500, 1)}, 600)
    assert kept == {light: light.units, heavy: 0}


def test_an_impossible_budget_leaves_a_working_network(original, tmp_path):
    network = original.copy()
    cut(network, 0.0)
    assert sorted(layer.units for layer in layers(network)) == [0, 0, 1, 16]
    inputs = models.batch(17, 2, 9)
    actual = models.run_file(models.exported(original, network, tmp_path), inputs)
    torch.testing.assert_close(actual, network(**inputs), atol=1e-4, rtol=1e-4)


def test_pruning_by_90_percent_shrinks_the_file_to_match(original, tmp_path):
    network = original.copy()
    cut(network, 0.1 * cost_of(network, pricing))
    before, after = (models.exported(original, n, tmp_path / str(id(n))).stat().st_size for n in (original, network))
    in_layers = 4 * sum(p.numel() for layer in layers(original) for p in layer.parameters())
    assert before - after > 0.85 * in_layers


def test_regrowth_follows_momentum_keeps_the_budget_and_changes_no_answer(original):
    network = original.copy()
    teacher = Teacher(original, Classification(), batches(2))
    reserve, statistics = Reserve.of(network), observed(network)
    first, second = layers(network)[1::2]
    for layer in (first, second):
        reserve = drop(network, reserve, {layer: statistics[layer]}, {layer: Price(0, 0, 1)}, 32)
    pruned = network.copy()
    momentum = {
        layer.project.weight: torch.full_like(layer.project.weight, size / layer.project.weight.norm().item())
        for layer, size in ((first, -3.0), (second, 1.0))
    }
    shares, budget = momentum_shares(network, momentum), cost_of(network, pricing) + 70
    regrow(network, reserve, shares, pricing, budget, list(map(teacher.label, batches(2))), teacher.loss)
    first, second = layers(network)[1::2]
    assert (first.units, second.units) == (32 + 48, 32 + 16)
    assert error(network, pruned) < 1e-4
    known = layers(original)[1].expand.weight
    assert all((known == row).all(1).any() for row in first.expand.weight)
    assert len(first.expand.weight.unique(dim=0)) == first.units


def test_narrowing_by_one_channel_loses_next_to_nothing_and_more_loses_more(original):
    errors = []
    for width in (95, 64):
        network = original.copy()
        (stack,) = network.find(Stack).values()
        prune_width(network, Classification(), stack, width, batches(), torch.Generator().manual_seed(0))
        assert {layer.project.weight.shape[0] for layer in stack.sublayers} == {width}
        errors.append(error(network, original))
    assert errors[0] < 0.2
    assert errors[0] < errors[1] < 0.9


def test_a_network_cut_both_ways_exports_and_reopens_to_the_same_answers(source, original, tmp_path):
    network = original.copy()
    teacher = Teacher(original, Classification(), batches(2))
    (stack,) = network.find(Stack).values()
    prune_width(network, Classification(), stack, 64, batches(), torch.Generator().manual_seed(0))
    cost = cost_of(network, pricing)
    Cutter(network, pricing, teacher, 0).cut(0.6, [teacher.label(b) for b in batches()], Exchange(0.0, {}))
    assert 0.4 * cost < cost_of(network, pricing) <= 0.6 * cost
    fold_entries(network, batches())
    inputs = models.batch(17, 2, 9)
    actual = models.run_file(models.exported(original, network, tmp_path), inputs)
    torch.testing.assert_close(actual, network(**inputs), atol=1e-4, rtol=1e-4)

    quantize_tables(network, 4, inputs["input_ids"].flatten().bincount(minlength=len(models.VOCABULARY)))
    quantize_layers(network, batches(1))
    edits, tensors = take_apart(network)
    reopened = recapture(source[0], models.batch(8, 3, 5), list(edits.units))
    put_together(reopened, edits, tensors, {})
    torch.testing.assert_close(reopened(**inputs), network(**inputs))
