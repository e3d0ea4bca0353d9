"""An output folder as a torch module again."""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import transformers
from torch import nn

from paring.errors import InputError, first_line
from paring.ir.capture.program import recapture
from paring.ir.cascade import Cascade
from paring.ir.network import Network, for_the_user, to_batch
from paring.ir.seeds import seeded
from paring.serve.encoders import open_encoder
from paring.serve.folder import open_folder, reading
from paring.serve.manifest import WEIGHTS_FILE, Manifest
from paring.sources.attention import AttentionStudent
from paring.sources.cascade import put_cascade_together
from paring.sources.edits import put_together
from paring.sources.sentence import Embedder
from paring.sources.table import NETWORK_FILE, read_network
from paring.sources.wrappers import class_of, wrapped

_FORMAT_3_NAMES = {
    r"\.(fine_)?codes$": r".\1integers",
    r"\.spread$": ".channel_scale",
    r"(\.rmsnorm_\w+)\.gain$": r"\1.weight",
}


def load_torch(folder: str | os.PathLike[str], module: nn.Module | None = None) -> nn.Module:
    """The compressed model in torch. If the original was your own module, pass one of the same class.

    Its weights don't matter, and it isn't changed.
    """
    model = load_model(Path(folder), module)
    return model if isinstance(model, Cascade) else for_the_user(model)


def load_model(folder: Path, module: nn.Module | None = None) -> Network | Cascade:
    manifest = open_folder(folder)
    is_edited = NETWORK_FILE not in manifest.files  # or else it is a table's network as it was trained
    with _damage_named(folder):
        tensors = safetensors.torch.load_file(folder / WEIGHTS_FILE) if is_edited else {}
    if manifest.format_version < 3:
        tensors = {_format_3_name(name): tensor for name, tensor in tensors.items()}
    # Only what was a module when the folder was made is one again, whatever more today's capture would find.
    parts = {*manifest.edits.units, *re.findall(r"rmsnorm_\w+", " ".join(tensors))}
    with seeded(0):
        with reading(folder):
            skeleton = _skeleton(folder, manifest) if module is None else copy.deepcopy(module)
            example = to_batch(open_encoder(folder, manifest.inputs).made_up())
        network = recapture(skeleton.float().eval().cpu(), example, parts, manifest.outputs)
        with _damage_named(folder):
            if manifest.cascade:
                return put_cascade_together(network, manifest.cascade, manifest.edits, tensors, example).eval()
            if is_edited:
                put_together(network, manifest.edits, tensors, example)
    return network.eval()


@contextmanager
def _damage_named(folder: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, RuntimeError, OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"The weights in {folder} are damaged, or are for another model: {first_line(error)}"
        ) from error


def _format_3_name(name: str) -> str:
    """Of a tensor in an earlier format."""
    for old, new in _FORMAT_3_NAMES.items():
        name = re.sub(old, new, name)
    return name


def read_config(folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config._attn_implementation = None  # the file could name a kernel on the hub, which would be fetched and run
    return config


def _skeleton(folder: Path, manifest: Manifest) -> nn.Module:
    if manifest.source.design:
        return AttentionStudent(manifest.source.design)
    if manifest.source.kind == "module":
        raise InputError(f"{folder} was made from your own module. Open it with paring.load_torch(folder, module).")
    if manifest.source.kind == "table":
        return read_network(folder, trained=NETWORK_FILE in manifest.files)
    config = read_config(folder)
    model_class = class_of(manifest.source.kind, config)
    is_auto = hasattr(model_class, "from_config")
    model = model_class.from_config(config, trust_remote_code=False) if is_auto else model_class(config)
    module = wrapped(model, manifest.source.kind)
    return Embedder(module, manifest.source.pooling) if manifest.source.pooling else module
