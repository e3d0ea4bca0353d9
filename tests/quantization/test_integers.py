import models
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import quantize_layers, quantize_tables
from torch import nn

from paring.backends.onnx import exporter as onnx_file
from paring.ir.layers import Layer, Linear
from paring.ir.quantized import QuantizedEmbedding, QuantizedLayer
from paring.ir.quantizers import ActivationQuantizer
from paring.quantization.calibrate import Seen, calibrate, calibrate_network
from paring.quantization.reference import run_in_integers
from paring.serve.precision import Precision
from paring.serve.recipe import INT8


def quantized(original, batches, bits=8):
    network = original.copy()
    quantize_tables(network, bits)
    quantize_layers(network, batches)
    return network


def calibrated(layer, inputs):
    outputs = layer(inputs).detach()
    return calibrate(layer, Precision(), *(Seen(it, it, len(it)) for it in (inputs, outputs)))


def relative_error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    torch.manual_seed(0)
    original = models.captured(models.bert())
    network = quantized(original, [models.batch(*range(5, 37)) for _ in range(3)], bits=4)
    return original, network, models.exported(original, network, tmp_path_factory.mktemp("pair"))


def test_the_largest_integers_equal_32_bit_arithmetic_and_cannot_saturate(tmp_path):
    layer = nn.Linear(512, 16)
    nn.init.ones_(layer.weight), nn.init.zeros_(layer.bias)
    layer.weight.data[8:] = -1
    inputs = {"input": torch.ones(3, 512)}
    original = models.captured(layer, inputs)
    file = models.exported(original, quantized(original, [inputs]), tmp_path, inputs)
    stored = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(file).graph.initializer]
    (integers,) = [array.astype(np.int32) for array in stored if array.dtype == np.int8]
    assert 2 * 255 * np.abs(integers).max() <= np.iinfo(np.int16).max
    sums = np.full((3, 512), 255, np.int32) @ integers
    np.testing.assert_allclose(models.run_file(file, inputs), sums / 255 / np.abs(integers).max(), rtol=1e-5)
    np.testing.assert_allclose(models.run_file(file, inputs), layer(inputs["input"]).detach(), rtol=1e-5)


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_simulation_and_file_agree(pair, level):
    _, network, file = pair
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    inputs = models.batch(*range(2, 34))
    (actual,) = onnxruntime.InferenceSession(file, options).run(None, {k: v.numpy() for k, v in inputs.items()})
    errors = np.abs(actual - network(**inputs).detach().numpy()).max(1)
    # A value that lies on a rounding boundary can tip a row; the typical row is exact.
    assert np.median(errors) < 1e-5
    assert errors.max() < 0.1


def test_a_rows_answer_does_not_depend_on_its_neighbours_or_padding(pair):
    *_, file = pair
    lengths = range(2, 34)
    inputs = models.batch(*lengths)
    alone = [models.run_file(file, {k: v[[row], :n] for k, v in inputs.items()}) for row, n in enumerate(lengths)]
    torch.testing.assert_close(models.run_file(file, inputs), torch.cat(alone), atol=1e-5, rtol=0)


def test_integer_answers_stay_close_to_float(pair):
    original, *_ = pair
    network = quantized(original, [models.batch(*range(5, 37))])
    inputs = models.batch(*range(5, 37))
    assert len(network.find(QuantizedLayer)) == 9
    assert 0 < relative_error(network(**inputs), original(**inputs)) < 0.08


def test_a_4_bit_table_keeps_every_entry_in_half_a_byte_a_value(pair):
    original, network, file = pair
    ((path, table),) = network.find(QuantizedEmbedding).items()
    ids = torch.arange(len(models.VOCABULARY))
    assert relative_error(table(ids), original.get_submodule(path)(ids)) < 0.12
    (stored,) = [t for t in onnx.load(file).graph.initializer if t.data_type == onnx.TensorProto.INT4]
    assert len(stored.raw_data) == len(ids) * 96 // 2


def test_the_commonest_tokens_keep_8_bits_in_the_file_too(pair, tmp_path):
    original, coarse, _ = pair
    inputs = models.batch(9, 20)
    common = inputs["input_ids"].unique()
    network = original.copy()
    quantize_tables(network, 4, 100 * common.bincount(minlength=len(models.VOCABULARY)))
    ((path, table),) = network.find(QuantizedEmbedding).items()
    assert torch.equal(table.fine_entries(), common)
    wanted = original.get_submodule(path)(common)
    assert relative_error(table(common), wanted) < relative_error(coarse.get_submodule(path)(common), wanted) / 8
    actual = models.run_file(models.exported(original, network, tmp_path), inputs)
    torch.testing.assert_close(actual, network(**inputs), atol=1e-4, rtol=1e-4)


def test_one_channel_a_thousand_times_the_others_is_smoothed():
    inputs, weight = torch.randn(500, 64), torch.randn(64, 64)
    inputs[:, 3] *= 1000
    weight[:, 3] /= 1000
    layer = Linear(weight)
    assert relative_error(calibrated(layer, inputs)(inputs), layer(inputs)) < 0.03


@settings(deadline=None, max_examples=40)
@given(st.integers(1, 6), st.sampled_from([0.0, 1e-6, 1.0, 1e6]), st.booleans(), st.integers(0, 999))
def test_identical_samples_and_dead_channels_give_usable_ranges(rows, size, identical, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = size * torch.randn(1 if identical else rows, 32, generator=generator).expand(rows, 32).clone()
    inputs[:, 0] = 0
    weight = torch.randn(16, 32, generator=generator)
    weight[0] = 0
    layer = Linear(weight)
    actual = calibrated(layer, inputs)(inputs)
    torch.testing.assert_close(actual, layer(inputs), atol=0.6 * size + 1e-9, rtol=0)


def test_gradients_reach_weights_scales_and_offset():
    inputs = torch.randn(200, 64)
    integer = calibrated(Linear(torch.randn(64, 64)), inputs)
    integer.unfreeze()
    integer(2 * inputs).square().sum().backward()
    assert len(list(integer.parameters())) == 5
    assert all(parameter.grad.abs().sum() > 0 for parameter in integer.parameters())


def test_a_model_over_the_size_limit_loads_after_its_folder_is_moved(pair, tmp_path, monkeypatch):
    original, network, file = pair
    monkeypatch.setattr(onnx_file, "EXTERNAL_DATA_BYTES", 1000)
    models.exported(original, network, tmp_path / "first")
    moved = (tmp_path / "first").rename(tmp_path / "second")
    assert (moved / "model.onnx.data").stat().st_size > (moved / "model.onnx").stat().st_size
    inputs = models.batch(9, 4)
    torch.testing.assert_close(models.run_file(moved / "model.onnx", inputs), models.run_file(file, inputs))


def test_a_few_tokens_with_huge_activations_leave_the_others_their_precision(tmp_path):
    model, inputs = models.perceptron(256, 64), torch.rand(500, 256)
    inputs[::10] *= 1 + 200 * (torch.rand(50, 256) < 0.05)
    original = models.captured(model, {"input": inputs[:3]})
    network = original.copy()
    quantize_layers(network, [{"input": inputs}])
    ordinary, wanted = inputs.amax(1) <= 1, model(inputs).detach()
    exported = models.run_file(models.exported(original, network, tmp_path, {"input": inputs[:3]}), {"input": inputs})
    assert (exported - wanted)[ordinary].norm() < 0.03 * wanted[ordinary].norm()
    assert (exported - wanted).norm() < 0.05 * wanted.norm()
    for other in (network(inputs), run_in_integers(network, {"input": inputs})):
        assert (exported - other).norm() < 1e-3 * wanted.norm()


def test_a_range_gives_no_rows_exact_value_away():
    scales = []
    for highest in (7.351, 7.4):
        inputs = torch.rand(200, 128).index_fill_(0, torch.tensor(0), highest)
        network = models.captured(models.perceptron(128, 64), {"input": inputs[:3]})
        calibrate_network(network, [{"input": inputs}], dict.fromkeys(network.find(Layer), INT8), network.find(Layer))
        scales += [quantizer.scale().item() for quantizer in network.find(ActivationQuantizer).values()]
    assert scales[0] == scales[1]
