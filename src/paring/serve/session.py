"""An ONNX file in ONNX Runtime."""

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

    def __init__(self, path: Path, threads: int | None = None, *, takes_turns: bool = False) -> None:
        onnxruntime.disable_telemetry_events()  # in case it was imported before Paring
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or core_limit() or 0
        options.log_severity_level = 3
        if takes_turns:
            # Otherwise its threads spin on after a run, and slow down whatever is timed next.
            options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self._inputs = [item.name for item in self._session.get_inputs()]
        self._joins = sum(not item.name.startswith(PRESENT) for item in self._session.get_outputs()) > 1

    def __call__(self, feed: Feed) -> NDArray[np.float32]:
        """The logits; or several outputs, joined into one line for each row."""
        outputs = self.all_outputs(feed)
        return np.hstack([output.reshape(len(output), -1) for output in outputs]) if self._joins else outputs[0]

    def all_outputs(self, feed: Feed) -> list[NDArray[np.float32]]:
        return self._session.run(None, {name: feed[name] for name in self._inputs})


def file_megabytes(path: Path) -> float:
    """The size of a model, with its external weights if it has any."""
    return sum(part.stat().st_size for part in path.parent.glob(f"{path.name}*")) / 1e6
