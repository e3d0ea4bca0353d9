"""What earlier releases wrote must open in this one."""

import json
import shutil
from pathlib import Path

import models
import numpy as np
import pandas as pd
import pytest
import torch

import paring
from paring.data.rows import text_rows
from paring.ir.network import to_batch
from paring.serve import manifest
from paring.tuning import store

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=sorted(path.name for path in STORED.iterdir()))
def stored(request):
    return STORED / request.param, json.loads((STORED / request.param / "answers.json").read_text())


def test_the_present_formats_are_among_them():
    assert (STORED / f"format-{max(manifest.FORMAT_VERSION, store.FORMAT_VERSION)}").is_dir()


@pytest.mark.parametrize("name", ["classifier", "language", "encoder", "table"])
def test_a_stored_model_answers_as_it_did(stored, name):
    folder, answers = stored
    outputs = paring.load(folder / name).outputs(answers[name]["inputs"])
    np.testing.assert_allclose(outputs[:, :8], answers[name]["outputs"], atol=0.02)


@pytest.mark.parametrize("name", ["classifier", "language"])
def test_a_stored_model_opens_in_torch(stored, name):
    folder, answers = stored
    feed = paring.load(folder / name).encoder(text_rows(answers[name]["inputs"])).feed([0])
    with torch.no_grad():
        logits = paring.load_torch(folder / name)(**to_batch(feed))
    np.testing.assert_allclose(logits.reshape(-1, logits.shape[-1])[-1, :8], answers[name]["outputs"][0], atol=0.03)


def test_a_language_model_of_format_1_with_cut_heads_and_experts_opens_whole():
    folder = STORED / "format-1/pruned-language"
    answers = json.loads((folder.parent / "answers.json").read_text())[folder.name]
    predictor = paring.load(folder)
    np.testing.assert_allclose(predictor.outputs(answers["inputs"])[:, :8], answers["outputs"], atol=1e-3)
    logits = paring.load_torch(folder)(**to_batch(predictor.encoder(text_rows(answers["inputs"])).feed([0])))
    np.testing.assert_allclose(logits[0, -1, :8].detach(), answers["outputs"][0], atol=1e-3)
    again = paring.quantize(folder, models.reviews(400)[0], weight_bits=8, effort="none", time="5s")
    assert again.report.quality.drop < 1


def test_a_stored_cascade_answers_as_it_did_in_both_runtimes():
    folder, answers = STORED / "format-2/cascade", json.loads((STORED / "format-2/answers.json").read_text())["cascade"]
    predictor, model = paring.load(folder), paring.load_torch(folder)
    np.testing.assert_allclose(predictor.outputs(answers["inputs"]), answers["outputs"], atol=0.02)
    logits = model(**to_batch(predictor.encoder(text_rows(answers["inputs"])).feed([0, 1, 2])))
    np.testing.assert_allclose(logits.detach(), answers["outputs"], atol=0.05)
    assert len(model.stages) > 1


def test_a_stored_encoder_can_be_trained_on(stored):
    folder, answers = stored
    encoder, rows = paring.ScarfEncoder.load(folder / "encoder"), pd.DataFrame(answers["encoder"]["inputs"])
    np.testing.assert_allclose(encoder.transform(rows)[:, :8], answers["encoder"]["outputs"], atol=1e-4)
    model = paring.ScarfClassifier(encoder=encoder, blend=False, random_state=0).fit(rows, [0, 1, 0])
    assert list(model.predict(rows)) == [0, 1, 0]


def test_a_stored_study_goes_on(stored, tmp_path):
    folder, answers = stored
    copy = shutil.copytree(folder / "study", tmp_path / "study")
    result = paring.tune(lambda trial: trial.suggest_float("x", -1, 1) ** 2, 8, min_gain=0, output=copy)
    trials = [[trial.params["x"], trial.value] for trial in result.study.trials]
    assert (trials[:6], len(trials)) == (answers["study"], 8)
