"""What `compress`, `distill`, `quantize` and `to_experts` return."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TypeVar

import safetensors.torch

from paring.graph.network import for_the_user
from paring.options import Options
from paring.pipeline.checking import Candidate, Checker
from paring.pipeline.job import Job
from paring.pipeline.request import Request
from paring.report.measurements import Report
from paring.report.page import render_page
from paring.runtime.folder import claimed, publish
from paring.runtime.manifest import WEIGHTS_FILE, Manifest
from paring.source.edits import take_apart
from paring.train.devices import choose_device
from paring.train.team import joined

_Options = TypeVar("_Options", bound=Options)


class Result:
    """The compressed `model` in torch, the `report` on it, and the very files that were measured."""

    def __init__(self, job: Job, chosen: Candidate, report: Report, checker: Checker) -> None:
        self.model = for_the_user(chosen.network.cpu())
        self.report = report
        self._files = tempfile.TemporaryDirectory(prefix="paring-")
        folder = Path(self._files.name) / "output"
        shutil.move(chosen.file.parent, folder)
        edits, tensors = take_apart(chosen.network)
        safetensors.torch.save_file(tensors, folder / WEIGHTS_FILE)
        job.source.save_companions(folder, job.encoder)
        (folder / "report.html").write_text(render_page(report, checker.disagreements(chosen)), encoding="utf-8")
        manifest = Manifest(
            task=job.task.name,
            classes=list(job.task.classes),
            inputs=job.encoder.inputs,
            outputs=job.task.outputs,
            text_columns=list(job.train.text_columns),
            source=job.source.origin,
            edits=edits,
            recipe=chosen.recipe,
            files=sorted(path.name for path in folder.iterdir()),
            report=report.to_dict(),
        )
        manifest.write(folder)
        self._folder = folder

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the output folder. An earlier output there is replaced; anything else is refused."""
        publish(self._folder, Path(folder))
        return Path(folder)


def made(
    method: Callable[[Request[_Options]], Result], request: Request[_Options], output: Path | None = None
) -> Result:
    """The checkpoints go once the result is saved there, or else is handed over."""
    with joined(choose_device(request.options.device)), claimed(output) if output else nullcontext():
        result = method(request)
        if output:
            result.save(output)
        request.journal.discard()
    return result
