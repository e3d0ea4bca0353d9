"""Running a Paring command as a user would, once, with its wall time and peak memory."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SST2 = ("text/sst2/train.csv.gz", "text/sst2/dev.csv.gz")


def run_once(work: Path, *arguments: Any) -> dict[str, float]:
    """The output goes to `work / "output"`. Call this while the process is small: a child inherits its peak memory."""
    record = work / "run.json"
    if not record.exists():
        work.mkdir(parents=True, exist_ok=True)
        start = time.monotonic()
        process = subprocess.Popen([sys.executable, "-m", "paring.cli", *arguments, "-o", work / "output"])
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 3):  # a budget that is missed is a result too
            sys.exit(f"paring {arguments[0]} ended with status {os.waitstatus_to_exitcode(status)}")
        costs = {"minutes": (time.monotonic() - start) / 60, "peak_gb": usage.ru_maxrss * 1024 / 1e9}
        record.write_text(json.dumps(costs))
    return json.loads(record.read_text())
