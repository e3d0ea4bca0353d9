import json
import math

import models
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from torch import nn

import paring
from paring.ir.experts import Experts


def test_the_command_splits_a_classifier_without_a_gradient_step_and_the_folder_quantizes(
    command, classifier_folder, review_files, tmp_path, monkeypatch
):
    files = "--data", review_files[0], "--eval", review_files[1]
    with monkeypatch.context() as patched:
        patched.delattr(torch.optim, "Adam")
        options = "--active", 0.25, "--refine", "0s", "--time", "20s", "--json"
        status, printed, _ = command("experts", classifier_folder, *files, *options, "-o", tmp_path / "split")
    report = json.loads(printed)
    assert status == 0
    assert report["quality"]["compressed"] > 95
    routings = [layer["routing"] for layer in report["mixtures"]]
    assert 96 <= sum(it["shared"] + it["active"] * it["size"] for it in routings) <= 128
    for layer in report["mixtures"]:
        assert sum(layer["use"]) == pytest.approx(layer["routing"]["active"])
        assert layer["router_cost"] <= 0.1
    assert "Router's recall" in (tmp_path / "split/report.html").read_text()

    texts = models.reviews(20, seed=5)[0]
    batch = dict(models.tokenizer()(texts, padding=True, return_tensors="pt"))
    reopened = paring.load_torch(tmp_path / "split")(**batch).detach()
    np.testing.assert_allclose(paring.load(tmp_path / "split").outputs(texts), reopened, atol=0.02)
    small = paring.quantize(tmp_path / "split", *review_files, weight_bits=8, effort="none", time="20s")
    assert len(small.model.find(Experts)) == 2
    assert small.report.quality.compressed > 95
    assert small.report.compressed.megabytes < 0.5 * report["compressed"]["megabytes"]
    with pytest.raises(paring.InputError, match="can't be cut"):
        paring.distill(small.model, models.reviews(200)[0], tokenizer=models.tokenizer(), time="5s")


def test_refining_brings_a_plain_stack_closer_to_the_dense_one(monkeypatch):
    monkeypatch.setattr("paring.moe.as_asked.USUAL_STEPS", 600)
    model, rows = models.perceptron(16, 128, 64, 128, 8), torch.randn(3000, 16)
    computed, refined = (paring.to_experts(model, rows, router="tree", refine=it) for it in (0, None))
    fresh = torch.randn(500, 16)
    before, after = ((it.model(fresh) - model(fresh)).detach().square().mean() for it in (computed, refined))
    assert after < 0.9 * before
    assert "refined on" in refined.report.steps[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"active": 0}, "over 0 and at most 1; got 0"),
        ({"active": 25}, "got 25"),
        ({"active": math.nan}, "got nan"),
        ({"router": "best"}, "one of flat, tree, chain"),
        ({"expert_size": 50}, "one of 16, 32"),
        ({"refine": "30m"}, "part of --time"),
        ({"refine": -1}, "at least zero"),
        ({}, "has no feed-forward layer"),
    ],
)
def test_what_cannot_be_split_is_refused_with_the_reason(options, message):
    with pytest.raises(paring.InputError, match=message):
        paring.to_experts(
            nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 2)), torch.randn(200, 8), **options
        )


def test_an_encoder_decoder_with_all_experts_on_writes_what_transformers_does(command, tmp_path, monkeypatch):
    monkeypatch.setattr("paring.serve.sequences.LONGEST_ANSWER", 6)
    model, tokenizer = models.stirred(models.encoder_decoder(tie_word_embeddings=False)), models.language_tokenizer()
    texts = models.reviews(90)[0]
    result = paring.to_experts(model, texts, active=1, tokenizer=tokenizer, time="20s")
    folder = result.save(tmp_path / "model")
    assert len(result.report.mixtures) == 2
    assert abs(result.report.quality.drop) < 0.01

    def written(text, count):
        ids = model.generate(tokenizer(text, return_tensors="pt").input_ids, max_new_tokens=count)
        return tokenizer.decode(ids[0, 1:], skip_special_tokens=True)

    predictor = paring.load(folder)
    assert predictor.generate(texts[0], max_new_tokens=12) == written(texts[0], 12) != ""
    assert predictor.predict(texts[:3]).tolist() == [written(text, 128) for text in texts[:3]]

    # From the second token on, the text's keys and values come from the cache, and the encoder doesn't run.
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    assert "past_key_values.0.encoder.key" in [it.name for it in session.get_inputs()]
    step = predictor.encoder.made_up_step(1, 1, 4)
    np.testing.assert_array_equal(
        *(session.run(None, step | {"input_ids": step["input_ids"] // it})[0] for it in (1, 2))
    )
    first = predictor.encoder.made_up_step(2, 3, 0)
    reopened = paring.load_torch(folder)(**{name: torch.tensor(it) for name, it in first.items()})
    np.testing.assert_allclose(session.run(None, first)[0], reopened.detach(), atol=1e-3)

    pd.DataFrame({"text": texts[:20], "label": "good0"}).to_csv(tmp_path / "rows.csv", index=False)
    status, printed, _ = command(
        "evaluate", folder, "--data", tmp_path / "rows.csv", "--metric", "exact-match", "--json"
    )
    assert (status, json.loads(printed)["score"]) == (0, 0)
