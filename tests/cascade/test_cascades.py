"""Cascades from `compress` to the folder, with a fixed number of steps."""

import json
from dataclasses import replace
from unittest import mock

import leaks
import models
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import transformers

import paring
from paring.backends.onnx.backend import OnnxBackend
from paring.cascade.first_stage import CONFIG
from paring.serve.timing import Speed

STEPS = {"labelling": 12, "first stage": 120, "last steps": 10, "steps": 2, "batches to prune": 100, "calibrates": 0}
OPTIONS = {"time": "1h", "max_drop": 3}


@pytest.fixture(scope="module", autouse=True)
def _tiny_first_stage():
    """The usual one is as large as the tests' BERT."""
    with mock.patch("paring.cascade.first_stage.CONFIG", replace(CONFIG, width=16, rate=1e-2)):
        yield


@pytest.fixture(scope="module")
def made(classifier_folder, review_files, fixed_steps, faster_by_rank, tmp_path_factory):
    with fixed_steps(STEPS), faster_by_rank():
        result = paring.compress(classifier_folder, *review_files, **OPTIONS)
    return result, result.save(tmp_path_factory.mktemp("cascade") / "model")


def test_the_report_is_that_of_the_one_file_in_plain_onnx_runtime(made, review_files):
    (result, folder), rows = made, pd.read_csv(review_files[1])
    feed = transformers.AutoTokenizer.from_pretrained(folder)(list(rows.Review), padding=True, return_tensors="np")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    (logits,) = session.run(None, dict(feed))
    report = result.report
    assert report.quality.compressed == pytest.approx(100 * (logits.argmax(1) == (rows.Label == "sweet")).mean())
    assert report.compressed.megabytes == (folder / "model.onnx").stat().st_size / 1e6
    assert report.stages[0].name == "convolutions"
    assert report.stages[0].share > 0.5
    assert sum(stage.share for stage in report.stages) == pytest.approx(1)
    assert 0 < report.stages[0].score_error < 0.1
    assert len(report.candidates) > 10
    assert report.rival.name in (folder / "report.html").read_text().replace("&#39;", "'")
    alone = [paring.load(folder).outputs([text])[0] for text in rows.Review[:3]]
    np.testing.assert_allclose(alone, logits[:3], atol=1e-4)


def test_it_reopens_in_torch(made):
    (result, folder), texts = made, models.reviews(50, seed=9)[0]
    inputs = models.tokenizer()(texts, padding=True, return_tensors="pt")
    logits = paring.load_torch(folder)(**inputs)
    torch.testing.assert_close(logits, result.model(**inputs))
    np.testing.assert_allclose(paring.load(folder).outputs(texts), logits.detach(), atol=0.05)


def test_its_recipe_and_seed_repeat_the_run_to_the_byte(
    made, classifier_folder, review_files, later_is_faster, tmp_path
):
    again = paring.compress(classifier_folder, *review_files, recipe=made[1], **OPTIONS).save(tmp_path / "again")
    recipes = [json.loads((folder / "paring.json").read_text())["recipe"] for folder in (made[1], again)]
    assert recipes[0] == recipes[1]
    assert (again / "model.onnx").read_bytes() == (made[1] / "model.onnx").read_bytes()


def test_it_can_be_quantized_further_and_is_then_measured_against_the_cascade(made, review_files, tmp_path):
    result = paring.quantize(made[1], *review_files, weight_bits=4, effort="none", time="20s")
    assert result.report.quality.original == pytest.approx(made[0].report.quality.compressed)
    assert result.report.compressed.megabytes < result.report.original.megabytes
    assert len(paring.load_torch(result.save(tmp_path / "o")).stages) == len(made[0].model.stages)


def test_it_can_be_compressed_again(made, review_files, later_is_faster):
    result = paring.compress(made[0].model, *review_files, tokenizer=models.tokenizer(), time="1s", metric="agreement")
    assert result.report.quality.holds
    assert result.report.stages[0].name == "the source's stage 1"


def test_the_first_stage_gives_no_rare_word_a_vector_of_its_own(
    classifier_folder, review_files, fixed_steps, later_is_faster
):
    """Its table is then a linear map of the original's, which tells nothing of the rows."""
    texts = leaks.marked(list(pd.read_csv(review_files[0]).Review))
    with fixed_steps(STEPS | {"batches in the run": 1}):
        result = paring.compress(classifier_folder, texts, time="1h")
    table = result.model.stages[0].words.to_float().weight
    original = transformers.AutoModel.from_pretrained(classifier_folder).get_input_embeddings().weight.detach()
    features = torch.nn.functional.normalize(original - original.mean(0))
    features = torch.cat([features, torch.ones(len(features), 1)], 1)
    texts = [set(text.split()) for text in texts]
    rows = torch.tensor([sum(word in words for words in texts) for word in models.VOCABULARY])
    rare = rows < 20
    rare[:4] = False  # the special tokens are in every row
    residuals = (table - features @ torch.linalg.lstsq(features[rare], table[rare]).solution).norm(dim=1)
    assert (rows[rare] > 0).any()
    assert residuals[rare].max() < 0.3 * residuals[rows > 100].min()


@pytest.mark.parametrize("options", [{"no_cascade": True}, {"size": 100}, {"latency_p95": 1000}])
def test_one_model_is_made_on_request_and_for_budgets_that_a_cascade_cannot_help(
    options, classifier_folder, review_files, fixed_steps, later_is_faster
):
    with fixed_steps(STEPS | {"batches in the run": 1}):
        report = paring.compress(classifier_folder, *review_files, **OPTIONS, **options).report
    assert not report.stages
    assert not any("cascade" in candidate.name for candidate in report.candidates)
    assert ("the budgets are met" if options.keys() - {"no_cascade"} else "Allow more") in " ".join(report.notes)


def test_a_size_budget_counts_all_stages(made, classifier_folder, review_files, fixed_steps, later_is_faster):
    size = 0.95 * made[0].report.candidates[0].megabytes
    with fixed_steps(STEPS):
        report = paring.compress(classifier_folder, *review_files, size=size, speedup=1e6, **OPTIONS).report
    cascades = [candidate for candidate in report.candidates if "cascade" in candidate.name]
    assert cascades
    assert max(candidate.megabytes for candidate in cascades) <= size


def test_if_the_whole_model_in_integers_fails_its_unsure_rows_go_on_to_float(
    classifier_folder, review_files, fixed_steps, later_is_faster, monkeypatch
):
    monkeypatch.setattr("paring.pipeline.selection.check_in_order", lambda *_, **__: ([], None))
    with fixed_steps(STEPS | {"batches in the run": 1}):
        report = paring.compress(classifier_folder, *review_files, **OPTIONS).report
    assert report.quality.holds
    assert (report.stages[0].name, report.stages[-1].name) == ("convolutions", "float, exact savings")
    assert report.stages[0].share > 0.5


def test_a_speedup_that_is_met_gives_the_mildest_such_model_and_strict_accepts_a_proven_one(
    classifier_folder, review_files, fixed_steps, monkeypatch
):
    def by_weights(backend, files, *_):
        weights = {key: models.layer_weights(file) for key, file in files.items()}
        means = {key: 1e-6 * (floats + 0.4 * integers) for key, (floats, integers) in weights.items()}
        return {key: [Speed(1, mean, mean, mean, 1000 / mean, 1)] for key, mean in means.items()}

    monkeypatch.setattr(OnnxBackend, "time", by_weights)
    with fixed_steps(STEPS):
        report = paring.compress(classifier_folder, *review_files, speedup=2, strict=True, **OPTIONS).report
    assert (report.compressed.name, report.verdict, report.unmet) == ("int8", "proven", None)
    assert report.speedup >= 2
