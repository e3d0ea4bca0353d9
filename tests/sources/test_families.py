"""Each family goes from raw input to a pruned file, and back into torch.

Its line in the docs must say what was pruned. A failure shows the right line.
"""

from pathlib import Path

import families
import models
import pytest
import torch

import paring
from paring.backends.onnx.exporter import OnnxExporter
from paring.data.rows import text_rows
from paring.ir.network import to_batch
from paring.ir.stack import Stack
from paring.ir.trace import same_values
from paring.pipeline import run
from paring.serve.encoding import TextEncoder
from paring.serve.session import Session
from paring.sources.opening import open_source
from paring.sources.reopen import load_model

pytestmark = pytest.mark.integration
DOCS = Path(__file__).parents[2] / "docs" / "models.md"
WITHOUT_HEADS = {"ResNet", "ConvNeXt", "EfficientNet"}
WITH_WHOLE_ATTENTION = {"RoFormer", "OLMo 2", "Swin"}


@pytest.fixture
def runs(monkeypatch, fixed_steps):
    """Each run's job and original, which has by then been compared with the library at a short and its full length."""
    started, start = [], run._start

    def starting(*arguments):
        started.append((found := start(*arguments))[0])
        return found

    monkeypatch.setattr(run, "_start", starting)
    monkeypatch.setattr(run, "stock_int8", lambda *_: [])
    with fixed_steps({"steps": 1}):
        yield started


def assert_the_file_gives_the_same(file, network, job):
    rows = [job.test.take(slice(5))]
    if isinstance(job.encoder, TextEncoder):
        rows.append(text_rows(["word1", " ".join(models.FILLER[:100])]))
    for some in rows:
        feed = job.encoder(some).feed(range(len(some)))
        batch = to_batch(feed)
        with torch.no_grad():
            both = torch.from_numpy(Session(file)(feed)), network(**batch)
        assert same_values(*(job.task.counted(outputs, batch) for outputs in both))


def units(network):
    """Channels that reach an attention outside any sublayer are heads too."""
    heads = sum(sublayer.units for sublayer, _ in network.sublayers() if sublayer.attends)
    neurons = sum(sublayer.units for sublayer, _ in network.sublayers() if not sublayer.attends)
    groups = network.channel_groups()
    return {
        "heads": heads + sum(group.units for group in groups if group.size > 1 and network.has_attention),
        "neurons" if network.has_attention else "channels": neurons + sum(g.units for g in groups if g.size == 1),
    }


@pytest.mark.parametrize("name", families.FAMILIES)
def test_a_family_is_exported_pruned_and_reopened(name, runs, tmp_path):
    folder = families.save(name, tmp_path / "model")
    result = paring.distill(folder, families.data(name), task=families.task_of(name), keep=0.3)
    job, original = runs[0].job, runs[0].original
    whole = original.exporter.write(original.network, tmp_path / "float" / "model.onnx")
    assert_the_file_gives_the_same(whole, original.network, job)
    reopened = load_model(result.save(tmp_path / "output"))
    assert_the_file_gives_the_same(tmp_path / "output" / "model.onnx", reopened, job)

    before, after = units(original.network), units(reopened)
    pruned = [kind for kind in before if after[kind] < before[kind]]
    assert ("heads" in pruned) == (name not in WITHOUT_HEADS | WITH_WHOLE_ATTENTION)
    assert {"neurons", "channels"} & set(pruned) or name == "Qwen3-MoE"
    assert name not in WITH_WHOLE_ATTENTION or any("not pruned" in note for note in original.network.untouched)

    pruned += ["layers", "width"] * any(len(stack.layers) >= 4 for stack in reopened.find(Stack).values())
    line = f"| {name} | {job.task.name} | {', '.join(pruned).capitalize()} |\n"
    if line not in DOCS.read_text():
        pytest.fail(f"The docs lack {line}")


@pytest.mark.parametrize("name", ["DeBERTa-v3", "ALBERT", "Phi", "Qwen3-MoE", "CLIP, texts"])
def test_a_family_with_parts_of_its_own_is_quantized(name, runs, tmp_path):
    result = paring.quantize(families.save(name, tmp_path / "model"), families.data(name), weight_bits=8)
    _, integers = models.layer_weights(result.save(tmp_path / "output") / "model.onnx")
    assert integers > 20_000
    assert load_model(tmp_path / "output").is_quantized


def test_scores_by_distance_have_a_portable_form(tmp_path):
    network = models.captured(open_source(families.save("DeBERTa-v3", tmp_path / "model"), None).module)
    exporter, batch = OnnxExporter(network, models.batch(8, 3, 5), "logits", portable=True), models.batch(30, 2)
    assert same_values(models.run_file(exporter.write(network, tmp_path / "model.onnx"), batch), network(**batch))


def test_an_image_embedder_takes_an_attention_student(runs, tmp_path):
    result = paring.distill(families.save("DINOv2", tmp_path / "model"), families.data("DINOv2"), student="attention")
    assert paring.load(result.save(tmp_path / "output")).predict(families.data("DINOv2", 2)).shape == (2, 64)
