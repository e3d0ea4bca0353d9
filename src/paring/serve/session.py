"""An ONNX file in ONNX Runtime."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from paring.resources import core_limit

Feed = dict[str, NDArray[Any]]
PAST, PRESENT = "past_key_values.", "present."  # how the inputs and outputs of a cache start


class Session:
    """Runs a file with the runtime's default optimisations. `threads` of None takes the cores that may be used."""

    def __init__(self, path: Path | bytes, threads: int | None = None, *, takes_turns: bool = False) -> None:
        onnxruntime.disable_telemetry_events()  # in case it was imported before Paring
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or core_limit() or 0
        options.log_severity_level = 3
        if takes_turns:
            # Otherwise its threads spin on after a run, and slow down whatever is timed next.
            options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self._inputs = [item.name for item in self._session.get_inputs()]
        pasts = (item for item in self._session.get_inputs() if item.name.startswith(PAST))
        self._caches = {item.name: (item.shape[1], item.shape[3]) for item in pasts}
        self._zeros = cache(_zeros)
        self._joins = sum(not item.name.startswith(PRESENT) for item in self._session.get_outputs()) > 1

    def __call__(self, feed: Feed) -> NDArray[np.float32]:
        """The logits; or several outputs, joined into one line for each row."""
        outputs = self.all_outputs(feed)
        return np.hstack([output.reshape(len(output), -1) for output in outputs]) if self._joins else outputs[0]

    def all_outputs(self, feed: Feed) -> list[NDArray[np.float32]]:
        """A cache that was made for another model's heads, empty or made up for timing, is replaced by zeros."""
        own = {name: feed.get(name) for name in self._inputs}
        for name, (heads, size) in self._caches.items():
            if (given := own[name]) is None or given.shape[1::2] != (heads, size):
                rows, _, length, _ = (feed[next(iter(self._caches))] if given is None else given).shape
                own[name] = self._zeros(name, (rows, heads, length, size))
        return self._session.run(None, own)


def _zeros(name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Each cache has memory of its own, which has been written, so that reading it takes as long as a real one."""
    return np.full(shape, 0, np.float32)


def file_megabytes(path: Path) -> float:
    """The size of a model, with its external weights if it has any."""
    return sum(part.stat().st_size for part in path.parent.glob(f"{path.name}*")) / 1e6
