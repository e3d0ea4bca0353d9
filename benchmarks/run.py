"""Runs `paring compress` with a plain CPU's compute, times it beside ONNX Runtime, and writes docs/benchmarks.md.

    python benchmarks/run.py [CASE ...]

With no case named, it runs those that have no result yet. Delete a case's file in benchmarks/results/compress to
measure it again, and its folder in benchmarks/work/compress to compress it again too.
"""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from commands import HERE, run_once
from compress_cases import CASES, Case, Files, files_of
from compress_table import write_table

PLAIN_GFLOPS = 80  # of two cores of a first-generation EPYC, in float32
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
TIMING_SECONDS = 16
RESULTS, WORK = HERE / "results" / "compress", HERE / "work" / "compress"


def gigaflops() -> float:
    """Of torch's best large product here."""
    import timeit

    import torch

    rows, width, neurons = 1024, 768, 3072
    inputs, weight = torch.rand(rows, width), torch.rand(width, neurons)
    return 2e-9 * rows * width * neurons / min(timeit.repeat(lambda: inputs @ weight, number=1, repeat=20))


def compress(name: str, case: Case, files: Files) -> dict[str, float]:
    """A machine that is faster than the plain one gets as much less time."""
    seconds = round(60 * case.minutes * min(1.0, PLAIN_GFLOPS / float(in_a_child("--gigaflops"))))
    inputs = ["--data", files.data, *(["--eval", files.test] if files.test else [])]
    options = [*case.options, "--time", f"{seconds}s", "--seed", case.seed]
    return run_once(WORK / name, "compress", files.model, *inputs, *options)


def measure(files: Files, output: Path) -> dict[str, Any]:
    """The quality of the three files on rows that chose nothing, and their speeds taken in turns."""
    import numpy as np
    import torch

    import paring
    from paring.backends.onnx.backend import OnnxBackend
    from paring.backends.onnx.stock_int8 import write_stock_int8
    from paring.data.rows import read_rows
    from paring.evaluation.verdict import with_labels
    from paring.passes.original import export_original
    from paring.serve.encoders import run_rows
    from paring.serve.session import Session, file_megabytes
    from paring.serve.timing import serving_feeds, time_serving
    from paring.sources.opening import open_source

    predictor = paring.load(output, threads=1)
    task, encoder = predictor.task, predictor.encoder
    reading = {"usual_columns": task.usual_columns, "usual_labels": task.usual_labels, "images": files.images}
    rows, labels = with_labels(read_rows(files.reported, **reading), task)
    rivals = WORK / "rivals" / Path(files.model).name
    models = {"float": rivals / "model.onnx", "int8": rivals / "int8" / "model.onnx", "paring": output / "model.onnx"}
    if not models["int8"].exists():
        train = read_rows(files.data, **reading, labelled=False)
        export_original(OnnxBackend(), open_source(files.model, None), task, encoder, train, rivals)
        write_stock_int8(
            models["float"], models["int8"], serving_feeds(encoder, train, 1, 300) if files.images else None
        )

    def score(file: Path) -> float:
        if not (kept := file.with_name("score.json")).exists() or file == models["paring"]:
            outputs = run_rows(task.digesting(Session(file)), encoder, rows)
            value = 100 * task.metrics()[0].scorer(outputs, labels)(np.arange(len(rows)))
            if file == models["paring"]:
                return value
            kept.write_text(json.dumps(value))
        return json.loads(kept.read_text())

    scores = {name: score(file) for name, file in models.items()}
    sessions = {name: Session(file, takes_turns=True) for name, file in models.items()}
    speeds = time_serving(sessions, encoder, rows, [1, 32], TIMING_SECONDS)
    report = predictor.manifest.report
    return {
        "machine": f"{os.cpu_count()} cores of {torch.cpu.get_capabilities()['cpu_name']}",
        "runtime": report["machine"],
        "metric": task.metrics()[0].name,
        "rows": len(rows),
        "verdict": report["verdict"],
        "chosen": report["compressed"]["name"],
        "stages": report["stages"],
        "models": {
            name: {"score": scores[name], "megabytes": file_megabytes(file), "speeds": list(map(asdict, speeds[name]))}
            for name, file in models.items()
        },
    }


def main(arguments: list[str]) -> None:
    """Each step has a process of its own, as a child would inherit this one's peak memory."""
    os.environ.update(AVX2)
    match arguments:
        case ["--gigaflops"]:
            print(gigaflops())
        case ["--files", name]:
            files_of(CASES[name])
        case ["--measure", name]:
            run = json.loads((WORK / name / "run.json").read_text())
            result = run | measure(files_of(CASES[name]), WORK / name / "output")
            (RESULTS / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
        case names:
            if unknown := set(names) - CASES.keys():
                sys.exit(f"Unknown case {', '.join(unknown)}; the cases are {', '.join(CASES)}.")
            RESULTS.mkdir(parents=True, exist_ok=True)
            for name in names or CASES:
                if not (RESULTS / f"{name}.json").exists():
                    in_a_child("--files", name)
                    compress(name, CASES[name], files_of(CASES[name]))
                    in_a_child("--measure", name)
            done = {name: RESULTS / f"{name}.json" for name in CASES}
            write_table({name: json.loads(file.read_text()) for name, file in done.items() if file.exists()})


def in_a_child(*arguments: str) -> str:
    return subprocess.run([sys.executable, __file__, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


if __name__ == "__main__":
    main(sys.argv[1:])
