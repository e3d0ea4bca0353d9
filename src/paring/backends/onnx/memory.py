"""The memory that serving a file takes, measured in a fresh process."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

from paring.serve.session import Feed, Session
from paring.tasks.task import model_inputs


def megabytes_in_memory(file: Path, feed: Feed, threads: int | None) -> float:
    """How much a process that has imported the runtime grows by opening the file and answering the feed."""
    with tempfile.TemporaryDirectory(prefix="paring-") as folder:
        np.savez(stored := Path(folder) / "feed.npz", allow_pickle=False, **model_inputs(feed))
        command = [sys.executable, "-P", "-m", __name__, str(file), str(stored), str(threads or 0)]
        return float(subprocess.run(command, check=True, capture_output=True).stdout)


def _growth(file: str, stored: str, threads: str) -> float:
    feed, before = dict(np.load(stored)), psutil.Process().memory_info().rss
    session = Session(Path(file), int(threads))
    for _ in range(2):  # the runtime plans its memory during the first call
        session(feed)
    return (psutil.Process().memory_info().rss - before) / 1e6


if __name__ == "__main__":
    sys.stdout.write(str(_growth(*sys.argv[1:])))
