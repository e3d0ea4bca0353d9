"""A fingerprint of a job, so that no checkpoint is used after its model, data or options have changed."""

import hashlib
from collections.abc import Iterator
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from paring.data.images import Picture
from paring.passes.job import Job


def identity(*jobs: Job) -> str:
    """A function among the options counts by its address, so a run with one isn't resumed by another process."""
    digest = hashlib.sha256(version("paring").encode())
    for job in jobs:
        options = [getattr(job.options, field.name) for field in fields(job.options) if field.compare]
        rows = [(part.inputs, part.labels) for part in (job.train, job.validation, job.test)]
        tokenizer = getattr(job.encoder, "tokenizer", None)
        model = (
            job.source.cascade or job.source.module,
            job.source.config,
            job.task,
            job.encoder.inputs,
            tokenizer and tokenizer.to_str(),
        )
        for piece in _pieces([type(job.options), options, job.target, model, rows]):
            digest.update(piece)
            digest.update(b"\0")
    return digest.hexdigest()


def _pieces(value: Any) -> Iterator[Any]:
    match value:
        case nn.Module():
            yield from _pieces([repr(value), value.state_dict()])
        case dict():
            yield from _pieces(list(value.items()))
        case torch.Tensor():
            yield from _pieces(value.detach().cpu().reshape(-1).view(torch.uint8).numpy())
        case np.ndarray() if value.dtype != object:
            yield np.ascontiguousarray(value)
        case list() | tuple() | np.ndarray():
            for item in value:
                yield from _pieces(item)
        case Picture(content=Path() as path):
            yield path.read_bytes()
        case Picture(content=Image.Image() as image):
            yield image.tobytes()
        case Picture(content=content):
            yield content
        case _:
            yield repr(value).encode(errors="backslashreplace")
