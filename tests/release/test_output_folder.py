"""Where an output and its private run folder may be written, and who may read them."""

import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import models
import pandas as pd
import pytest
import torch

import paring

STORED = Path(__file__).parents[1] / "stored/format-1"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def quantized():
    return paring.quantize(models.perceptron(4, 32, 2), torch.randn(300, 4), effort="none")


@pytest.fixture
def reviews(tmp_path):
    pd.DataFrame({"text": models.reviews(300)[0]}).to_csv(tmp_path / "reviews.csv", index=False)
    return tmp_path / "reviews.csv"


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """The user's cache and the temporary folder. Nothing can be made beside `out`: a file is in the way."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    (tmp_path / "out.paring-run").touch()


def test_the_run_folder_is_private_and_can_be_deleted(quantized, tmp_path):
    out = quantized.save(tmp_path / "out")
    assert quantized.run_folder == tmp_path / "out.paring-run"
    assert (mode(quantized.run_folder), mode(quantized.run_folder / "disagreements.html")) == (0o700, 0o600)
    shutil.rmtree(quantized.run_folder)
    assert len(paring.load(out).predict(torch.zeros(3, 4).numpy())) == 3
    quantized.save(out)
    assert (quantized.run_folder / "disagreements.html").exists()


def test_git_leaves_the_run_folder_out(quantized, tmp_path):
    quantized.save(tmp_path / "out")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path, text=True) == "?? out/\n"


def test_the_run_folder_moves_to_the_cache_and_then_to_the_temporary_folder(quantized, tmp_path, elsewhere):
    quantized.save(tmp_path / "out")
    assert (quantized.run_folder.parent, mode(quantized.run_folder)) == (tmp_path / "cache/paring", 0o700)
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    quantized.save(tmp_path / "out")
    assert (quantized.run_folder.parent, mode(quantized.run_folder)) == (tmp_path / "temporary", 0o700)


def test_the_run_folder_is_never_in_the_output(quantized, tmp_path, elsewhere, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "out/cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "out"))
    with pytest.raises(paring.InputError, match="private folder outside"):
        quantized.save(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_run_folder_is_never_in_another_output(quantized, tmp_path, elsewhere):
    quantized.save(quantized.save(tmp_path / "first") / "second")
    assert not quantized.run_folder.is_relative_to(tmp_path / "first")


def test_a_link_is_not_taken_for_the_run_folder(quantized, tmp_path, elsewhere):
    (tmp_path / "public").mkdir()
    (tmp_path / "other.paring-run").symlink_to(tmp_path / "public")
    quantized.save(tmp_path / "other")
    assert list((tmp_path / "public").iterdir()) == []


def test_the_working_directory_is_written_and_stays(quantized, tmp_path, monkeypatch):
    (tmp_path / "here/lost+found").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    for _ in range(2):
        quantized.save(".")
        assert Path("model.onnx").exists()
    assert Path("lost+found").exists()
    assert quantized.run_folder == tmp_path / "here.paring-run"


@pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode, reason="needs to mount"
)
def test_a_volume_in_a_read_only_folder_is_written(classifier_folder, reviews, tmp_path):
    volume = shutil.copytree(STORED / "table", tmp_path / "volume")
    (tmp_path / "root/out").mkdir(parents=True)
    mounts = 'mount --bind -o ro root root && mount --bind volume root/out && exec "$@"'
    quantize = [sys.executable, "-m", "paring.cli", "quantize", classifier_folder, "--data", reviews]
    quantize += ["-o", "root/out", "--effort", "none", "--time", "1s", "--json"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    said = subprocess.check_output(
        ["unshare", "-rm", "sh", "-c", mounts, "sh", *quantize], cwd=tmp_path, env=environment
    )
    assert paring.load(volume).predict("good1 good2") == ["sweet"]
    assert set(contents(volume)) == {"paring.json", *paring.load(volume).manifest.files}
    (page,) = tmp_path.glob("cache/paring/*/disagreements.html")
    assert json.loads(said)["run_folder"] == str(page.parent)


def test_modes_are_kept_and_new_files_get_the_manifests(quantized, tmp_path):
    out = shutil.copytree(STORED / "table", tmp_path / "out")
    out.chmod(0o700)
    for file in out.iterdir():
        file.chmod(0o440 if file.name == "model.onnx" else 0o600)
    quantized.save(out)
    assert mode(out) == 0o700
    expected = {"model.onnx": 0o440, "paring.json": 0o600, "paring.safetensors": 0o600, "report.html": 0o600}
    assert {file.name: mode(file) for file in out.iterdir()} == expected


@pytest.mark.parametrize("output", ["model", "model/", "link", "other/../model"])
@pytest.mark.parametrize("job", ["quantize", "compress", "experts", "student", "subfolder"])
def test_a_source_is_refused_as_the_output_before_any_work(command, reviews, tmp_path, monkeypatch, job, output):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(STORED / "classifier", tmp_path / "model")
    Path("link").symlink_to("model")
    Path("other").mkdir()
    indirect = {
        "student": ("distill", "no-such-teacher", "--student", model),
        "subfolder": ("quantize", tmp_path, "--subfolder", "model"),
    }
    status, _, said = command(*indirect.get(job, (job, model)), "--data", reviews, "-o", output)
    assert (status, "would replace the model that it is made from" in said) == (2, True)
    assert contents(model) == contents(STORED / "classifier")


def test_a_result_is_not_saved_over_its_source(reviews, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(STORED / "classifier", tmp_path / "model")
    result = paring.quantize("model", reviews, effort="none", time="1s")
    monkeypatch.chdir(model)
    with pytest.raises(paring.InputError, match="would replace the model"):
        result.save(".")
    assert contents(model) == contents(STORED / "classifier")


def test_a_refused_run_leaves_nothing_behind(command, reviews, tmp_path):
    assert command("quantize", STORED / "classifier", "--data", reviews, "-o", tmp_path / "out", "--task", "x")[0] == 2
    assert list(tmp_path.iterdir()) == [reviews]
