import errno
import itertools
import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors

import paring
from paring.serve.folder import claimed, open_folder, publish

STORED = Path(__file__).parents[1] / "stored/format-1"
OLD, NEW = STORED / "classifier", STORED / "table"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def names(folder):
    return [path.name for path in folder.iterdir()]


@pytest.fixture
def earlier(tmp_path):
    return shutil.copytree(OLD, tmp_path / "outputs/out")


@pytest.fixture
def table(tmp_path):
    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{number},{number % 2}\n" for number in range(8)))
    return tmp_path / "rows.csv"


def states_while(action, folder, copies):
    """What a kill would leave: a copy of the folder from before each change that `action` makes to it."""
    states, busy = [], False

    def before(change):
        def copy_first(*arguments, **keywords):
            nonlocal busy
            if not busy:
                busy = True
                states.append(shutil.copytree(folder, copies / str(len(states)) / "out"))
                busy = False
            return change(*arguments, **keywords)

        return copy_first

    with pytest.MonkeyPatch.context() as patch:
        for name in ("mkdir", "rename", "replace", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, before(getattr(os, name)))
        action(folder)
    return states


def opened(folder):
    open_folder(folder)
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_a_kill_at_any_step_of_saving_leaves_one_whole_output(earlier, tmp_path):
    states = states_while(lambda folder: publish(NEW, folder), earlier, tmp_path / "states")
    outcomes = [[contents(OLD), contents(NEW)].index(opened(folder)) for folder in states]
    assert (outcomes, set(outcomes)) == (sorted(outcomes), {0, 1})
    for folder in states:
        publish(NEW, folder)
        assert (contents(folder), names(folder.parent)) == (contents(NEW), ["out"])


def test_a_second_kill_while_the_first_is_undone_loses_nothing(earlier, tmp_path):
    states = states_while(lambda folder: publish(NEW, folder), earlier, tmp_path / "first")
    worst = [folder for folder in states if not (folder / "paring.json").exists()][-1]
    states = states_while(open_folder, worst, tmp_path / "second")
    assert len(states) > len(names(OLD))
    assert all(opened(folder) == contents(OLD) for folder in states)


@pytest.mark.parametrize("failing_move", range(1, len(names(OLD)) + len(names(NEW)) + 1))
def test_a_failed_move_puts_the_earlier_output_back(earlier, monkeypatch, failing_move):
    rename, moves = Path.rename, itertools.count(1)

    def failing(path, target):
        if next(moves) == failing_move:
            raise OSError("disk trouble")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(OSError, match="disk trouble"):
        publish(NEW, earlier)
    assert (contents(earlier), names(earlier.parent)) == (contents(OLD), ["out"])


@pytest.mark.parametrize(
    ("writer", "error"),
    [
        ("shutil.copyfile", OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))),
        ("safetensors.torch.save_file", safetensors.SafetensorError(f"I/O error: {os.strerror(errno.ENOSPC)}")),
    ],
)
def test_a_full_disk_is_named_and_the_earlier_output_stays(command, earlier, table, monkeypatch, writer, error):
    def full(*_):
        raise error

    monkeypatch.setattr(writer, full)
    status, _, said = command("table", "pretrain", table, "-o", earlier)
    assert (status, said.splitlines()[-1][:22]) == (2, "paring: A disk is full")
    assert (contents(earlier), names(earlier.parent)) == (contents(OLD), ["out"])


@pytest.mark.parametrize("arguments", [("table", "pretrain"), ("compress", OLD, "--data")])
def test_a_second_run_on_one_folder_is_refused(command, earlier, table, arguments):
    with claimed(earlier), ThreadPoolExecutor() as other:
        status, _, said = other.submit(command, *arguments, table, "-o", earlier).result()
    assert (status, said.splitlines()[-1][:28]) == (2, "paring: Another run is using")
    assert contents(earlier) == contents(OLD)


def test_a_users_file_in_an_earlier_output_is_never_deleted(earlier):
    (earlier / "notes.txt").write_text("mine")
    with pytest.raises(paring.InputError, match=r"notes\.txt"):
        publish(NEW, earlier)


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("paring.json", "load"),
        ("model.onnx", "load"),
        ("tokenizer.json", "load"),
        ("tokenizer.json", "load_torch"),
        ("config.json", "load_torch"),
        ("paring.safetensors", "load_torch"),
        ("tokenizer_config.json", "quantize"),
    ],
)
def test_a_truncated_file_is_called_damaged(earlier, name, opening):
    os.truncate(earlier / name, (earlier / name).stat().st_size // 2)
    with pytest.raises(paring.InputError, match="damaged"):
        getattr(paring, opening)(earlier, *[["a text"]] * (opening == "quantize"))


def test_a_newer_format_is_neither_read_nor_replaced(earlier):
    (earlier / "paring.json").write_text('{"format_version": 99}')
    for attempt in (lambda: paring.load(earlier), lambda: publish(NEW, earlier)):
        with pytest.raises(paring.InputError, match=r"format 99.*Upgrade"):
            attempt()


def test_an_unreachable_hub_is_named(command, earlier, table, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        status, _, said = command("compress", "maker/model", "--data", table, "-o", earlier)
    assert status == 2
    assert "isn't in the cache, and the hub can't be reached" in said
    assert (contents(earlier), names(earlier.parent)) == (contents(OLD), ["out"])
