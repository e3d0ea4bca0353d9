import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import models
import onnx
import pandas as pd
import pytest
import torch

import paring
from paring.options import CompressOptions
from paring.pipeline import candidates, needs
from paring.pipeline.choosing import Chooser
from paring.pipeline.formats import NARROW_GROUPS, WIDE_GROUPS, Costs, _time_products
from paring.pipeline.outlook import Outlook
from paring.pipeline.search import contenders, search
from paring.runtime.precision import Precision
from paring.runtime.recipe import INT8
from paring.runtime.timing import Speed


def test_a_size_budget_holds_to_the_byte_and_its_recipe_is_repeated_on_another_model(
    later_is_faster, tmp_path, monkeypatch
):
    monkeypatch.setattr("paring.pipeline.formats._BITS_FOR_A_SIZE", (6,))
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


def chooser(**limits):
    """Candidates are numbers: their speed-up over an original of 12 ms and 12 MB, and the points that they lose."""
    checker = SimpleNamespace(
        original=None,
        speedup=lambda it: it,
        measured=lambda it: SimpleNamespace(speeds=[Speed(1, 12 / it, 0, 0, 1)], megabytes=12 / it),
        quality=lambda it: SimpleNamespace(drop=it, unit="points"),
    )
    return Chooser(None, CompressOptions(**limits), checker, lambda _: 1)


class Made(float):
    file = Path()


@pytest.mark.parametrize(
    ("limits", "best", "unmet"),
    [
        ({}, 4, None),
        ({"speedup": 1.5}, 2, None),
        ({"latency": 5, "size": 7}, 3, None),
        ({"size": 100}, 2, None),
        ({"latency": 2.5}, 4, "--latency 2.5 can't be met: the nearest model above the floor takes 3 ms. One that"),
        ({"speedup": 9, "size": 2}, 4, "--size 2 and --speedup 9 can't be met: the nearest model above the floor is 3"),
    ],
)
def test_the_mildest_that_meets_the_budgets_is_chosen_and_never_a_slower_one(limits, best, unmet):
    holding = list(map(Made, (0.5, 2, 3, 4)))
    chosen = chooser(**limits).best(holding)
    said = chooser(**limits).unmet(chosen, [*holding, Made(5)])
    assert chosen == best
    assert said.startswith(unmet) if unmet else said is None


def outlook(generates=False, **limits):
    times = {None: 1.0, WIDE_GROUPS: 0.5, NARROW_GROUPS: 0.4} | ({} if generates else {INT8: 0.3, Precision(4): 0.3})
    return Outlook(CompressOptions(**limits), Costs(times, 10**7, 0, False), 10.0, 2000, True, generates, 1.0)


def test_the_outlook_trades_bits_for_pruning_by_what_is_asked_and_what_was_measured():
    assert outlook().ranked()[0].format == INT8
    assert outlook().ranked()[0].cost < replace(outlook(), batches=300).ranked()[0].cost < 1
    assert (outlook(size=5).ranked()[0].format, outlook(size=5).ranked()[0].cost) == (Precision(4), 1)
    assert replace(outlook(size=5), tried={Precision(4): 3.0, NARROW_GROUPS: 3.0}).ranked()[0].format == INT8
    assert replace(outlook(), tried={INT8: 2.0, Precision(4): 3.0}).ranked()[0].format.group
    assert outlook(generates=True).ranked()[0].cost == 1
    assert None not in contenders(outlook())


def test_the_search_tries_only_the_formats_that_could_win():
    example = {"input": torch.randn(64, 64)}
    network, loads = models.captured(models.perceptron(64, 128, 128, 128, 4), example), []
    steering = SimpleNamespace(load=lambda rounded: loads.append(rounded) or 2.0)
    before = replace(outlook(size=5), tried={INT8: 0.05})
    after = search(before, network, [example], steering, 60)
    assert after.tried.keys() - {INT8} == set(contenders(before)) - {INT8} >= {Precision(4)}
    assert after.tried[Precision(4)] == pytest.approx(0.6)
    assert len(loads) == len(after.tried) - 1


def test_a_dry_run_writes_nothing_and_a_job_too_large_for_the_memory_is_refused(
    command, classifier_folder, review_files, tmp_path, monkeypatch
):
    monkeypatch.setattr("paring.pipeline.start.export_original", None)
    monkeypatch.setattr("paring.pipeline.formats._time_products", _time_products)  # the real one
    arguments = "compress", classifier_folder, "--data", review_files[0], "-o", tmp_path / "out"
    status, printed, _ = command(*arguments, "--dry-run", "--size", 0.0001)
    assert status == 0
    assert "The budgets look out of reach" in printed
    assert "20 minutes" in printed
    monkeypatch.setattr(needs, "_CONTAINER_LIMIT", SimpleNamespace(read_text=lambda: "300000000"))
    status, _, message = command(*arguments)
    assert (status, "0.3 GB is free" in message) == (2, True)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["encoder", "convolutions"])
def test_a_portable_file_has_standard_operators_and_the_same_answers(name, tmp_path):
    from paring.export.onnx_file import Exporter
    from paring.quantization.calibrate import quantize_products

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
    exporter, outputs, domains = Exporter(network, batch, "logits"), [], []
    quantize_products(network, [batch])
    for exporter.portable in (False, True):
        outputs.append(models.run_file(file := exporter.write(network, tmp_path / "model.onnx"), batch))
        domains.append({node.domain for node in onnx.load(file).graph.node})
    onnx.checker.check_model(file)
    assert domains == [{"", "com.microsoft"}, {""}]
    torch.testing.assert_close(*outputs, atol=0.02, rtol=0)


def test_the_trials_of_compress_run_on_a_ray_cluster(cluster, later_is_faster, monkeypatch):
    outlooks, search = [], candidates.search
    monkeypatch.setattr(candidates, "search", lambda *given: outlooks.append(search(*given[:-1], 100)) or outlooks[0])
    monkeypatch.setattr("paring.pipeline.search.contenders", lambda _: [INT8, Precision(6), Precision(4)])
    monkeypatch.setattr(candidates.Workshop, "_distill", lambda *_: [])
    paring.compress(models.perceptron(16, 128, 128, 4), torch.randn(500, 16), size=1, ray=cluster, time="1s")
    assert outlooks[0].tried.keys() == {INT8, Precision(6), Precision(4)}
    assert outlooks[0].tried[Precision(4)] > 0
