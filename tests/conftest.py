import math
import os
import secrets
import socket
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import models
import pandas as pd
import pytest
import torch
import transformers
from waiting import until

import paring
from paring.backends.onnx.backend import OnnxBackend
from paring.cli import app
from paring.passes.run import Run
from paring.serve import timing
from paring.serve.timing import Speed
from paring.train.schedule import Schedule, Steps
from paring.tuning.parent_watch import watching_parent


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", *filter(None, [torch.accelerator.current_accelerator(check_available=True)])], ids=str)
def device(request):
    """The CPU, and a GPU if there is one."""
    return torch.device(request.param)


@pytest.fixture(autouse=True, scope="session")
def _brief_timings():
    """No test hangs on a measured time, so none waits for a good one."""
    with mock.patch.object(timing, "MOST_SECONDS", 0.02), mock.patch.object(Run, "mean_milliseconds", times_by_weights):
        yield


def speed(milliseconds):
    return Speed(1, milliseconds, milliseconds, milliseconds, 1000 / milliseconds, 1)


def times_by_weights(run, files, seconds):
    """In place of timing files: each weight of a layer takes a nanosecond, or less in integers."""
    weights = map(models.layer_weights, [run.original.file, *files])
    return [1e-6 * (100 + floats + 0.4 * integers) for floats, integers in weights]


@pytest.fixture(scope="session")
def fixed_steps():
    """Within this, no stretch of training depends on the clock: each has the steps given for the end of its name.

    Other numbers of the schedule can be fixed the same way. The run needs an ample `time`.
    """

    @contextmanager
    def fixing(fixed):
        def given(name):
            return next((value for end, value in fixed.items() if name.endswith(end)), None)

        numbers = Schedule.numbers

        def fixed_numbers(schedule, name, measure):
            return numbers(schedule, name, measure if given(name) is None else lambda: [given(name)])

        def steps(schedule, name, deadline, most=math.inf, start=0.0):
            schedule.values[schedule.prefix + name] = [0, total := min(most, given(name) or 0), total]
            return Steps(total)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Schedule, "numbers", fixed_numbers)
            patch.setattr(Schedule, "steps", steps)
            yield

    return fixing


@pytest.fixture(scope="session")
def faster_by_rank():
    """The tests' models are too small for real timings to rank them the same way on every machine."""

    def timings(backend, files, *_):
        return {candidate: [speed(1 / 2**rank)] for rank, candidate in enumerate(files)}

    return lambda: mock.patch.object(OnnxBackend, "time", timings)


@pytest.fixture
def later_is_faster(faster_by_rank):
    with faster_by_rank():
        yield


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["paring", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            app.main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def classifier_folder(tmp_path_factory):
    """A small BERT that has really learned to tell sweet reviews from sour ones."""
    torch.manual_seed(0)
    config = transformers.BertConfig(**models.BERT_SIZES, id2label={0: "sour", 1: "sweet"})
    model, tokenizer = transformers.BertForSequenceClassification(config), models.tokenizer()
    optimizer = torch.optim.Adam(model.parameters(), 5e-4)
    for step in range(200):
        texts, labels = models.reviews(32, seed=1000 + step)
        targets = torch.tensor([label == "sweet" for label in labels]).long()
        model(**tokenizer(texts, padding=True, return_tensors="pt"), labels=targets).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = tmp_path_factory.mktemp("classifier")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def review_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reviews")
    for name, count, seed in (("train", 1500, 1), ("eval", 400, 2)):
        texts, labels = models.reviews(count, seed)
        pd.DataFrame({"Review": texts, "Label": labels}).to_csv(folder / f"{name}.csv", index=False)
    return folder / "train.csv", folder / "eval.csv"


@pytest.fixture(scope="session")
def result(classifier_folder, review_files):
    return paring.compress(classifier_folder, *review_files, time="25s", batch_size=16)


@pytest.fixture(scope="session")
def output(result, tmp_path_factory):
    return result.save(tmp_path_factory.mktemp("output") / "model")


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    """The address of a Ray cluster of two nodes on loopback, each with one core."""
    home = tmp_path_factory.mktemp("ray")
    # Without this file, the head asks the network what cloud it is in, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Ray replaces 127.0.0.1 by the machine's outside address, unless it is told to expect one node. The second
    # node can't be told that, so it spells the address another way.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    start = [str(Path(sys.executable).with_name("ray")), "start", "--block", "--disable-usage-stats", "--num-cpus=1"]
    start += ["--object-store-memory=100000000"]
    roles = {
        "head": ["--head", f"--port={port}", "--include-dashboard=false"],
        "other": [f"--address=[::ffff:127.0.0.1]:{port}"],
    }
    with ExitStack() as nodes:
        for name, role in roles.items():
            log = home / f"{name}.log"
            environment = os.environ | {"HOME": str(home), "NODE_NAME": name, "PYTHONUNBUFFERED": "1"}
            environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = str(int(name == "other"))
            output = nodes.enter_context(log.open("w"))
            node = nodes.enter_context(watching_parent(start + role, env=environment, stdout=output, stderr=output))
            until(lambda node=node, log=log: node.poll() is not None or "Ray runtime started" in log.read_text())
            assert node.poll() is None, log.read_text()
        yield f"127.0.0.1:{port}"
