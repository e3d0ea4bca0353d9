"""Towers, last tokens, several numbers, torch's own weight files, and what is refused."""

import families
import models
import numpy as np
import pytest
import torch
import transformers
from sources import TEXTS, opened, saved, small

import paring
from paring import InputError
from paring.options import Options
from paring.passes.job import prepare
from paring.passes.original import captured
from paring.serve.encoders import run_rows
from paring.tasks import MultiRegression
from paring.train.devices import run_network

TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(("family", "padding"), [("CLIP", True), ("Siglip", "max_length")])
@torch.no_grad()
def test_the_data_chooses_the_tower_which_gives_the_librarys_features(family, padding, tmp_path):
    config = getattr(transformers, f"{family}Config")(
        text_config=TOWER | models.SIZES | {"bos_token_id": 2, "eos_token_id": 3},
        vision_config=TOWER | {"image_size": 32, "patch_size": 16},
    )
    model, tokenizer = models.stirred(getattr(transformers, f"{family}Model")(config)), models.tokenizer()
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    processor.save_pretrained(saved(tmp_path / "model", model))
    (tmp_path / "texts.txt").write_text("\n".join(families.data("BERT")))

    def features(data):
        job = prepare(tmp_path / "model", data, None, Options(task="embedding"))
        network, rows = captured(job.backend, job.source, job.task, job.encoder, job.train)[0], job.test.take(slice(4))
        return run_rows(lambda feed: run_network(network, feed), job.encoder, rows), *rows.inputs.values()

    given, texts = features(tmp_path / "texts.txt")
    inputs = tokenizer(list(texts), padding=padding, truncation=True, max_length=40, return_tensors="pt")
    mask = {"attention_mask": inputs.attention_mask} if family == "CLIP" else {}
    wanted = model.get_text_features(inputs.input_ids, **mask).pooler_output
    assert np.abs(given - wanted.numpy()).max() < 0.03 * float(wanted.abs().max())
    given, pictures = features(families.data("ViT"))
    wanted = model.get_image_features(
        **processor([each.open() for each in pictures], return_tensors="pt")
    ).pooler_output
    assert np.abs(given - wanted.numpy()).max() < 0.03 * float(wanted.abs().max())


def test_several_numbers_are_read_as_people_write_them():
    task = MultiRegression(("taste", "price"))
    labels = np.array(["[1, 2.5]", "1|2.5", "1; 2.5", [1, 2.5]], object)
    assert task.read_labels(labels, "rows.csv").tolist() == [[1, 2.5]] * 4
    with pytest.raises(InputError, match="must be 2 numbers"):
        task.read_labels(np.array(["1", "2"], object), "rows.csv")


class Planted:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_torchs_weight_file_opens_and_runs_no_code(tmp_path):
    model = small("BertForSequenceClassification")
    folder = saved(tmp_path / "model", model)
    wanted = opened(folder).outputs()
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    np.testing.assert_array_equal(opened(folder).outputs(), wanted)
    torch.save(dict(model.state_dict(), extra=Planted(tmp_path / "ran")), folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="can't be loaded"):
        opened(folder)
    assert not (tmp_path / "ran").exists()


def test_an_onnx_file_is_refused_for_what_it_is(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"")
    with pytest.raises(InputError, match="needs the torch model"):
        paring.compress(tmp_path / "model.onnx", TEXTS)


@pytest.mark.parametrize("architecture", ["WhisperForConditionalGeneration", "Wav2Vec2Model", "DetrForObjectDetection"])
def test_speech_and_detection_are_refused_without_advice(architecture, tmp_path):
    transformers.BertConfig(architectures=[architecture]).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    with pytest.raises(InputError, match=rf"is a {architecture}\..*language models\.$"):
        opened(tmp_path)


def test_longformer_is_refused_in_one_line_without_advice(tmp_path, capfd):
    folder = saved(tmp_path, small("LongformerForSequenceClassification", attention_window=4, sep_token_id=3))
    with pytest.raises(InputError, match="doesn't take this model") as refusal:
        opened(folder, TEXTS[:2]).captured()
    assert "\n" not in str(refusal.value)
    assert "def forward" not in "".join(capfd.readouterr())
