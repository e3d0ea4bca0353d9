import json
from pathlib import Path
from types import SimpleNamespace

import models
import onnx
import pandas as pd
import pytest
import torch

import paring
from paring.options import CompressOptions
from paring.passes.budgets import Budgets
from paring.passes.candidate import Candidate
from paring.pipeline import formats, needs
from paring.pipeline.selection import Selector
from paring.report.measurements import Quality
from paring.serve.timing import Speed


def test_a_size_budget_holds_to_the_byte_and_its_recipe_is_repeated_on_another_model(
    later_is_faster, tmp_path, monkeypatch
):
    monkeypatch.setattr("paring.pipeline.formats.BITS_FOR_A_SIZE", (6,))
    rows, options = torch.randn(2000, 16), {"max_drop": 60, "time": "8s", "portable": True}
    folder = paring.compress(models.perceptron(16, 512, 512, 4), rows, size=0.06, **options).save(tmp_path / "a")
    stored = json.loads((folder / "paring.json").read_text())
    assert 30_000 < (folder / "model.onnx").stat().st_size <= 60_000
    assert stored["report"]["unmet"] is None
    assert {node.domain for node in onnx.load(folder / "model.onnx").graph.node} == {""}
    again = paring.compress(models.perceptron(16, 512, 512, 4), rows, recipe=folder, **options).save(tmp_path / "b")
    recipe = json.loads((again / "paring.json").read_text())["recipe"]
    assert recipe["precision"] == stored["recipe"]["precision"]
    assert 0.5 * stored["recipe"]["keep"] < recipe["keep"] <= stored["recipe"]["keep"] < 0.5


def test_a_budget_out_of_reach_ends_with_status_3_and_the_page_shows_rows_as_text(command, later_is_faster, tmp_path):
    models.bert(num_labels=1).save_pretrained(tmp_path / "model")
    models.tokenizer().save_pretrained(tmp_path / "model")
    pd.DataFrame({"text": [f"<b>{it}" for it in models.reviews(400)[0]]}).to_csv(tmp_path / "rows.csv", index=False)
    options = "--size", 0.001, "--max-drop", 80, "--time", "3s", "-o", tmp_path / "out"
    status, printed, _ = command("compress", tmp_path / "model", "--data", tmp_path / "rows.csv", *options)
    assert status == 3
    assert "--size 0.001 can't be met: the nearest model above the floor is 0." in " ".join(printed.split())
    assert paring.load(tmp_path / "out").manifest.report["verdict"] != "missed"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out", "out.paring-run", "rows.csv"]
    page = (tmp_path / "out.paring-run/disagreements.html").read_text()
    assert "<td>&lt;b&gt;" in page
    assert "<b>" not in page + (tmp_path / "out/paring.json").read_text()


def selected(speedups, holding, slow_rows=(), **limits):
    """Each candidate has that speed-up over an original of 12 ms and 12 MB, and loses as many points."""
    made = {it: Candidate(name=str(it), network=None, export=Path, cascade=it in slow_rows or None) for it in speedups}
    original, exact = (Candidate(name=name, network=None, export=Path) for name in ("original", "exact"))
    gains = {original: 1, exact: 0.9} | {candidate: gain for gain, candidate in made.items()}

    def quality(candidate):
        verdict = "missed" if candidate in list(made.values())[holding:] else "proven"
        return Quality("accuracy", 90, 90, gains[candidate], 0, 1, verdict, 99, None, [], "points", {})

    def time(candidates, longer=1):
        for candidate in (original, *candidates):
            mean = 12 / gains[candidate]
            checker.speeds[candidate] = [Speed(1, mean, mean, 13 if candidate.cascade else mean, 1, 1)]

    class Measured(Budgets):
        def measure(self, network, file, names=None, speeds=None):
            gain = gains[file]
            values = {"speedup": gain, "latency": 12 / gain, "latency_p95": 12 / gain, "size": 12 / gain}
            return {name: values[name] for name in self.limits}

    for candidate in gains:
        vars(candidate)["file"] = candidate
    job = SimpleNamespace(options=CompressOptions(**limits))
    run = SimpleNamespace(job=job, budgets=Measured(job, None, None), network=None, candidate=lambda *_: exact)
    checker = SimpleNamespace(original=original, qualities={}, speeds={}, time=time, speedup=gains.__getitem__)
    checker.quality = checker.quality_from_parts = quality
    selection = Selector(run, checker, []).best(list(made.values()), lambda exact: None)
    return selection.chosen.name, " ".join(selection.unmet)


@pytest.mark.parametrize(
    ("limits", "best", "unmet"),
    [
        ({}, 4, None),
        ({"speedup": 1.5}, 2, None),
        ({"latency": 5, "size": 7}, 3, None),
        ({"latency_p95": 5}, 3, None),
        ({"size": 100}, 2, None),
        ({"latency": 2.5}, 4, "--latency 2.5 can't be met: the nearest model above the floor takes 3 ms. One that"),
        ({"speedup": 9, "size": 2}, 4, "--size 2 and --speedup 9 can't be met: the nearest model above the floor is 3"),
    ],
)
def test_the_mildest_that_meets_the_budgets_is_chosen_and_never_a_slower_one(limits, best, unmet):
    chosen, said = selected([0.95 - 1e-9, 2, 3, 4, 5], holding=4, **limits)
    assert chosen == str(best)
    assert said.startswith(unmet) if unmet else not said


def test_a_cascade_whose_slow_rows_take_longer_than_the_originals_is_not_chosen():
    assert selected([1.5, 4], holding=2, slow_rows=[4]) == ("1.5", "")


def test_a_dry_run_writes_nothing_and_a_job_too_large_for_the_memory_is_refused(
    command, classifier_folder, review_files, tmp_path, monkeypatch
):
    monkeypatch.setattr("paring.pipeline.run.export_original", None)
    arguments = "compress", classifier_folder, "--data", review_files[0], "-o", tmp_path / "out"
    status, printed, _ = command(*arguments, "--dry-run", "--size", 0.0001)
    assert status == 0
    assert "prune it" in printed
    assert "20 minutes" in printed
    monkeypatch.setattr(needs, "memory_limit", lambda: 300_000_000)
    status, _, message = command(*arguments)
    assert (status, "0.3 GB is free" in message) == (2, True)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["encoder", "convolutions"])
def test_a_portable_file_has_standard_operators_and_the_same_answers(name, tmp_path):
    from models import quantize_layers

    from paring.backends.onnx.exporter import OnnxExporter

    class Residual(torch.nn.Sequential):
        def forward(self, input):
            return (self[1](first := self[0](input)) + first).mean((2, 3))

    model, batch = models.bert(), models.batch(8, 3, 5)
    if name == "convolutions":
        model, batch = (
            Residual(*(torch.nn.Conv2d(8, 8, 3, padding=1) for _ in "ab")),
            {"input": torch.randn(3, 8, 6, 6)},
        )
    network = models.captured(model, batch)
    exporter, outputs, domains = OnnxExporter(network, batch, "logits"), [], []
    quantize_layers(network, [batch])
    for exporter.portable in (False, True):
        outputs.append(models.run_file(file := exporter.write(network, tmp_path / "model.onnx"), batch))
        domains.append({node.domain for node in onnx.load(file).graph.node})
    onnx.checker.check_model(file)
    assert domains == [{"", "com.microsoft"}, {""}]
    torch.testing.assert_close(*outputs, atol=0.02, rtol=0)


def test_the_trials_of_compress_run_on_a_ray_cluster(cluster, later_is_faster, monkeypatch):
    found, trials = [], formats.floor_used_by_formats
    monkeypatch.setattr(formats, "floor_used_by_formats", lambda *given: found.append(trials(*given)) or found[0])
    paring.compress(models.perceptron(16, 128, 128, 4), torch.randn(1000, 16), size=0.001, ray=cluster, time="1s")
    assert found[0].keys() == {6, 4, 3, 2}
    assert found[0][2] > found[0][6]
