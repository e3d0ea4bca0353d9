"""`paring.json`: what an output folder holds, and how it was made."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from paring.errors import InputError, check_format, read_as
from paring.serve.cascade import Exit, FirstStageSizes
from paring.serve.encoders import Inputs
from paring.serve.precision import Precision
from paring.serve.recipe import Recipe
from paring.serve.routing import Routing
from paring.tasks.outputs import Outputs
from paring.tasks.task import Decisions

FORMAT_VERSION = 3
MANIFEST_FILE = "paring.json"
MODEL_FILE = "model.onnx"
# Not `model.safetensors`: transformers would open that, and silently fill the gaps with random weights.
WEIGHTS_FILE = "paring.safetensors"


@dataclass(frozen=True)
class Dense:
    inputs: int
    outputs: int
    tanh: bool
    residual: bool = False


@dataclass(frozen=True)
class Pooling:
    """How token vectors become one sentence vector."""

    modes: list[str]
    dense: list[Dense]
    normalize: bool
    truncate_dim: int | None = None


@dataclass(frozen=True)
class Design:
    """The sizes of a self-attention student."""

    channels: int  # of the image
    stem: list[int]  # the channels after each convolution
    grid: tuple[int, int]  # of the tokens
    halvings: int  # the last so many convolutions halve the image
    depth: int
    heads: int
    outputs: int


@dataclass(frozen=True)
class Origin:
    """The model that the network was captured from. `kind` says how its skeleton is rebuilt.

    A user's module is never imported.
    """

    name: str
    kind: str  # one of `tasks.HEADS`, or "attention-student", "table" or "module"
    revision: str | None = None
    pooling: Pooling | None = None
    design: Design | None = None
    sigmoid: bool = False  # its one output is the logit of its score
    subfolder: str | None = None


@dataclass(frozen=True)
class Edits:
    """What turns the captured original into the compressed network. Keys are names of its parts."""

    units: dict[str, int]
    widths: dict[str, int]  # of the stacks that were narrowed
    folded: list[str]  # those of them whose embeddings were narrowed too
    table_bits: dict[str, int]
    precisions: dict[str, Precision] = field(default_factory=dict)  # of the integer layers
    tied: dict[str, str] = field(default_factory=dict)  # tables that read a layer's weight, and that layer
    channels: dict[str, int] = field(default_factory=dict)  # left in each channel group that can be cut
    experts: dict[str, Routing] = field(default_factory=dict)  # of the feed-forward layers that were split


@dataclass(frozen=True)
class StoredCascade:
    """The manifest's own edits are those of the last stage. The weights of stage n are named `stages.n.`, from 0."""

    decisions: Decisions
    early: list[Edits | FirstStageSizes]
    exits: list[Exit]  # of all stages


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    task: str
    classes: list[str]
    inputs: Inputs
    outputs: Outputs | None = None
    text_columns: list[str]
    source: Origin
    edits: Edits
    cascade: StoredCascade | None = None
    recipe: Recipe | None = None  # of a folder that `compress` made
    files: list[str]
    report: dict[str, Any]

    def write(self, folder: Path) -> None:
        (folder / MANIFEST_FILE).write_bytes(TypeAdapter(Manifest).dump_json(self, indent=1))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    if not path.is_file():
        raise InputError(f"{folder} is not an output folder of Paring's: it has no {MANIFEST_FILE}.")
    with read_as(f"{path} is damaged", "Copy or make the folder again"):
        stored = json.loads(path.read_bytes())
        check_format(folder, stored["format_version"], FORMAT_VERSION)
        if stored["format_version"] == 1:
            stored["report"] = json.loads(json.dumps(stored["report"]), object_hook=_with_mean_time)
        return TypeAdapter(Manifest).validate_python(stored)


def _with_mean_time(stored: dict[str, Any]) -> dict[str, Any]:
    """A speed of format 1 has no mean time, but its rows a second give it exactly."""
    if {"batch_size", "median_ms", "rows_per_second"} <= stored.keys():
        stored.setdefault("mean_ms", 1000 * stored["batch_size"] / stored["rows_per_second"])
    return stored
