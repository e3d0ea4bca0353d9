"""Runs Paring and its rivals side by side, and writes the tables in docs/benchmarks.md.

    python benchmarks/run.py [CASE ...]

With no case named, it runs those that have no result yet. Delete a case's file in benchmarks/results to
measure it again, and its folder in benchmarks/work to compress it again too.
"""

import json
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from commands import BANKING77, DISTILBERT, HERE, MINILM, SST2, run_once
from summary import write_tables
from tables import data_folder

TIMING_SECONDS = 40


@dataclass(frozen=True)
class Case:
    model: str
    data: str
    evaluation: str
    time: str
    seed: int = 0
    labelled: bool = True  # if not, Paring gets the training texts alone and never sees the evaluation rows
    budgets: tuple[str, ...] = ()


CASES = {
    "sst2-3m": Case(DISTILBERT, *SST2, "3m"),
    **{f"sst2-30m-seed{seed}": Case(DISTILBERT, *SST2, "30m", seed) for seed in range(3)},
    "sst2-budgets-12m": Case(DISTILBERT, *SST2, "12m", budgets=("--speedup", "11.5", "--size", "17")),
    "banking77-20m": Case(MINILM, *BANKING77, "20m", labelled=False),
}


def compress(case: Case, data: Path, work: Path) -> dict[str, float]:
    inputs = ["--data", data / case.data, "--eval", data / case.evaluation, "--max-drop", "1"]
    if not case.labelled:
        import pandas as pd

        work.mkdir(parents=True, exist_ok=True)
        pd.read_csv(data / case.data)[["text"]].to_csv(work / "texts.csv", index=False)
        inputs = ["--data", work / "texts.csv"]
    return run_once(work, "compress", case.model, *inputs, *case.budgets, "--time", case.time, "--seed", str(case.seed))


def measure(case: Case, data: Path, output: Path) -> dict[str, Any]:
    """The quality of Paring's file and of every rival, and their speeds taken in turns."""
    import numpy as np

    import paring  # before the rivals, as it turns the runtime's telemetry off

    # isort: split
    from rivals import INT8_RIVAL, machine, onnx_runner, rivals

    from paring.data.rows import read_rows
    from paring.evaluation.verdict import with_labels
    from paring.pipeline.original import export_original
    from paring.runtime.encoders import run_rows
    from paring.runtime.timing import serving_feeds, time_serving
    from paring.source.opening import open_source

    predictor = paring.load(output, threads=1)
    task, encoder = predictor.task, predictor.encoder
    rows, labels = with_labels(read_rows(data / case.evaluation), task)
    train = read_rows(data / case.data, labelled=False)
    source, metric = open_source(case.model, None), task.metrics()[0]
    with tempfile.TemporaryDirectory() as scratch:
        float_file = export_original(source, task, encoder, train, Path(scratch)).file
        runners = rivals(source, float_file, serving_feeds(encoder, train, 1)[:300])
        runners["Paring"] = onnx_runner(output / "model.onnx")
        models = {name: model for name, (model, _) in runners.items()}
        scorers = {name: metric.scorer(run_rows(model, encoder, rows), labels) for name, model in models.items()}
        speeds = time_serving(models, encoder, rows, 1, TIMING_SECONDS)
    report = predictor.manifest.report
    return {
        "metric": metric.name,
        "machine": machine(),
        "rival": INT8_RIVAL,
        "verdict": report["verdict"],
        "steps": report["steps"],
        "candidates": [{"name": item["name"], "quality": item["quality"]} for item in report["candidates"]],
        "models": {
            name: {
                "score": 100 * scorers[name](np.arange(len(rows))),
                "megabytes": megabytes,
                "speeds": [asdict(speed) for speed in speeds[name]],
            }
            for name, (_, megabytes) in runners.items()
        },
    }


def main(names: list[str]) -> None:
    if unknown := set(names) - CASES.keys():
        sys.exit(f"Unknown case {', '.join(unknown)}; the cases are {', '.join(CASES)}.")
    data, results = data_folder(), HERE / "results"
    results.mkdir(exist_ok=True)
    pending = [name for name in names or CASES if not (results / f"{name}.json").exists()]
    # All compress before any is measured, while this process is small: a child inherits its peak memory.
    runs = {name: compress(CASES[name], data, HERE / "work" / name) for name in pending}
    for name, run in runs.items():
        measured = measure(CASES[name], data, HERE / "work" / name / "output")
        (results / f"{name}.json").write_text(json.dumps(run | measured, indent=1) + "\n")
    done = {name: json.loads(file.read_text()) for name in CASES if (file := results / f"{name}.json").exists()}
    write_tables(done)


if __name__ == "__main__":
    main(sys.argv[1:])
