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
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET, SMOLLM = "microsoft/resnet-18", "HuggingFaceTB/SmolLM2-135M-Instruct"
PHOTOS = ("images/photos/calibration.csv", "images/photos/eval.csv")
WIKITEXT = ("lm/wikitext2/train_head.txt.gz", "lm/wikitext2/valid.txt.gz")
BANKING77 = ("text/banking77/train.csv.gz", "text/banking77/test.csv.gz")
SST2 = ("text/sst2/train.csv.gz", "text/sst2/dev.csv.gz")


def run_python(*arguments: Any, output: int | None = None) -> dict[str, float]:
    """Call this while the process is small: a child inherits its peak memory."""
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):  # a budget that is missed is a result too
        sys.exit(f"{arguments} ended with status {os.waitstatus_to_exitcode(status)}")
    return {"minutes": (time.monotonic() - start) / 60, "peak_gb": usage.ru_maxrss * 1024 / 1e9}


def run_quietly(*arguments: Any) -> dict[str, float]:
    return run_python("-m", "paring.cli", *arguments, output=subprocess.DEVNULL)


def run_once(work: Path, *arguments: Any) -> dict[str, float]:
    """The output goes to `work / "output"`."""
    record = work / "run.json"
    if not record.exists():
        work.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(run_python("-m", "paring.cli", *arguments, "-o", work / "output")))
    return json.loads(record.read_text())
