"""The model to be compressed, captured and exported once."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from paring.data.rows import Rows
from paring.errors import InputError
from paring.export.onnx_file import Exporter, convert, save
from paring.graph.capture import FirstOutput, capture, explained
from paring.graph.network import Network
from paring.runtime.encoders import Encoder
from paring.runtime.encoding import TextEncoder
from paring.runtime.manifest import MODEL_FILE
from paring.runtime.prompts import PromptEncoder
from paring.source.examples import made_up_batch
from paring.source.source import Source
from paring.tasks import Generation, task_named
from paring.tasks.task import Task
from paring.train.devices import to_batch


@dataclass(frozen=True)
class Original:
    network: Network  # in float
    exporter: Exporter
    file: Path  # as torch exports it, with none of Paring's savings: what all speed-ups are against


@torch.no_grad()
def choose_task(source: Source, asked: str | None, encoder: Encoder, rows: Rows) -> Task:
    """The task asked for, or the one that the model declares, or the one that its output's shape suggests."""
    if "generation" in (asked, source.task):
        if (asked or source.task) != source.task:
            raise InputError(
                f"--task {asked} doesn't fit {source.origin.name}: generation is for causal language models."
            )
        return Generation()
    batch = to_batch(encoder(rows.take(slice(2))).feed([0, 1]))
    with explained("fails on the data", "Check that the data is what its forward takes."):
        outputs = FirstOutput(source.module, list(batch))(*batch.values())
    if outputs.shape[:1] != (2,) or outputs.ndim > 2 or not outputs.is_floating_point():
        raise InputError(
            f"The model must give a vector or a score for each row; for 2 rows it gave {tuple(outputs.shape)}."
        )
    width = outputs[0].numel()
    kind = task_named(asked or source.task or ("classification" if width > 1 else "scoring"))
    if kind.name in ("classification", "embedding") and width == 1:
        raise InputError(f"--task {kind.name} needs several outputs for each row, and the model gives one.")
    if kind.name == "scoring" and width > 1:
        raise InputError(f"--task scoring needs one output for each row, and the model gives {width}.")
    return kind(() if kind.name == "embedding" else source.classes or tuple(map(str, range(width))))


def export_original(source: Source, task: Task, encoder: Encoder, rows: Rows, folder: Path) -> Original:
    encoded = encoder(rows.take(np.arange(5) % len(rows)))
    is_text = isinstance(encoder, TextEncoder | PromptEncoder)
    example = made_up_batch(encoder) if is_text else to_batch(encoded.feed([0, 1, 2]))
    if isinstance(source.module, Network):
        network = source.module.to_float()
        exporter = Exporter(network, example, task.output_name)
        return Original(network, exporter, exporter.write(source.module, folder / MODEL_FILE))
    if isinstance(encoder, PromptEncoder):
        checks = [encoded.feed([3]), encoder.made_up_step(1, 1, 9), encoder.made_up_step(2, 4, 0)]
    else:
        checks = [encoded.feed([3]), encoded.feed(range(5))]
    network, program = capture(source.module, example, list(map(to_batch, checks)))
    file = save(convert(program, list(example), task.output_name), folder / MODEL_FILE)
    return Original(network, Exporter(network, example, task.output_name), file)
