"""Whether a `--portable` file gives the same answers in OpenVINO as in ONNX Runtime."""

import numpy as np
from commands import DISTILBERT, HERE, SST2, run_once
from tables import DOCS, data_folder, table, write_section
from teachers import cifar_file, cifar_teacher

import paring  # before the rivals, as it turns the runtime's telemetry off

# isort: split
import rivals  # noqa: F401  (it turns OpenVINO's off)

# isort: split
import openvino

from paring.data.rows import read_rows
from paring.serve.encoders import run_rows

ROWS = 500


def main() -> None:
    cases = {
        "DistilBERT": (DISTILBERT, *(data_folder() / name for name in SST2)),
        "ResNet-18": (cifar_teacher(), cifar_file("dev"), cifar_file("test")),
    }
    lines = []
    for name, (model, data, judged) in cases.items():
        work = HERE / "work" / f"portable-{name}"
        run_once(work, "compress", model, "--data", data, "--portable", "--time", "1s")
        predictor, settings = paring.load(work / "output"), {"INFERENCE_PRECISION_HINT": "f32"}
        compiled = openvino.Core().compile_model(work / "output/model.onnx", "CPU", settings)
        rows = read_rows(judged, images=name != "DistilBERT").take(slice(ROWS))
        runners = predictor.session, lambda feed, compiled=compiled: compiled(feed)[0]
        ours, theirs = (run_rows(it, predictor.encoder, rows) for it in runners)
        same, gap = (ours.argmax(1) == theirs.argmax(1)).sum(), np.abs(ours - theirs).mean() / np.abs(ours).mean()
        lines.append([f"{name}, {predictor.manifest.recipe.name}", f"{same} of {ROWS}", f"{gap:.2%}"])
    write_section(DOCS / "benchmarks.md", "portable", table(["", "The same class", "Mean gap in the logits"], lines))


if __name__ == "__main__":
    main()
