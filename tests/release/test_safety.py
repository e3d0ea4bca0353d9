import json
import shutil
import socket
from pathlib import Path

import models
import onnx
import pytest

import paring
from paring.sources.opening import open_source

STORED = Path(__file__).parents[1] / "stored/format-1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "classifier", tmp_path / "out")


@pytest.fixture
def connections(monkeypatch):
    """The addresses that were asked for. None is reached."""
    asked = []

    def refuse(*arguments, **_):
        asked.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    return asked


def change(file, **entries):
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


def cached(cache, source):
    """As transformers leaves it."""
    (cache / "models--maker--model/refs").mkdir(parents=True)
    (cache / "models--maker--model/refs/main").write_text("a" * 40)
    return shutil.copytree(source, cache / "models--maker--model/snapshots" / ("a" * 40))


def test_an_offline_run_makes_no_connection(classifier_folder, tmp_path, monkeypatch, connections):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    cached(tmp_path, classifier_folder)
    out = paring.compress("maker/model", models.reviews(200)[0], time="1s").save(tmp_path / "out")
    assert paring.load(out).manifest.source.revision == "a" * 40
    assert connections == []
    assert not [file for file in out.iterdir() if str(tmp_path).encode() in file.read_bytes()]


def test_no_code_that_a_folder_names_is_run(folder, tmp_path, connections):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForSequenceClassification"), "own.Own")
    kernels = dict.fromkeys(("attn_implementation", "_attn_implementation", "_attn_implementation_internal"), "a/b")
    change(folder / "config.json", auto_map=classes, **kernels)
    change(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    assert open_source(folder, None).tokenizer("good1").input_ids == [2, 5, 3]
    assert (connections, (tmp_path / "ran").exists()) == ([], False)


@pytest.mark.parametrize("entry", ["tokenizer_file", "fast_tokenizer_files"])
def test_a_tokenizer_outside_the_folder_is_not_read(folder, tmp_path, entry):
    (outside := tmp_path / "tokenizer.1.0.json").write_text("not to be read")
    change(folder / "tokenizer_config.json", **{entry: str(outside) if entry == "tokenizer_file" else [str(outside)]})
    with pytest.raises(paring.InputError, match="outside its folder"):
        open_source(folder, None)


def test_a_link_out_of_the_folder_is_refused(folder, tmp_path):
    (folder / "tokenizer.json").symlink_to((folder / "tokenizer.json").rename(tmp_path / "elsewhere"))
    for opening in (paring.load, paring.load_torch):
        with pytest.raises(paring.InputError, match="outside its folder"):
            opening(folder)


def test_a_link_in_a_subfolder_is_refused_too(folder, tmp_path):
    (folder / "additional_chat_templates").mkdir()
    (tmp_path / "elsewhere").write_text("not to be read")
    (folder / "additional_chat_templates/other.jinja").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(paring.InputError, match="outside its folder"):
        open_source(folder, None)


@pytest.mark.parametrize("absolute", [False, True])
def test_weights_outside_the_folder_are_not_read(folder, tmp_path, absolute):
    file = folder / "model.onnx"
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="weights")
    assert paring.load(folder).predict("good1")
    (folder / "weights").rename(tmp_path / "weights")
    model = onnx.load(file, load_external_data=False)
    for entry in (it for tensor in model.graph.initializer for it in tensor.external_data if it.key == "location"):
        entry.value = str(tmp_path / "weights") if absolute else "../weights"
    file.write_bytes(model.SerializeToString())
    with pytest.raises(paring.InputError, match="damaged"):
        paring.load(folder)


def test_a_chat_template_cannot_reach_python(tmp_path):
    folder = shutil.copytree(STORED / "language", tmp_path / "out")
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(paring.InputError, match="unsafe"):
        paring.load(folder).generate([{"role": "user", "content": "word1"}])
