"""How often each verdict is given when the true loss is known. It needs the `cifar-compress` case's output."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from commands import HERE
from tables import DOCS, table, write_section
from teachers import cifar_file, cifar_teacher

import paring
from paring.data.rows import read_rows
from paring.evaluation.verdict import Judge, with_labels
from paring.pipeline.original import export_original
from paring.runtime.encoders import run_rows
from paring.runtime.session import Session
from paring.source.opening import open_source

SAMPLES = 1000
ROWS = (872, 5000)
FLOORS = {"1.5 floors": 1 / 1.5, "1.05 floors": 1 / 1.05, "0.95 floors": 1 / 0.95, "0.5 floors": 2.0}
VERDICTS = ("proven", "likely", "missed")


def main() -> None:
    predictor = paring.load(HERE / "work/cifar-compress/output")
    task, encoder, metric = predictor.task, predictor.encoder, predictor.task.metrics()[0]
    rows, labels = with_labels(read_rows(cifar_file("test"), images=True), task)
    with tempfile.TemporaryDirectory() as scratch:
        file = export_original(open_source(cifar_teacher(), None), task, encoder, rows, Path(scratch)).file
        original, outputs = (run_rows(it, encoder, rows) for it in (Session(file), predictor.session))
    loss, generator, lines = Judge(task, metric, 0, original, labels).drop(outputs), np.random.default_rng(0), []
    for size in ROWS:
        for name, factor in FLOORS.items():
            samples = (generator.integers(len(rows), size=size) for _ in range(SAMPLES))
            counts = Counter(
                Judge(task, metric, loss * factor, original[it], labels[it])(outputs[it]).verdict for it in samples
            )
            lines.append([name, f"{size:,}", *(f"{100 * counts[it] / SAMPLES:.1f}" for it in VERDICTS)])
    columns = ["The true loss is", "Rows", *(f"{it.capitalize()}, %" for it in VERDICTS)]
    write_section(DOCS / "benchmarks.md", "verdicts", table(columns, lines))


if __name__ == "__main__":
    main()
