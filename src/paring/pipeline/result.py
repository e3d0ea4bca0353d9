"""What `compress`, `distill`, `quantize` and `to_experts` return."""

import os
import shutil
import tempfile
from pathlib import Path

import safetensors.torch

from paring.ir.network import for_the_user
from paring.passes.candidate import Candidate
from paring.passes.job import Job
from paring.report.measurements import Disagreement, Report
from paring.report.page import render_disagreements, render_page
from paring.serve.folder import claimed, publish
from paring.serve.manifest import WEIGHTS_FILE, Manifest
from paring.serve.recipe import Recipe
from paring.serve.run_folder import DISAGREEMENTS_FILE, run_folder_of, write_private
from paring.sources.cascade import take_cascade_apart
from paring.sources.edits import take_apart


class Result:
    """The compressed `model` in torch, the `report` on it, and the very files that were measured.

    `run_folder` is the private folder that the last `save` wrote beside the output.
    """

    def __init__(
        self,
        job: Job,
        chosen: Candidate,
        recipe: Recipe | None,
        report: Report,
        disagreements: list[Disagreement],
        sources: list[Path],
    ) -> None:
        self.model = chosen.cascade.cpu().eval() if chosen.cascade else for_the_user(chosen.network.cpu())
        self.report = report
        self.run_folder: Path | None = None
        self._sources = sources
        self._disagreements = render_disagreements(report, disagreements)
        self._files = tempfile.TemporaryDirectory(prefix="paring-")
        folder = Path(self._files.name) / "output"
        shutil.move(chosen.file.parent, folder)
        edits, tensors = take_apart(chosen.network)
        cascade, early_tensors = take_cascade_apart(chosen.cascade) if chosen.cascade else (None, {})
        safetensors.torch.save_file(tensors | early_tensors, folder / WEIGHTS_FILE)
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
            cascade=cascade,
            recipe=recipe,
            files=sorted(path.name for path in folder.iterdir()),
            report=report.to_dict(),
        )
        manifest.write(folder)
        self._folder = folder

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the output folder, and the run folder beside it.

        An earlier output there is replaced, unless this model was made from it. Anything else is refused.
        """
        output = Path(folder)
        with claimed(output, self._sources), run_folder_of(output) as run_folder:
            publish(self._folder, output)
            write_private(run_folder / DISAGREEMENTS_FILE, self._disagreements)
        self.run_folder = run_folder
        return output
