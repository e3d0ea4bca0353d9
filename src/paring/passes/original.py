"""The model to be compressed, captured and exported once."""

import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from paring.backends.backend import Backend, Exporter
from paring.data.rows import Rows
from paring.errors import InputError
from paring.ir.capture.calling import call, tensors_in
from paring.ir.capture.program import capture, explained
from paring.ir.network import Network, to_batch
from paring.serve.encoding import Encoder, TextEncoder
from paring.serve.manifest import MODEL_FILE
from paring.sources.parity import check_parity
from paring.sources.source import Source
from paring.tasks import Answers, Classification, Embedding, Scoring, Sequences, Tensors, Tokens, task_named
from paring.tasks.outputs import Outputs
from paring.tasks.task import Task


@dataclass(frozen=True)
class Original:
    network: Network  # in float
    exporter: Exporter
    file: Path  # as torch exports it, with none of Paring's savings: what all speed-ups are against
    seconds: float  # that capturing and exporting took


@torch.no_grad()
def choose_task(source: Source, asked: str | None, encoder: Encoder, rows: Rows) -> Task:
    """The task asked for, or the one that the model declares, or the one that its outputs suggest."""
    if source.generates or (asked and task_named(asked).generates):
        if not source.task or (asked or source.task) != source.task:
            raise InputError(
                f"--task {asked} doesn't fit {source.origin.name}: generation is for causal language models, and "
                f"{Sequences.name} for encoder-decoder ones."
            )
        return task_named(source.task)()
    is_text = isinstance(encoder, TextEncoder)
    batch = to_batch(encoder.example(rows))
    with explained("fails on the data", "Check that the data is what its forward takes."):
        output = call(source.callable, batch)
        shorter = (
            tensors_in(call(source.callable, {name: values[:, :-1] for name, values in batch.items()}))
            if is_text
            else {}
        )
    found = {
        name: tensor
        for name, tensor in tensors_in(output).items()
        if tensor.is_floating_point() and tensor.shape[:1] == (3,)
    }
    if not found:
        raise InputError("The model must give a tensor of floats with an entry for each row, and it gives none.")
    if source.task and issubclass(task_named(source.task), Embedding) and asked == Embedding.name:
        asked = source.task
    own_outputs = task_named(asked or source.task or Tensors.name).outputs
    first = found.get(own_outputs.names[0] if own_outputs else "logits", next(iter(found.values())))
    varying = [tensor for name, tensor in found.items() if shorter.get(name, tensor).shape != tensor.shape]
    by_token = any(tensor is first for tensor in varying)
    kind = task_named(asked or source.task or _suggested(found, first, by_token, bool(varying)))
    width = first.shape[-1] if first.ndim > 1 else 1
    if kind is Answers:
        if not (by_token and encoder.inputs.pairs and [tensor.ndim for tensor in found.values()] == [2, 2]):
            raise InputError("Answering needs a question and a context in each row, and logits for a start and an end.")
        return Answers(outputs=_outputs(output, found, fixed=False))
    if (kind is Tensors and varying) or (by_token and kind is not Tokens):
        raise InputError(f"--task {kind.name} needs outputs of one size, and the model's follow a text's length.")
    if kind is Tensors:
        return Tensors(outputs=_outputs(output, found, fixed=True))
    if (kind is Tokens) != (first.ndim > 2) or (kind is Tokens and not by_token):
        raise InputError(f"--task {kind.name} doesn't fit the model: for 3 rows it gives {tuple(first.shape)}.")
    if issubclass(kind, Classification | Embedding) and width == 1:
        raise InputError(f"--task {kind.name} needs several outputs for each row, and the model gives one.")
    if kind.name == "scoring" and width > 1:
        raise InputError(f"--task scoring needs one output for each row, and the model gives {width}.")
    if issubclass(kind, Embedding):
        return kind()
    # The configuration of the user's own class needn't describe its outputs.
    are_named = len(source.classes) == width if source.origin.kind == "module" else bool(source.classes)
    classes = source.classes if are_named else tuple(map(str, range(width)))
    return Scoring(classes, sigmoid=source.origin.sigmoid) if kind is Scoring else kind(classes)


def _suggested(found: Mapping[str, Tensor], first: Tensor, by_token: bool, varying: bool) -> str:
    if by_token and first.ndim == 3:
        return Tokens.name
    if first.ndim > 2 or (len(found) > 1 and "logits" not in found and not varying):
        return Tensors.name
    return "classification" if first[0].numel() > 1 else "scoring"


def _outputs(output: Any, found: Mapping[str, Tensor], fixed: bool) -> Outputs:
    shapes = tuple(tuple(tensor.shape[1:]) for tensor in found.values()) if fixed else ()
    if isinstance(output, Tensor):
        return Outputs("tensor", tuple(found), shapes)
    return Outputs("dict" if isinstance(output, Mapping) else "tuple", tuple(found), shapes)


def captured(
    backend: Backend, source: Source, task: Task, encoder: Encoder, rows: Rows
) -> tuple[Network, Exporter, ExportedProgram | None]:
    """In float, and checked against the source's own answers. A network of Paring's own has no program."""
    example = to_batch(encoder.example(rows))
    if isinstance(source.module, Network):
        # In eval mode, experts would skip their layers' markers.
        network, program = source.module.to_float().train(), None
    else:
        network, program = capture(source.module, example, list(map(to_batch, encoder.checks(rows))), task)
        check_parity(source, task, encoder, network, rows)
        network.untouched += source.notes
    return network, backend.exporter(network, example, task), program


def export_original(
    backend: Backend, source: Source, task: Task, encoder: Encoder, rows: Rows, folder: Path
) -> Original:
    start, file = time.monotonic(), folder / MODEL_FILE
    network, exporter, program = captured(backend, source, task, encoder, rows)
    if program is None:
        assert isinstance(source.module, Network)
        if source.cascade:
            with tempfile.TemporaryDirectory(prefix="paring-") as scratch:
                stages = enumerate([*source.cascade.early, source.module])
                files = [exporter.write(stage, Path(scratch, str(number))) for number, stage in stages]
                exporter.write_cascade(source.cascade, files, file)
        else:
            exporter.write(source.module, file)
    else:
        exporter.write_original(program, file)
    return Original(network, exporter, file, time.monotonic() - start)
