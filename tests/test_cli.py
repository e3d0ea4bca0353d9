import dataclasses
import io
import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

from paring.cli.demo import demo_pairs
from paring.report.page import render_page


def test_compress_opens_with_the_verdict_and_replaces_an_earlier_output(
    command, classifier_folder, review_files, output, tmp_path
):
    folder = shutil.copytree(output, tmp_path / "out")
    status, text, _ = command("compress", classifier_folder, "--data", review_files[0], "--time", "1s", "-o", folder)
    report = json.loads((folder / "paring.json").read_text())["report"]
    assert (status, text.split(":")[0]) == (
        (0, report["verdict"].capitalize()) if report["improved"] else (3, "No gain")
    )
    assert "held out of train.csv" in report["evidence"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out.paring-run"]
    assert f"{tmp_path}/out.paring-run is private" in text


def test_predict_prints_a_row_for_each_input_row_in_order(command, output, review_files):
    status, text, _ = command("predict", output, "--data", review_files[1])
    printed, given = pd.read_csv(io.StringIO(text)), pd.read_csv(review_files[1])
    assert (status, list(printed.columns)) == (0, ["label", "score"])
    assert (printed.label == given.Label).mean() > 0.95


def test_evaluate_repeats_the_reported_quality(command, result, output, classifier_folder, review_files):
    alone = json.loads(command("evaluate", output, "--data", review_files[1], "--json")[1])
    assert alone["score"] == pytest.approx(result.report.quality.compressed)
    assert [speed["batch_size"] for speed in alone["model"]["speeds"]] == [1, 32]
    _, text, _ = command("evaluate", output, "--data", review_files[1], "--against", classifier_folder)
    assert f"{result.report.quality.original:.2f}" in text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"--data": "absent.csv"}, "no file at absent.csv"),
        ({"--text-column": "body"}, "no column 'body'; it has 'Review', 'Label'"),
        ({"--data": "few.txt"}, "Too few rows"),
        ({"--eval": "renamed.csv"}, "labels that the model doesn't: 'happy'"),
        ({"model": "./absent/model"}, "can't be found"),
        ({"model": "absent_module:make"}, "can't be called"),
        ({"-o": "taken"}, "already holds notes.txt"),
        ({"--time": "20"}, "needs a unit"),
        ({"--metric": "bleu"}, "must be one of accuracy"),
        ({"--task": "poetry"}, "must be one of classification"),
        ({"--device": "abacus"}, "--device abacus"),
        ({"--max-length": "99"}, "at most 40"),
    ],
)
def test_bad_input_is_refused_in_one_line_before_any_long_work(
    command, classifier_folder, review_files, tmp_path, monkeypatch, change, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("paring.pipeline.run.export_original", None)
    Path("few.txt").write_text("one row\nanother row\n")
    Path("renamed.csv").write_text(review_files[1].read_text().replace("sweet", "happy"))
    Path("taken").mkdir()
    Path("taken/notes.txt").write_text("mine")
    options = {"model": classifier_folder, "--data": review_files[0], "-o": "out"} | change
    status, text, error = command(
        "compress", options.pop("model"), *(part for item in options.items() for part in item)
    )
    assert (status, text) == (2, "")
    assert message in error.splitlines()[-1]
    assert error.splitlines()[-1].startswith("paring: ")
    assert not Path("out").exists()


def test_users_text_stays_text_in_the_page(result):
    page = render_page(dataclasses.replace(result.report, source="<script>x</script>", notes=["<img src=x>"]))
    assert "<script" not in page
    assert "&lt;img src=x&gt;" in page


def test_the_output_holds_no_pickle_and_telemetry_is_off(output):
    assert {path.suffix for path in output.iterdir()} == {".onnx", ".json", ".safetensors", ".html"}
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_the_demo_has_enough_text():
    assert len(demo_pairs()) > 1000
