"""A cascade's answers for any thresholds, put together from those of its stages' own files."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from paring.cascade.path import answering_stages
from paring.data.rows import Rows
from paring.ir.cascade import Gate, calibrated
from paring.ir.network import to_batch
from paring.passes.candidate import Candidate, Routed
from paring.passes.job import Job
from paring.serve.cascade import Exit
from paring.serve.encoding import SERVING_TOKENS, Encoder
from paring.serve.session import Feed
from paring.tasks.task import Array


def numbered_feeds(encoder: Encoder, rows: Rows) -> Iterator[tuple[NDArray[np.intp], Feed]]:
    encoded = encoder(rows)
    return ((numbers, encoded.feed(numbers)) for numbers in encoded.by_length(SERVING_TOKENS))


class StageRouter:
    """Each of the early stages runs once on all rows. The `last` is a candidate itself, so its outputs are known."""

    def __init__(self, job: Job, gate: Gate, files: Sequence[Path], exits: Sequence[Exit], last: Candidate) -> None:
        self._job, self._gate, self._files, self._exits, self._last = job, gate, files, exits, last
        self._rows: Rows | None = None
        self._margins: list[Array] = []
        self._outputs: list[Array] = []

    def route(self, thresholds: Sequence[float], rows: Rows, outputs_of: Callable[[Candidate], Array]) -> Routed:
        if rows is not self._rows:
            self._run(rows)
        stages = answering_stages(self._margins, thresholds)
        outputs = np.stack([*self._outputs, outputs_of(self._last)])
        return Routed(outputs[stages, np.arange(len(rows))], stages)

    def _run(self, rows: Rows) -> None:
        job = self._job
        sessions = list(map(job.backend.open, self._files))
        margins: list[list[Array]] = [[] for _ in sessions]
        outputs: list[list[Array]] = [[] for _ in sessions]
        order = []
        for numbers, feed in numbered_feeds(job.encoder, rows):
            order.append(numbers)
            batch, logits = to_batch(feed), None
            for stage, (session, exit) in enumerate(zip(sessions, self._exits, strict=True)):
                logits = calibrated(torch.from_numpy(session(feed)), logits, exit)
                margins[stage].append(self._gate.margins(logits, batch).numpy())
                outputs[stage].append(job.task.digest(logits.numpy(), feed))
        back = np.argsort(np.concatenate(order))
        self._margins, self._outputs = ([np.concatenate(parts)[back] for parts in side] for side in (margins, outputs))
        self._rows = rows
