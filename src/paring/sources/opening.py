"""Opening MODEL: a Hugging Face name or folder, an output folder, `module:function`, or a torch module."""

import copy
import importlib
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from paring.errors import InputError, first_line
from paring.ir.cascade import Cascade
from paring.ir.network import Network, Whole
from paring.serve.encoding import TextInputs
from paring.serve.folder import is_inside, open_folder, reading
from paring.serve.manifest import MANIFEST_FILE, Origin
from paring.serve.prompts import PromptInputs
from paring.serve.tables import TableEncoder, TableInputs
from paring.sources.adapters import has_adapter, merged
from paring.sources.heads import name_classes
from paring.sources.hub import Location, read_json
from paring.sources.pretrained import from_hub, from_pretrained_module, preprocessors, sharing_weights
from paring.sources.reopen import load_model, read_config
from paring.sources.source import Source
from paring.sources.table import read_shape
from paring.tasks import HEADS

_FACTORY = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")

Model = str | os.PathLike[str] | nn.Module


def open_source(
    model: Model,
    task: str | None,
    tokenizer: Any = None,
    image_processor: Any = None,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Source:
    if isinstance(model, nn.Module) or _is_factory(model):
        if revision or subfolder:
            raise InputError("--revision and --subfolder are for a model's name or folder; got a module.")
        source = _from_module(model if isinstance(model, nn.Module) else _call(str(model)), task)
    else:
        location = Location(os.fspath(model), revision, subfolder)
        folder = Path(model) / location.within("")
        source = _from_output(folder) if (folder / MANIFEST_FILE).is_file() else from_hub(location, task)
    source.module.float().eval().cpu()
    if isinstance(source.module, Cascade):
        source = replace(source, module=source.module.last, cascade=source.module)
    if tokenizer is not None:  # sentence-transformers would use the folder's
        source = replace(source, tokenizer=copy.deepcopy(tokenizer), sentence_folder=None)
    return source if image_processor is None else replace(source, image_processor=copy.deepcopy(image_processor))


def open_student(model: Model, teacher: Source, classes: tuple[str, ...]) -> Source:
    """A pretrained model without the teacher's kind of head gets a new one."""
    named = not isinstance(model, nn.Module) and not (Path(model) / MANIFEST_FILE).is_file()
    kind = teacher.origin.kind
    if named and not _is_factory(model) and kind in HEADS and kind != "embedder":
        student = from_hub(Location(os.fspath(model)), None, kind, classes)  # type: ignore[arg-type]
    else:
        student = open_source(model, "embedding" if kind == "embedder" else None)
    if classes and student.config is not None and student.config.num_labels == len(classes):
        name_classes(student.config, classes)
    student.module.eval()
    # It takes the teacher's inputs and learns its answers, so what its own library gives doesn't matter.
    origin = replace(student.origin, sigmoid=teacher.origin.sigmoid)
    return replace(student, origin=origin, reference=None, sentence_folder=None)


def _is_factory(model: Model) -> bool:
    return bool(_FACTORY.fullmatch(str(model))) and not Path(str(model)).exists()


def _call(factory: str) -> nn.Module:
    module, _, function = factory.partition(":")
    sys.path.append(str(Path.cwd()))
    try:
        model = getattr(importlib.import_module(module), function)()
    except (ImportError, AttributeError) as error:
        raise InputError(f"{factory} can't be called: {first_line(error)}.") from error
    finally:
        sys.path.remove(str(Path.cwd()))
    if not isinstance(model, nn.Module):
        raise InputError(f"{factory} must return a torch.nn.Module; it returned a {type(model).__name__}.")
    return model


def _from_module(model: nn.Module, task: str | None) -> Source:
    model = copy.deepcopy(model.network if isinstance(model, Whole) else model).float().eval().cpu()
    if isinstance(model, Network | Cascade):
        return Source(model, Origin("a Paring network", "module"))
    if has_adapter(model):
        model = merged(model)
    if isinstance(model, transformers.PreTrainedModel):
        return from_pretrained_module(model, task)
    return Source(model, Origin(type(model).__name__, "module"), reference=sharing_weights(model))


def _check_tokenizer_stays_in(folder: Path) -> None:
    """transformers reads whatever files its settings name."""
    for key, value in read_json(folder, "tokenizer_config.json").items():
        for name in (value if isinstance(value, list) else [value]) if key.endswith(("_file", "_files")) else ():
            if any(path.is_file() and not is_inside(path, folder) for path in (Path(str(name)), folder / str(name))):
                raise InputError(f"The tokenizer of {folder} names a file outside its folder. Remove its {key!r}.")


def _from_output(folder: Path) -> Source:
    manifest = open_folder(folder)
    network = load_model(folder)
    if isinstance(manifest.inputs, TableInputs):
        shape, table = read_shape(folder), TableEncoder(manifest.inputs)
        return Source(network, manifest.source, manifest.task, tuple(manifest.classes), config=shape, table=table)
    with reading(folder):
        _check_tokenizer_stays_in(folder)
        config = read_config(folder) if "config.json" in manifest.files else None
        tokenizer, processor = preprocessors(folder)
    source = Source(network, manifest.source, manifest.task, tuple(manifest.classes), tokenizer, config, processor)
    return replace(source, inputs=manifest.inputs) if isinstance(manifest.inputs, TextInputs | PromptInputs) else source
