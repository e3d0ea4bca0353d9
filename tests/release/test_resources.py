"""A container's limits, on a made-up machine of 16 hardware threads in 8 cores."""

import importlib.metadata
import os
from functools import partial
from pathlib import Path

import models
import numpy as np
import onnxruntime
import pytest
import torch

import paring
from paring import resources

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")

STORED = Path(__file__).parents[1] / "stored/format-1"
V1, V2 = "5:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n0::/\n", "0::/jobs/a\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(memberships, files, mask=range(16)):
        siblings = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
        for name, text in ({"memberships": memberships} | files | siblings).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(resources, "MEMBERSHIPS", tmp_path / "memberships")
        monkeypatch.setattr(resources, "CGROUPS", tmp_path)
        monkeypatch.setattr(resources, "CPUS", tmp_path)
        monkeypatch.setattr(os, "cpu_count", lambda: 16)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask))

    return set_up


@pytest.fixture
def session_threads(monkeypatch):
    counts, session = [], onnxruntime.InferenceSession

    def recorded(path, options, **keywords):
        counts.append(options.intra_op_num_threads)
        return session(path, options, **keywords)

    monkeypatch.setattr(onnxruntime, "InferenceSession", recorded)
    return counts


@pytest.mark.parametrize(
    ("memberships", "files", "mask", "threads"),
    [
        (V2, {"jobs/a/cpu.max": "max 100000"}, range(16), 0),
        (V2, {"jobs/a/cpu.max": "250000 100000"}, range(16), 2),
        (V2, {"jobs/a/cpu.max": "max 100000", "jobs/cpu.max": "300000 100000"}, range(16), 3),
        (V2, {"jobs/a/cpu.max": "1200000 100000"}, range(16), 8),
        ("0::/\n", {"cpu.max": "20000 100000"}, range(16), 1),
        (V1, {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "50000\n"}, range(16), 4),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "50000\n"}, range(16), 0),
        (V2, {}, [0, 1, 2], 3),
        (V2, {}, [0, 8], 1),
    ],
)
def test_serving_keeps_to_the_quota_and_the_mask(machine, session_threads, memberships, files, mask, threads):
    machine(memberships, files, mask)
    paring.load(STORED / "table")
    paring.load(STORED / "table", threads=5)
    assert session_threads == [threads, 5]


def test_a_job_keeps_to_the_quota_and_reports_it(machine, session_threads, request):
    machine(V2, {"cpu.max": "100000 100000"})
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    model, seen = models.perceptron(4, 32, 2), set()
    result = paring.quantize(
        model, torch.randn(300, 4), effort="none", progress=lambda _: seen.add(torch.get_num_threads())
    )
    assert (seen, set(session_threads), torch.get_num_threads()) == ({1}, {1}, 2)
    assert "with 1 thread," in result.report.machine


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        (V1, {"memory/memory.limit_in_bytes": "300000000\n"}),
        (V1, {"memory/memory.limit_in_bytes": f"{2**63 - 4096}", "memory/docker/a/memory.limit_in_bytes": "300000000"}),
        (V2, {"jobs/a/memory.max": "max\n", "jobs/memory.max": "300000000\n"}),
    ],
)
def test_a_job_over_the_memory_limit_is_refused(machine, memberships, files):
    machine(memberships, files)
    with pytest.raises(paring.InputError, match=r"0\.3 GB is free"):
        paring.quantize(models.perceptron(4, 32, 2), np.random.default_rng(0).random((300, 4), np.float32))


def test_onnx_runtime_may_be_installed_under_another_name(monkeypatch):
    discover = importlib.metadata.Distribution.discover
    monkeypatch.setattr(
        importlib.metadata.Distribution,
        "discover",
        lambda **keywords: iter(()) if keywords.get("name") == "onnxruntime" else discover(**keywords),
    )
    evaluation = paring.evaluate(STORED / "classifier", models.reviews(20)[0])
    assert evaluation.machine.startswith(f"ONNX Runtime {onnxruntime.__version__} ")
    assert "onnxruntime" not in paring.errors.how_to_install(ImportError("something else"))
