"""An image classifier in int8: Paring's file beside ONNX Runtime's and NNCF's own static quantization."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import paring  # before the rivals, as it turns the runtime's telemetry off
from paring.backends.onnx.backend import OnnxBackend

# isort: split
from rivals import machine, onnx_runner, static_rivals

from paring.data.rows import read_rows
from paring.evaluation.verdict import with_labels
from paring.passes.original import export_original
from paring.serve.encoders import run_rows
from paring.serve.timing import time_serving
from paring.sources.opening import open_source

CALIBRATION_IMAGES = 200
TIMING_SECONDS = 24


def compare(model: str, output: Path, data: Path, evaluation: Path) -> dict[str, Any]:
    predictor = paring.load(output, threads=1)
    task, encoder = predictor.task, predictor.encoder
    rows, labels = with_labels(read_rows(evaluation, images=True), task)
    train = read_rows(data, images=True)
    with tempfile.TemporaryDirectory() as scratch:
        float_file = export_original(OnnxBackend(), open_source(model, None), task, encoder, train, Path(scratch)).file
        runners = static_rivals(float_file, [encoder(train).feed([row]) for row in range(CALIBRATION_IMAGES)])
        runners["Paring"] = onnx_runner(output / "model.onnx")
        models = {name: runner for name, (runner, _) in runners.items()}
        outputs = {name: run_rows(runner, encoder, rows) for name, runner in models.items()}
        speeds = time_serving(models, encoder, rows, [1, 32], TIMING_SECONDS)
    results = {
        name: {
            "accuracy": 100 * float(np.mean(outputs[name].argmax(1) == labels)),
            "closeness": task.closeness(outputs[name], outputs["ORT float"]),
            "speeds": [asdict(speed) for speed in speeds[name]],
            "megabytes": megabytes,
        }
        for name, (_, megabytes) in runners.items()
    }
    return {"machine": machine(), "models": results}
