"""What `compress`, `distill` and `quantize` return."""

import os
import shutil
import tempfile
from pathlib import Path

import safetensors.torch

from paring.graph.network import for_the_user
from paring.plan.checking import Candidate
from paring.plan.job import Job
from paring.report.measurements import Report
from paring.report.page import render_page
from paring.runtime.folder import publish
from paring.runtime.manifest import WEIGHTS_FILE, Manifest
from paring.source.edits import take_apart


class Result:
    """The compressed `model` in torch, the `report` on it, and the very files that were measured."""

    def __init__(self, job: Job, chosen: Candidate, report: Report) -> None:
        self.model = for_the_user(chosen.network.cpu())
        self.report = report
        self._files = tempfile.TemporaryDirectory(prefix="paring-")
        folder = Path(self._files.name) / "output"
        shutil.move(chosen.file.parent, folder)
        edits, tensors = take_apart(chosen.network)
        safetensors.torch.save_file(tensors, folder / WEIGHTS_FILE)
        job.source.save_companions(folder, job.encoder)
        (folder / "report.html").write_text(render_page(report), encoding="utf-8")
        manifest = Manifest(
            task=job.task.name,
            classes=list(job.task.classes),
            inputs=job.encoder.inputs,
            outputs=job.task.outputs,
            text_columns=list(job.train.text_columns),
            source=job.source.origin,
            edits=edits,
            files=sorted(path.name for path in folder.iterdir()),
            report=report.to_dict(),
        )
        manifest.write(folder)
        self._folder = folder

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the output folder. An earlier output there is replaced; anything else is refused."""
        publish(self._folder, Path(folder))
        return Path(folder)
