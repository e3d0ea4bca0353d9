"""The simulation, the integer reference and the exported file compute the same thing."""

from functools import partial

import models
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from paring.backends.onnx.exporter import OnnxExporter
from paring.ir.capture.program import recapture
from paring.ir.layers import Convolution, Layer
from paring.ir.quantized import QuantizedAdd, QuantizedLayer
from paring.quantization.calibrate import calibrate_network
from paring.quantization.reference import run_in_integers
from paring.serve.precision import Precision
from paring.sources.edits import put_together, take_apart

LEVELS = (onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL)


class Residual(nn.Module):
    def __init__(self, channels=8, window=3, stride=2, gap=1, groups=1, hidden=20):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, channels, window, stride, window // 2), nn.BatchNorm2d(channels), nn.ReLU()
        )
        self.pool = nn.MaxPool2d(2, 1)
        self.branch = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding="same", dilation=gap, groups=groups, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 1),
        )
        self.head = models.perceptron(channels * 4, hidden, 5)

    def forward(self, input):
        x = self.pool(self.stem(input))
        x = (x + self.branch(x)).relu()
        return self.head(x[:, :, 1:3, -2:].reshape(x.shape[0], -1))


def integers(original, inputs, choose):
    network = original.copy()
    precisions = {path: choose(isinstance(it, Convolution)) for path, it in original.find(Layer).items()}
    calibrate_network(network, [inputs], precisions)
    return network


def one_step_of_each_layer(network, inputs):
    """For each row, how far the outputs move if one layer's inputs are all a step off, summed over the layers."""
    simulated, moves = network(**inputs), 0
    for layer in network.find(QuantizedLayer).values():

        def nudged(layer, arguments):
            step = arguments[0].abs().max() / 2 ** ((layer.precision.activation_bits or 8) - 1)
            return arguments[0] + step * torch.randn_like(arguments[0]).sign()

        with layer.register_forward_pre_hook(nudged):
            moves = moves + (network(**inputs) - simulated).abs().flatten(1).amax(1)
    return moves


@torch.no_grad()
def assert_all_agree(network, file, inputs):
    """A value on the boundary between two integers can tip a row. Most rows are equal, and none is more than tipped."""
    simulated, tipped = network(**inputs), one_step_of_each_layer(network, inputs).median()
    outputs = [run_in_integers(network, inputs)]
    # Unoptimised, the kernel for groups leaves its activations in float.
    kernel_rounds = any(
        it.precision.group and it.precision.activation_bits == 8 for it in network.find(QuantizedLayer).values()
    )
    for level in LEVELS[kernel_rounds:]:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = level
        feed = {name: value.numpy() for name, value in inputs.items()}
        outputs.append(torch.tensor(onnxruntime.InferenceSession(file, options).run(None, feed)[0]))
    for output in outputs:
        gaps = (output - simulated).abs().flatten(1).amax(1)
        assert (gaps < 1e-5 * simulated.abs().max()).float().mean() > 0.6
        assert gaps.max() < 0.3 * tipped


@settings(deadline=None, max_examples=10, derandomize=True, phases=[Phase.generate])
@given(
    st.builds(
        dict,
        channels=st.sampled_from([4, 6, 16]),
        window=st.integers(1, 5),
        stride=st.integers(1, 2),
        gap=st.integers(1, 2),
        groups=st.integers(1, 2),
        hidden=st.integers(7, 70),
    ),
    st.sampled_from([10, 11]),
    st.integers(0, 999),
)
def test_random_networks_at_random_widths(tmp_path_factory, shape, side, seed):
    torch.manual_seed(seed)
    chance = np.random.default_rng(seed)
    inputs = {"input": torch.randn(24, 3, side, 10)}
    original = models.captured(models.with_statistics(Residual(**shape)), inputs)
    exporter = OnnxExporter(original, inputs, "logits")

    def choose(in_float, convolves):
        activations = None if in_float else int(chance.choice([8, 8, 8, *range(2, 8)]))
        return Precision(int(chance.integers(2, 9)), activations, None if convolves else chance.choice([None, 16, 32]))

    for in_float in (True, *[False] * 5):
        network = integers(original, inputs, partial(choose, in_float))
        assert_all_agree(network, exporter.write(network, tmp_path_factory.mktemp("random") / "model.onnx"), inputs)


@pytest.mark.parametrize(
    "precision", [Precision(3, 5), Precision(2, 8, 16), Precision(5, 3, 64), Precision(4, None, 32)]
)
def test_attention_and_feed_forward_layers_agree_and_reopen(precision, tmp_path):
    model, inputs = models.bert(), models.batch(*[2, 3] * 12)
    original = models.captured(model)
    network = integers(original, inputs, lambda _: precision)
    assert_all_agree(network, models.exported(original, network, tmp_path), inputs)
    edits, tensors = take_apart(network)
    reopened = recapture(models.bert(), models.batch(8, 3, 5), list(edits.units))
    put_together(reopened, edits, tensors, {})
    torch.testing.assert_close(reopened(**inputs), network(**inputs), atol=0, rtol=0)


def test_a_channel_a_thousand_times_the_others_neither_drowns_them_nor_parts_the_file_from_the_simulation(tmp_path):
    model, inputs = models.with_statistics(Residual()), {"input": torch.randn(48, 3, 10, 10)}
    with torch.no_grad():
        model.stem[1].weight[2] *= 1000
        model.branch[0].weight[:, 2] /= 1000
        model.head[0].weight[:, 8:12] /= 1000
    original = models.captured(model, inputs)
    network = integers(original, inputs, lambda _: Precision())
    assert_all_agree(network, models.exported(original, network, tmp_path, inputs), inputs)
    assert (network(**inputs) - model(**inputs)).norm() < 0.1 * model(**inputs).norm()


def test_a_dead_channel_keeps_its_bias(tmp_path):
    model, inputs = nn.Sequential(nn.Conv1d(4, 4, 3), nn.Flatten()), {"input": torch.randn(20, 4, 6)}
    model[0].weight.data[1], model[0].bias.data[1] = 0, 0.7
    original = models.captured(model, inputs)
    file = models.exported(original, integers(original, inputs, lambda _: Precision(4)), tmp_path, inputs)
    np.testing.assert_allclose(models.run_file(file, inputs)[:, 4:8], 0.7, atol=0.02)


def test_integers_pass_from_kernel_to_kernel_without_float_between(tmp_path):
    inputs = {"input": torch.randn(8, 3, 10, 10)}
    original = models.captured(models.with_statistics(Residual()), inputs)
    network = integers(original, inputs, lambda _: Precision())
    kinds = [node.op_type for node in onnx.load(models.exported(original, network, tmp_path, inputs)).graph.node]
    between = kinds[kinds.index("QLinearConv") : kinds.index("DequantizeLinear")]
    assert between == ["QLinearConv", "MaxPool", "QLinearConv", "QLinearConv", "QLinearAdd"]
    assert len(network.find(QuantizedAdd)) == 1


@pytest.fixture(scope="module")
def square():
    inputs = {"input": torch.randn(300, 512)}
    original = models.captured(nn.Linear(512, 512), inputs)
    return original, OnnxExporter(original, inputs, "logits"), inputs


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("group", [None, 128])
def test_each_width_takes_its_bits_in_the_file_and_has_no_more_values(square, bits, group, tmp_path):
    original, exporter, inputs = square
    network = integers(original, inputs, lambda _: Precision(bits, bits, group))
    stored = exporter.write(network, tmp_path / "model.onnx").stat().st_size * 8 / 512**2
    assert 0 < stored - (8 if bits == 7 else bits) < 0.5
    (layer,) = network.find(QuantizedLayer).values()
    assert len(layer.float_weight()[0, :group].unique()) <= 2**bits
    assert len(layer.rounded(inputs["input"])[0, :group].unique()) <= 2**bits
