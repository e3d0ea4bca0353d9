import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import models
import pytest
import torch

import paring
from paring.train import checkpoint
from paring.train.checkpoint import Checkpoint

# Each method, the line of progress at which it is stopped, and one that the second run must do without.
METHODS = {
    "compress": ({"max_drop": 50, "size": 0.015, "time": "6s"}, "Quantizing the pruned", "Cutting what"),
    "distill": ({"keep": 0.3}, "80% of the epoch", "10% of the epoch"),
    "quantize": ({"effort": "low", "loss_threshold": 0}, "Retraining block 3", "Retraining block 2"),
    "to_experts": ({"refine": "2s"}, "Refining: step 9,", "Splitting"),
}


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN", 0.0)
    monkeypatch.setattr("paring.pruning.as_asked.FEWEST_STEPS", 150)
    monkeypatch.setattr("paring.pipeline.formats.BITS_FOR_A_SIZE", ())  # so that a size needs a cut on any machine
    return models.perceptron(16, 128, 128, 128, 4), torch.randn(1000, 16)


def interrupted(method, *job, at, **options):
    lines = []

    def progress(line):
        lines.append(line)
        if line.startswith(at):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        getattr(paring, method)(*job, progress=progress, **options)
    return lines


@pytest.mark.parametrize("method", METHODS)
def test_the_same_call_goes_on_from_where_it_was(method, job, later_is_faster, tmp_path, monkeypatch):
    (options, stop, skipped), lines = METHODS[method], []
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN", 0.2 * (method == "compress"))
    before = interrupted(method, *job, at=stop, checkpoint=tmp_path / "kept", **options)
    result = getattr(paring, method)(*job, checkpoint=tmp_path / "kept", progress=lines.append, **options)
    assert any(line.startswith(skipped) for line in before)
    assert not any(line.startswith(skipped) for line in lines)
    assert result.report.quality.compressed > 50
    assert method != "compress" or "cut to" in result.report.candidates[-1].name
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("changed", ["weight", "row", "option"])
def test_nothing_is_reused_after_a_change(changed, job, tmp_path, monkeypatch):
    def seen(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("paring.pipeline.run.export_original", seen)
    spent, opened = [], Checkpoint.opened

    def saving(self, *arguments):
        spent.append(self)
        return opened(self, *arguments)

    monkeypatch.setattr(Checkpoint, "opened", saving)

    def run(**options):
        interrupted("quantize", *job, at="never", checkpoint=tmp_path, **options)
        found = spent[-1].fact("mark")
        tmp_path.mkdir(exist_ok=True)
        spent[-1].save({}, mark=True)
        return found

    assert (run(), run()) == (None, True)
    with torch.no_grad():
        {"weight": job[0][2].weight, "row": job[1], "option": torch.zeros(1, 1)}[changed][0, 0] += 1e-3
    assert run(**{"weight_bits": 5} if changed == "option" else {}) is None


def test_two_runs_cannot_share_a_folder(tmp_path):
    with Checkpoint(tmp_path / "kept").opened(str, 0), ThreadPoolExecutor() as other:
        refusal = other.submit(Checkpoint(tmp_path / "kept").opened(str, 0).__enter__).exception()
        assert "Another run" in str(refusal)
        assert any((tmp_path / "kept").iterdir())


WORKERS = """
import json, torch, models
from functools import partial
from paring.data.rows import read_rows
from paring.serve.encoding import TextEncoder, TextInputs
from paring.tasks import Classification
from paring.train.data_parallel import joined, on_all_workers
from paring.train.loader import TeacherLoader
from paring.train.loop import train
from paring.train.schedule import Steps
from paring.train.teacher import Teacher

def direction(student, loader, steps, progress):
    momentum = train(student, loader, loader.teacher.loss, rate=lambda _: 0.0, steps=steps, progress=progress)
    flat = torch.cat([momentum[weight].flatten() for weight in student.parameters() if weight in momentum])
    return flat / flat.norm()

def gradient(student, loader):
    student.zero_grad()
    loader.teacher.loss(student, next(loader)).backward()
    return torch.cat([weight.grad.flatten() for weight in student.parameters() if weight.grad is not None])

with joined("cpu"):
    original, rows = models.captured(models.bert()), read_rows(models.reviews(300)[0])
    inputs = TextInputs(["input_ids", "attention_mask"], 30, 0, False, False)
    encoder = TextEncoder(models.tokenizer().backend_tokenizer, inputs)
    teacher, student = Teacher(original, Classification(), [models.batch(*range(3, 20))]), original.copy()
    teacher.attach(student)
    models.stirred(student)  # the other process must get these weights
    ours, same = (TeacherLoader(teacher, rows, encoder, 0) for _ in range(2))
    together = on_all_workers(partial(direction, student), ours, Steps(1), lambda _: None)
    theirs = same.for_another_process()(1, student.device)
    own, other = gradient(student, same), gradient(student, theirs)
    print(json.dumps([float((together - each / each.norm()).norm()) for each in (own + other, own)]))
"""


def test_two_processes_make_the_step_that_one_would_on_both_their_batches(tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    settings = {"PYTHONPATH": str(Path(models.__file__).parent), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*launch, "--nproc-per-node=2", tmp_path / "workers.py"],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    together, own = json.loads(done.stdout.splitlines()[-1])
    assert together < 0.02 < 0.1 < own
