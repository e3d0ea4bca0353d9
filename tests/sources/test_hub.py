"""Names on the hub, served here by a small stand-in for it on the loopback address."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import torch
from sources import saved, small

import paring
from paring.sources.opening import open_source

OLD, NEW = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """One repository, maker/model, whose commits are the folders in `server.commits`."""

    def do_GET(self):
        path = urlsplit(self.path).path
        action, revision, *file = path.removeprefix("/api/models").removeprefix("/maker/model/").split("/")
        commit = self.server.branches.get(revision, revision)
        if revision == "gated":
            return self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        folder, headers = self.server.commits / commit, {"X-Repo-Commit": commit}
        if not folder.is_dir():
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if action == "revision":
            body = json.dumps({"id": "maker/model", "sha": commit}).encode()
        elif action == "tree":
            files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()
            ]
            body = json.dumps(entries).encode()
        else:
            body = folder.joinpath(*file).read_bytes()
        self.answer(200, body, headers | {"ETag": digest(body)})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha256(data).hexdigest()[:40]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.branches = tmp_path / "commits", {"main": OLD, "first": OLD}
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def publish(folder):
    model = small("BertForSequenceClassification")
    saved(folder, model)
    return model


def assert_is(source, model):
    torch.testing.assert_close(source.module.state_dict(), model.state_dict())


def test_a_newer_commit_is_fetched_unless_a_revision_is_given(hub):
    old, new = publish(hub.commits / OLD), publish(hub.commits / NEW)
    assert_is(open_source("maker/model", None), old)
    hub.branches["main"] = NEW
    assert_is(source := open_source("maker/model", None), new)
    assert source.origin.revision == NEW
    assert_is(open_source("maker/model", None, revision="first"), old)
    with pytest.raises(paring.InputError, match="has no revision 'second'"):
        open_source("maker/model", None, revision="second")


def test_a_gated_model_is_called_that(hub):
    with pytest.raises(paring.InputError, match="is gated"):
        open_source("maker/model", None, revision="gated")


def test_a_subfolder_of_a_repository_or_a_folder(hub):
    publish(hub.commits / OLD)
    inner = publish(hub.commits / OLD / "runs/best")
    assert_is(source := open_source("maker/model", None, subfolder="runs/best"), inner)
    assert (source.origin.revision, source.origin.subfolder) == (OLD, "runs/best")
    assert_is(open_source(hub.commits / OLD, None, subfolder="runs/best"), inner)
    for subfolder, message in (("other", "has no subfolder 'other'"), ("../..", "inside the model's folder")):
        with pytest.raises(paring.InputError, match=message):
            open_source(hub.commits / OLD, None, subfolder=subfolder)


def test_the_commands_take_a_revision_and_a_subfolder(hub, command, tmp_path):
    publish(hub.commits / OLD)
    (tmp_path / "rows.txt").write_text("word1")
    start = ("quantize", "maker/model", "--data", tmp_path / "rows.txt", "-o", tmp_path / "out")
    assert "has no revision 'second'" in command(*start, "--revision", "second")[2]
    assert "has no subfolder 'other'" in command(*start, "--subfolder", "other")[2]


def test_a_cached_sharded_model_opens_offline_though_the_cache_lacks_other_files(hub, tmp_path, monkeypatch):
    model = publish(folder := hub.commits / OLD)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="20KB")
    (folder / "trainer_state.json").write_text("{}")
    open_source("maker/model", None)
    snapshot = tmp_path / "cache/models--maker--model/snapshots" / OLD
    (snapshot / "trainer_state.json").unlink()  # transformers wouldn't have fetched it
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_is(open_source("maker/model", None), model)


def test_a_cached_embedder_without_its_pooling_is_refused_offline(hub, tmp_path, monkeypatch):
    publish(folder := hub.commits / OLD)
    (folder / "modules.json").write_text("[]")
    open_source("maker/model", "embedding")
    shutil.move(tmp_path / "cache/models--maker--model/snapshots" / OLD / "modules.json", tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(paring.InputError, match="isn't in the cache"):
        open_source("maker/model", "embedding")
