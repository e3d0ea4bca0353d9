"""The model to be compressed, captured and exported once."""

import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from paring.backends.onnx.cascade import write_cascade, write_stage
from paring.backends.onnx.exporter import Exporter, convert, save
from paring.data.rows import Rows
from paring.errors import InputError
from paring.ir.capture.calling import call, tensors_in
from paring.ir.capture.program import capture, explained
from paring.ir.network import Network
from paring.serve.encoders import Encoder
from paring.serve.encoding import TextEncoder
from paring.serve.manifest import MODEL_FILE
from paring.serve.prompts import PromptEncoder
from paring.sources.examples import made_up_batch
from paring.sources.parity import check_parity
from paring.sources.source import Source
from paring.tasks import Answers, Generation, Scoring, Sequences, Tensors, Tokens, task_named
from paring.tasks.outputs import Outputs
from paring.tasks.task import Task
from paring.train.devices import to_batch


@dataclass(frozen=True)
class Original:
    network: Network  # in float
    exporter: Exporter
    file: Path  # as torch exports it, with none of Paring's savings: what all speed-ups are against
    seconds: float  # that capturing and exporting took


@torch.no_grad()
def choose_task(source: Source, asked: str | None, encoder: Encoder, rows: Rows) -> Task:
    """The task asked for, or the one that the model declares, or the one that its outputs suggest."""
    if source.generates or (asked and issubclass(task_named(asked), Generation)):
        if not source.task or (asked or source.task) != source.task:
            raise InputError(
                f"--task {asked} doesn't fit {source.origin.name}: generation is for causal language models, and "
                f"{Sequences.name} for encoder-decoder ones."
            )
        return task_named(source.task)()
    is_text = isinstance(encoder, TextEncoder)
    batch = made_up_batch(encoder) if is_text else to_batch(encoder(rows.take(slice(3))).feed([0, 1, 2]))
    with explained("fails on the data", "Check that the data is what its forward takes."):
        output = call(source.callable, batch)
        shorter = tensors_in(call(source.callable, {name: it[:, :-1] for name, it in batch.items()})) if is_text else {}
    found = {name: it for name, it in tensors_in(output).items() if it.is_floating_point() and it.shape[:1] == (3,)}
    if not found:
        raise InputError("The model must give a tensor of floats with an entry for each row, and it gives none.")
    first = found["logits"] if "logits" in found else next(iter(found.values()))
    varying = [it for name, it in found.items() if shorter.get(name, it).shape != it.shape]
    by_token = any(it is first for it in varying)
    kind = task_named(asked or source.task or _suggested(found, first, by_token, bool(varying)))
    width = first.shape[-1] if first.ndim > 1 else 1
    if kind is Answers:
        if not (by_token and encoder.inputs.pairs and [it.ndim for it in found.values()] == [2, 2]):  # type: ignore[union-attr]
            raise InputError("Answering needs a question and a context in each row, and logits for a start and an end.")
        return Answers(outputs=_outputs(output, found, fixed=False))
    if (kind is Tensors and varying) or (by_token and kind is not Tokens):
        raise InputError(f"--task {kind.name} needs outputs of one size, and the model's follow a text's length.")
    if kind is Tensors:
        return Tensors(outputs=_outputs(output, found, fixed=True))
    if (kind is Tokens) != (first.ndim > 2) or (kind is Tokens and not by_token):
        raise InputError(f"--task {kind.name} doesn't fit the model: for 3 rows it gives {tuple(first.shape)}.")
    if kind.name in ("classification", "embedding") and width == 1:
        raise InputError(f"--task {kind.name} needs several outputs for each row, and the model gives one.")
    if kind.name == "scoring" and width > 1:
        raise InputError(f"--task scoring needs one output for each row, and the model gives {width}.")
    if kind.name == "embedding":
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
    shapes = tuple(tuple(it.shape[1:]) for it in found.values()) if fixed else ()
    if isinstance(output, Tensor):
        return Outputs("tensor", tuple(found), shapes)
    return Outputs("dict" if isinstance(output, Mapping) else "tuple", tuple(found), shapes)


def captured(
    source: Source, task: Task, encoder: Encoder, rows: Rows
) -> tuple[Network, Exporter, ExportedProgram | None]:
    """In float, and checked against the source's own answers. A network of Paring's own has no program."""
    encoded = encoder(rows.take(np.arange(5) % len(rows)))
    is_text = isinstance(encoder, TextEncoder | PromptEncoder)
    example = made_up_batch(encoder) if is_text else to_batch(encoded.feed([0, 1, 2]))
    if isinstance(source.module, Network):
        # In eval mode, experts would skip their layers' markers.
        network, program = source.module.to_float().train(), None
    else:
        checks = [encoded.feed([3]), encoded.feed(range(5))]
        if isinstance(encoder, PromptEncoder):
            checks[1:] = encoder.made_up_step(1, 1, 9), encoder.made_up_step(2, 4, 0)
        network, program = capture(source.module, example, list(map(to_batch, checks)), task)
        check_parity(source, task, encoder, network, rows)
        network.untouched += source.notes
    return network, Exporter(network, example, task.output_name), program


def export_original(source: Source, task: Task, encoder: Encoder, rows: Rows, folder: Path) -> Original:
    start, file = time.monotonic(), folder / MODEL_FILE
    network, exporter, program = captured(source, task, encoder, rows)
    if program is None:
        assert isinstance(source.module, Network)
        if source.cascade:
            with tempfile.TemporaryDirectory(prefix="paring-") as scratch:
                stages = enumerate([*source.cascade.early, source.module])
                files = [write_stage(exporter, stage, Path(scratch, f"{number}.onnx")) for number, stage in stages]
                write_cascade(source.cascade, files, file)
        else:
            exporter.write(source.module, file)
    else:
        save(convert(program, network.input_names, task.output_name, task.outputs), file, apart=True)
    return Original(network, exporter, file, time.monotonic() - start)
