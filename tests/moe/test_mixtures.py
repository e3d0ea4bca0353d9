import copy
from dataclasses import replace

import models
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from paring.backends.onnx.dispatch import branches_model, set_fused
from paring.backends.onnx.experts import can_fuse
from paring.backends.onnx.profile import session_of
from paring.ir.capture.feed_forward import lift_feed_forwards
from paring.ir.experts import Neurons
from paring.ir.feed_forward import feed_forward_layers
from paring.ir.layers import Layer, Linear
from paring.ir.sublayer import FeedForward
from paring.moe.convert import share_out, split_network
from paring.moe.grouping import balanced
from paring.moe.skips import make_up_for_skips
from paring.moe.split import SplitConfig, split_layer
from paring.quantization.calibrate import calibrate_network
from paring.serve.precision import Precision
from paring.serve.routing import Routing
from paring.sources.edits import put_together, take_apart

ACTIVATIONS = {"relu": torch.relu, "gelu": nn.functional.gelu, "silu": nn.functional.silu}


def dense_layer(activation="relu", gated=False, width=32, neurons=256):
    first, last = (torch.randn(*shape) / 6 for shape in ((neurons * (1 + gated), width), (width, neurons)))
    expand, project = Linear(first, torch.randn(len(first)) / 3), Linear(last, torch.randn(width))
    return FeedForward("layer", expand, Neurons(activation, gated), project).requires_grad_(False)


def split(layer, router="flat", inputs=None, previous=None, **changes):
    routing = Routing(
        experts=14, size=16, shared=32, active=2, router=router, rank=3, groups=7 if router == "tree" else 1
    )
    routing = replace(routing, **changes)
    inputs = torch.randn(600, 32) if inputs is None else inputs
    split_layer(layer, routing, inputs, previous, torch.Generator().manual_seed(0))
    return layer.experts.requires_grad_(False)


def brute_force(layer, inputs, blocks):
    """Each block's sum, one neuron at a time."""
    function, sums, routed = (
        ACTIVATIONS[layer.mixer.activation],
        torch.zeros(len(inputs), blocks),
        layer.experts.routing.routed,
    )
    for neuron in range(routed):
        rows = range(neuron * layer.mixer.reads, (neuron + 1) * layer.mixer.reads)
        gate, *value = (inputs @ layer.expand.weight[row] + layer.expand.bias[row] for row in rows)
        output = function(gate) * (value[0] if value else 1)
        sums[:, neuron * blocks // routed] += (output[:, None] * layer.project.weight[:, neuron]).square().sum(1)
    return sums


def picked(on):
    return [set(row.nonzero()[:, 0].tolist()) for row in on]


def top(sums, count):
    return [set(row.tolist()) for row in sums.topk(count).indices]


@pytest.mark.parametrize(("activation", "gated"), [("relu", False), ("gelu", False), ("silu", True)])
def test_a_flat_router_of_full_rank_picks_the_highest_sums_of_activations(activation, gated):
    layer, inputs = dense_layer(activation, gated), torch.randn(50, 32)
    experts = split(layer, rank=32)
    summary, on, _ = experts.route(inputs, None)
    sums = brute_force(layer, inputs, experts.routing.experts)
    torch.testing.assert_close(experts.router(summary, None, experts.routing), sums, rtol=1e-3, atol=1e-3)
    assert picked(on) == top(sums, experts.routing.active)


def test_a_tree_picks_the_highest_sums_within_the_groups_with_the_highest_sums():
    layer, inputs = dense_layer(), torch.randn(700, 4) @ torch.randn(4, 32)  # the coarse step sees all of these
    experts = split(layer, "tree", inputs[:600], rank=12)
    routing, inputs = experts.routing, inputs[600:]
    opened = top(brute_force(layer, inputs, routing.groups), routing.open_groups)
    sums = brute_force(layer, inputs, routing.experts).detach()
    for row, groups in zip(sums, opened, strict=True):
        row[[expert for expert in range(routing.experts) if expert // 2 not in groups]] = -1
    assert 1 < routing.open_groups < routing.groups
    found = picked(experts.route(inputs, None)[1])
    assert sum(a == b for a, b in zip(found, top(sums, routing.active), strict=True)) >= 95


def test_in_a_chain_the_expert_before_selects_what_the_summary_lacks():
    before = torch.randint(14, (2100,))
    inputs = torch.randn(14, 32)[before] + torch.randn(2100, 1) * torch.randn(32) / 3
    errors = {}
    for name, changes in {"flat": {}, "chain": {"follows": "before", "states": 14}}.items():
        layer = dense_layer()
        experts = split(layer, name, inputs[:2000], before[:2000] if changes else None, rank=4, **changes)
        summary, wanted = experts.router.summarise(inputs[2000:]), brute_force(layer, inputs[2000:], 14)
        errors[name] = (experts.router(summary, before[2000:], experts.routing) - wanted).norm() / wanted.norm()
    assert errors["chain"] < 0.15 < 0.3 < errors["flat"]


def test_neurons_that_fire_together_share_an_expert_and_steady_ones_the_shared_one():
    layer, topics = dense_layer(), torch.randperm(256) // 16
    layer.expand = Linear(torch.eye(32)[topics] * (topics < 14)[:, None], torch.where(topics < 14, -0.5, 1.0))
    experts = split(layer, inputs=torch.eye(32)[torch.randint(14, (600,))], rank=16, active=1)
    read = layer.expand.weight.argmax(1)[:224].view(14, 16)
    assert (read == read[:, :1]).all()
    assert (layer.expand.bias[224:] == 1).all()
    assert experts.routing.shared == 32


def test_a_balanced_assignment_fills_each_column_and_serves_the_keenest_first():
    gains = torch.tensor([[9.0, 0.0], [2.0, 1.0], [5.0, 0.0]])
    assert balanced(gains, torch.tensor([2, 1])).tolist() == [0, 1, 0]


def test_in_eval_mode_torch_skips_the_work_and_gives_the_same():
    layer, inputs = dense_layer("silu", gated=True), torch.randn(40, 32)
    split(layer)
    outputs, work = {}, {}
    for training in (True, False):
        with FlopCounterMode(display=False) as counter:
            outputs[training] = layer.train(training)(inputs)
        work[training] = counter.get_total_flops()
    torch.testing.assert_close(outputs[False], outputs[True], rtol=1e-4, atol=1e-4)
    assert work[False] < 0.36 * work[True]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("activation", "gated", "router", "precision"),
    [
        ("relu", False, "flat", None),
        ("gelu", False, "tree", None),
        ("silu", True, "flat", None),
        ("gelu", True, "flat", None),
        ("gelu", False, "tree", Precision()),
        ("relu", False, "flat", Precision(4, None, 16)),
        ("silu", True, "flat", Precision(4, 8, 16)),
        ("relu", False, "flat", Precision(3, 8, 16)),
        ("gelu", False, "flat", Precision(8, 8, 16)),
    ],
)
def test_the_runtime_gives_what_torch_does(activation, gated, router, precision, fused):
    layer = dense_layer(activation, gated)
    experts = split(layer, router, fused=fused)
    experts.rest = Linear(torch.randn_like(experts.rest.weight))
    if precision:
        holder = models.captured(nn.Linear(32, 32), {"input": torch.randn(3, 32)})
        holder.body.linear_weight = layer
        calibrate_network(holder, [{"input": torch.randn(500, 32)}], dict.fromkeys(holder.find(Layer), precision))
    session = session_of(model := branches_model([layer]), 1)
    operators = {node.op_type for node in model.graph} & {"MoE", "QMoE"}
    assert operators == ({"QMoE" if precision else "MoE"} if fused and can_fuse(layer) else set())
    assert can_fuse(layer) == (precision != Precision() and (activation, gated) != ("gelu", True))
    for inputs in (torch.randn(1, 32), torch.randn(70, 32)):
        gaps = (torch.from_numpy(session({"0": inputs.numpy()})) - layer(inputs)).abs().amax(1)
        assert gaps.quantile(0.9) < (0.05 if precision else 3e-3)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.gate, self.out = nn.Linear(32, 256), nn.Linear(32, 256), nn.Linear(256, 32)

    def forward(self, x):
        return x + self.out(self.value(x) * nn.functional.gelu(self.gate(x)))


class Coupled(nn.Sequential):
    def forward(self, input):
        return self[1](self[0](input).softmax(-1))


def stack_of(*parts):
    return nn.Sequential(*parts).eval(), lambda: {"input": torch.randn(200, 32)}


CASES = {
    "encoder": lambda: (models.bert(num_hidden_layers=3), lambda: models.batch(*range(3, 20))),
    "plain stack": lambda: stack_of(models.perceptron(32, 256, 64, 256, 64, 5)),
    "gated": lambda: stack_of(Gated(), Coupled(nn.Linear(32, 128), nn.Linear(128, 32)), Gated()),
}


@pytest.mark.parametrize(("name", "router"), [("encoder", "chain"), ("plain stack", "chain"), ("gated", "tree")])
@torch.no_grad()
def test_a_network_with_all_on_is_the_dense_one_and_with_some_on_exports_and_reopens(name, router, tmp_path):
    model, draw = CASES[name]()
    example, batches, held_out = draw(), [draw() for _ in range(8)], draw()
    dense = models.captured(model, example)
    reopened, wanted = copy.deepcopy(dense), dense(**held_out)
    lift_feed_forwards(dense, example, chained=router == "chain")
    assert len(feed_forward_layers(dense)) == (3 if name == "encoder" else 2)
    whole = split_network(dense, SplitConfig(1.0, router, 16), batches, 0, print)[0]
    torch.testing.assert_close(whole.eval()(**held_out), wanted, rtol=1e-4, atol=1e-4)

    network, splits = split_network(dense, SplitConfig(0.5, router, 16), batches, 0, print)
    first, *others = layers = feed_forward_layers(network)
    share_out(network, 0.5, splits, dict.fromkeys(others, 1.0) | {first: 100.0})
    routings = [layer.experts.routing for layer in layers.values()]
    assert routings[0].active > routings[-1].active
    assert (routings[1].follows is not None) == (router == "chain")
    before = (network(**held_out) - wanted).square().mean()
    make_up_for_skips(network, dense, batches, [draw()], print)
    given = network(**held_out)
    assert (given - wanted).square().mean() < before
    for fused in (False, True):
        set_fused(layers.values(), fused)
        file = models.exported(dense, network, tmp_path, example)
        assert (models.run_file(file, held_out) - given).abs().amax(1).median() < 3e-3
    put_together(reopened, *take_apart(network), example)
    torch.testing.assert_close(reopened.eval()(**held_out), given, rtol=1e-4, atol=1e-4)
