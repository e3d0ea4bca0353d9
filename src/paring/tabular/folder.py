"""A table model's output folder."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from paring.data.rows import Rows
from paring.errors import InputError
from paring.report import tables, wording
from paring.report.measurements import Measured, describe_machine
from paring.report.tables import TableReport
from paring.report.templates import render
from paring.serve.folder import open_folder, publish
from paring.serve.manifest import MODEL_FILE, Edits, Manifest, Origin
from paring.serve.session import Session, file_megabytes
from paring.serve.tables import FEATURES, TableEncoder, TableInputs
from paring.serve.timing import reported_sizes, time_serving
from paring.sources.table import NETWORK_FILE, read_network
from paring.tabular.export import write_onnx
from paring.tabular.fitting import Fitted
from paring.tabular.model import Model
from paring.tabular.sharing import FEWEST_GROUPS
from paring.tasks import task_named

_TIMING_SECONDS = 0.2
_TIMED_ROWS = 512


def write_folder(fitted: Fitted, destination: Path) -> TableReport:
    """Returns the report, with the size and speed of the file."""
    if fitted.is_personal:
        raise InputError(
            f"A saved model holds nothing that fewer than {FEWEST_GROUPS} people share, and this one rests on fewer "
            "rows or labels than that. Fit it on more."
        )
    model, task = fitted.model, fitted.report.task
    with tempfile.TemporaryDirectory(prefix="paring-") as scratch:
        folder = Path(scratch) / "output"
        file = write_onnx(
            model, "embedding" if task == "embedding" else task_named(task).output_name, folder / MODEL_FILE
        )
        report = replace(fitted.report, model=_measure(file, fitted.inputs), machine=describe_machine(None))
        model.network.save(folder)
        page = render("tables.html", report=report, words=tables, wording=wording)
        (folder / "report.html").write_text(page, encoding="utf-8")
        # What `quantize` and `compress` will call their original.
        name = f"the network of a table model{', without its blend' if model.members else ''}"
        Manifest(
            task=task,
            classes=list(fitted.classes),
            inputs=fitted.inputs,
            text_columns=[],
            source=Origin(name, "table"),
            edits=Edits(units={}, widths={}, folded=[], table_bits={}),
            files=sorted(path.name for path in folder.iterdir()),
            report=report.to_dict(),
        ).write(folder)
        publish(folder, destination)
    return report


def _measure(file: Path, inputs: TableInputs) -> Measured:
    """On made-up rows, since a fitted model keeps none of the user's."""
    rows = Rows({FEATURES: np.random.default_rng(0).standard_normal((_TIMED_ROWS, inputs.width), np.float32)})
    speeds = time_serving(
        {file: Session(file, takes_turns=True)}, TableEncoder(inputs), rows, reported_sizes(1), _TIMING_SECONDS
    )
    return Measured(MODEL_FILE, file_megabytes(file), speeds[file], None)


def read_encoder(folder: Path) -> Fitted:
    manifest = open_folder(folder)
    if (
        manifest.task != "embedding"
        or not isinstance(manifest.inputs, TableInputs)
        or NETWORK_FILE not in manifest.files
    ):
        raise InputError(f"{folder} is no table encoder in float. Make one with `paring table pretrain`.")
    report = TypeAdapter(TableReport).validate_python(manifest.report)
    return Fitted(manifest.inputs, Model(read_network(folder, trained=True)), (), report)
