"""Checkpoints: the networks of a run as they were a minute ago, for the same run to go on from."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import TypeAdapter
from torch import Tensor

from paring.errors import InputError
from paring.ir.network import Batch, Network
from paring.serve.folder import alone_in
from paring.serve.manifest import Edits
from paring.sources.edits import put_together, take_apart
from paring.train.loop import Progress
from paring.train.schedule import Steps

SECONDS_BETWEEN = 45.0
_PREFIX = "paring-checkpoint-"  # of all that it writes, and may delete
_STATE = f"{_PREFIX}state.json"


class Checkpoint:
    """Without a folder, it keeps nothing. A network's file is complete before the state names it."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._state: dict[str, Any] = {"facts": {}, "files": {}}
        self._started = self._saved = time.monotonic()
        self._base: tuple[Network, Batch] | None = None
        self.schedule: dict[str, list[float]] = {}  # the values of the run's schedule, which are kept too
        self.spent = 0.0  # the seconds that earlier runs had used

    @contextmanager
    def opened(self, identity: Callable[[], str], started: float) -> Iterator[None]:
        """What another job left there is dropped."""
        if self._folder is None:
            yield
            return
        with alone_in(self._folder, self._folder.resolve() / f"{_PREFIX}lock"):
            try:
                self._state["identity"] = identity()
                with suppress(OSError, ValueError, KeyError):
                    stored = json.loads((self._folder / _STATE).read_bytes())
                    if stored["identity"] == self._state["identity"]:
                        self._state, self.spent = stored, stored["spent"]
                        self.schedule.update(stored["schedule"])
                self._started = started - self.spent
                yield
            finally:
                if not (self._folder / _STATE).exists():
                    self.discard()

    def start_from(self, original: Network, example: Batch) -> None:
        """Every network that is kept descends from this one."""
        self._base = original, example

    def fact(self, name: str) -> Any:
        return self._state["facts"].get(name)

    def load(self, name: str) -> Network | None:
        if not (self._base and (stored := self._read(name))):
            return None
        network = self._base[0].copy().cpu()
        put_together(network, TypeAdapter(Edits).validate_json(stored[1]["edits"]), stored[0], self._base[1])
        return network.to(self._base[0].device)

    def save(self, networks: dict[str, Network], **facts: Any) -> None:
        if self._folder is None:
            return
        for name, network in networks.items():
            bare = network.copy(sharing=network)
            bare.drop_readouts()
            edits, tensors = take_apart(bare)
            self._write(name, tensors, {"edits": TypeAdapter(Edits).dump_json(edits).decode()})
        self._state["facts"] |= facts
        self._saved = time.monotonic()
        (fresh := self._folder / f"{_PREFIX}new").write_text(
            json.dumps(self._state | {"spent": self._saved - self._started, "schedule": self.schedule})
        )
        fresh.replace(self._folder / _STATE)
        for old in self._folder.glob(f"{_PREFIX}*.safetensors"):
            if old.name not in self._state["files"].values():
                old.unlink()

    def save_tensors(self, name: str, tensors: dict[str, Tensor], **facts: Any) -> None:
        """For a model that doesn't descend from the original."""
        self._write(name, tensors, {})
        self.save({}, **facts)

    def load_tensors(self, name: str) -> dict[str, Tensor] | None:
        stored = self._read(name)
        return stored[0] if stored else None

    def _write(self, name: str, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        if self._folder:
            file = self._state["files"][name] = f"{_PREFIX}{time.time_ns()}.safetensors"
            safetensors.torch.save_file(tensors, self._folder / file, metadata)

    def _read(self, name: str) -> tuple[dict[str, Tensor], dict[str, str]] | None:
        if not (self._folder and (file := self._state["files"].get(name))):
            return None
        try:
            with safetensors.safe_open(self._folder / Path(file).name, "pt") as stored:
                return {key: stored.get_tensor(key) for key in stored.keys()}, stored.metadata()  # noqa: SIM118
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"The checkpoint is damaged. Delete {self._folder} to start again.") from error

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved >= SECONDS_BETWEEN

    def saving(self, stage: str, networks: dict[str, Network], steps: Steps, progress: Progress) -> Progress:
        """A `progress` that also keeps these networks now and then, and the share of the steps that is done."""

        def save_and_say(line: str) -> None:
            if self.is_due:
                self.save(networks, **{stage: steps.done})
            progress(line)

        return save_and_say

    def discard(self) -> None:
        """Once the result is safe."""
        if self._folder:
            for file in self._folder.glob(f"{_PREFIX}*"):
                file.unlink()
            with suppress(OSError):  # it may hold the user's files too
                self._folder.rmdir()
