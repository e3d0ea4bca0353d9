"""What each part of distilling adds: short runs with one part off, judged on rows held out of the training set."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from paring.options import DistillOptions
from paring.passes.job import Job, prepare
from paring.passes.original import Original, export_original
from paring.passes.run import Run
from paring.pruning.as_asked import Distiller
from paring.pruning.refit import Refit, _columns
from paring.serve.encoders import run_rows
from paring.serve.session import Session
from paring.train.checkpoint import Checkpoint
from paring.train.devices import working
from paring.train.schedule import Deadline, Schedule

JUDGED_ROWS = 2500


def _as_it_was(refit: Refit, going: torch.Tensor, staying: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    kept = _columns(staying, refit._size)
    return refit._weight[kept].T / refit._deviation[kept], torch.zeros(refit._weight.shape[1])


# For each variant, the settings that are patched, and the options that are changed.
VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "All parts": ({}, {}),
    "No attention transfer": ({}, {"beta": 0.0}),
    "No refit": ({"paring.pruning.refit.Refit.without": _as_it_was}, {}),
    "No augmentation": ({"paring.train.loader._AUGMENTED_SHARE": 0.0}, {}),
}


def plain_run(job: Job, original: Original, scratch: Path) -> Run:
    """On the CPU, silent, and without checkpoints."""
    folders = (scratch / str(number) for number in count())
    return Run(job, original, torch.device("cpu"), folders, lambda _: None, Checkpoint(None), Schedule())


class Trials:
    def __init__(self, model: Any, data: Any, held_out: Any, options: DistillOptions) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._options = options
        self.job: Job = prepare(model, data, held_out, options)
        job, folder = self.job, Path(self._folder.name)
        self._original: Original = export_original(job.backend, job.source, job.task, job.encoder, job.train, folder)
        self._rows = job.test.take(slice(JUDGED_ROWS))
        self._wanted = run_rows(Session(self._original.file, options.threads), job.encoder, self._rows)

    def run(self, patches: dict[str, Any], changes: dict[str, Any]) -> dict[str, float]:
        job, options = self.job, replace(self._options, **changes)
        with ExitStack() as stack, working(options.threads):
            for name, value in patches.items():
                stack.enter_context(patch(name, value))
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            distiller = Distiller(plain_run(replace(job, options=options), self._original, folder), None, options)
            (student,) = distiller.distill([], Deadline.after(options.seconds))
            outputs = run_rows(Session(student.file, options.threads), job.encoder, self._rows)
        labels = job.labels[:JUDGED_ROWS]
        lost = 100 * float(np.mean(self._wanted.argmax(1) == labels) - np.mean(outputs.argmax(1) == labels))
        return {"Points lost": lost} | job.task.closeness(outputs, self._wanted)
