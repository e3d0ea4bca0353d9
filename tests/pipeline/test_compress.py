import copy
import json

import models
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import transformers
from torch import nn

import paring
from paring.backends.onnx.backend import OnnxBackend
from paring.pruning.to_the_floor import Pruning
from paring.serve.recipe import Recipe
from paring.serve.timing import Speed


def test_the_reported_quality_is_that_of_the_saved_file_in_plain_onnx_runtime(result, output, review_files):
    rows = pd.read_csv(review_files[1])
    feed = transformers.AutoTokenizer.from_pretrained(output)(list(rows.Review), padding=True, return_tensors="np")
    (logits,) = onnxruntime.InferenceSession(output / "model.onnx").run(None, dict(feed))
    names = np.array(list(transformers.AutoConfig.from_pretrained(output).id2label.values()))
    quality = result.report.quality
    assert quality.compressed == pytest.approx(100 * (names[logits.argmax(1)] == rows.Label).mean())
    assert quality.original > 95
    assert quality.drop <= 1
    assert result.report.compressed.megabytes == (output / "model.onnx").stat().st_size / 1e6


def test_the_folder_reopens_in_torch_with_the_same_outputs(result, output):
    texts = models.reviews(20, seed=9)[0]
    inputs = models.tokenizer()(texts, padding=True, return_tensors="pt")
    logits = paring.load_torch(output)(**inputs)
    torch.testing.assert_close(logits, result.model(**inputs))
    np.testing.assert_allclose(paring.load(output).outputs(texts), logits.detach(), atol=0.05)


def test_long_and_empty_texts_are_handled_as_the_tokenizer_would(output):
    predictor = paring.load(output)
    long = "good1 " * 38
    np.testing.assert_array_equal(*predictor.outputs([long, long + "bad1 " * 500]))
    np.testing.assert_array_equal(*predictor.outputs(["", " "]))
    assert list(predictor.predict("word1 bad2 word3 bad1")) == ["sour"]


def test_an_output_folder_can_be_compressed_again(output, review_files, later_is_faster, tmp_path):
    again = paring.compress(output, *review_files, time="1s").save(tmp_path / "again")
    inputs = models.tokenizer()(["word1 good2 good3 word4"], return_tensors="pt")
    assert paring.load_torch(again)(**inputs).argmax() == 1


def test_checking_stops_at_the_first_miss_and_falls_back(classifier_folder, review_files, later_is_faster, monkeypatch):
    def snapshots(pruning, *_, **__):
        sound, broken, deeper = (pruning._run.network.copy() for _ in range(3))
        for layer, _ in broken.sublayers():
            layer.resize(1, layer.width)
        costs = {0.5: sound, 0.3: broken, 0.1: deeper}
        return [pruning._run.candidate(it, Recipe(precision=None, cost=cost)) for cost, it in costs.items()]

    monkeypatch.setattr(Pruning, "obstacle", lambda *_: None)
    monkeypatch.setattr(Pruning, "prune", snapshots)
    report = paring.compress(classifier_folder, *review_files, time="1s", no_cascade=True).report
    assert [item.quality and item.quality.verdict for item in report.candidates] == ["proven", "proven", "missed", None]
    assert report.compressed == report.candidates[1]


def test_a_slower_model_is_never_handed_over(monkeypatch, tmp_path):
    def timings(backend, files, *_):
        return {file: [Speed(1, 1.0 + rank, 1.0, 1.0, 1.0, 1)] for rank, file in enumerate(files)}

    monkeypatch.setattr(OnnxBackend, "time", timings)
    convolutions = [part for _ in range(5) for part in (nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(inplace=True))]
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(1024, 10))
    images = torch.randn(100, 16, 8, 8)
    result = paring.compress(model, images, time="1s", max_drop=100)
    assert not result.report.improved
    assert result.report.candidates[-1].name == "int8"
    np.testing.assert_allclose(
        paring.load(result.save(tmp_path / "o")).outputs(images), model(images).detach(), atol=1e-5
    )


def test_no_loss_allowed_falls_back_to_the_exact_savings(later_is_faster):
    pairs = list(zip(models.reviews(200, 1)[0], models.reviews(200, 2)[0], strict=True))
    report = paring.compress(
        models.bert(num_labels=1), pairs, tokenizer=models.tokenizer(), max_drop=0, time="1s"
    ).report
    assert (report.task, report.quality.metric) == ("scoring", "rank-agreement")
    assert report.compressed.name == "float, exact savings"
    assert report.candidates[1].quality.verdict == "missed"


def test_a_users_module_is_unchanged_and_reopens_only_when_passed(later_is_faster, tmp_path):
    model = models.stirred(models.HandWritten()).train()
    before = copy.deepcopy(model.state_dict())
    inputs = models.batch(*[3, 8, 12, 5] * 50)
    state = torch.get_rng_state()
    result = paring.compress(model, inputs, max_drop=60, time="14s")
    assert model.training
    assert "These outputs of the original are left out: features." in result.report.notes
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    folder = result.save(tmp_path / "o")
    with pytest.raises(paring.InputError, match="your own module"):
        paring.load_torch(folder)
    other = models.batch(17, 4, 9)
    torch.testing.assert_close(paring.load_torch(folder, models.HandWritten())(**other), result.model(**other))
    assert paring.load(folder).outputs(other).shape == (3, 3)


def test_a_recurrent_model_goes_through(later_is_faster, tmp_path):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.LSTM(8, 64, batch_first=True), nn.Linear(64, 64)

        def forward(self, steps):
            return self.head(self.cell(steps)[0][:, -1])

    model, steps = Recurrent(), torch.randn(100, 6, 8)
    folder = paring.compress(model, steps, task="embedding", time="1s").save(tmp_path / "o")
    np.testing.assert_allclose(paring.load(folder).predict(steps[:3]), model(steps[:3]).detach(), atol=0.02)


@pytest.mark.parametrize("mode", ["mean_tokens", "cls_token"])
def test_an_embedders_own_pooling_and_normalisation_are_in_the_file(mode, later_is_faster, tmp_path):
    encoder, source = models.bert().bert, tmp_path / "source"
    encoder.save_pretrained(source)
    models.tokenizer().save_pretrained(source)
    steps = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"}
        for kind, path in (("Transformer", ""), ("Pooling", "1"), ("Normalize", "2"))
    ]
    (source / "modules.json").write_text(json.dumps(steps))
    (source / "1").mkdir()
    (source / "1/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True, "word_embedding_dimension": 96}))
    texts = models.reviews(200)[0]
    folder = paring.compress(source, texts, time="1s", max_drop=50).save(tmp_path / "o")
    for text, vector in zip(texts[:5], paring.load(folder).predict(texts), strict=False):
        inputs = models.tokenizer()(text, return_tensors="pt")
        tokens = encoder(**inputs)[0][0].detach()
        expected = nn.functional.normalize(tokens.mean(0) if mode == "mean_tokens" else tokens[0], dim=0)
        np.testing.assert_allclose(vector, expected, atol=0.02)
    np.testing.assert_allclose(paring.load_torch(folder)(**inputs).detach()[0], vector, atol=0.01)
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in folder.iterdir())


def test_strict_refuses_at_once_what_too_few_rows_could_never_prove(classifier_folder, review_files):
    with pytest.raises(paring.InputError, match=r"--strict can't prove .* 400 rows"):
        paring.compress(classifier_folder, *review_files, strict=True, max_drop=0.5)


@pytest.mark.parametrize(
    ("family", "settings", "task"),
    [
        ("MPNet", {"num_labels": 1}, "scoring"),
        ("Roberta", {"num_labels": 5, "problem_type": "multi_label_classification"}, "multi-label"),
    ],
)
def test_other_families_and_tasks_go_through_and_reopen(family, settings, task, later_is_faster, tmp_path):
    config = getattr(transformers, f"{family}Config")(**models.BERT_SIZES, **settings)
    model = models.stirred(getattr(transformers, f"{family}ForSequenceClassification")(config))
    tokenizer = models.tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    texts = [*models.reviews(400)[0], "word1 " * 99]
    result = paring.compress(model, texts, tokenizer=tokenizer, max_drop=100, time="16s", threads=1)
    folder = result.save(tmp_path / "o")
    assert result.report.task == task
    assert len(paring.load(folder).predict(texts)) == len(texts)
    inputs = tokenizer(texts[:9], padding=True, return_tensors="pt")
    torch.testing.assert_close(paring.load_torch(folder)(**inputs), result.model(**inputs))
