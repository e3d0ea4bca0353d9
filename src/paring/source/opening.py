"""Opening MODEL: a Hugging Face name or folder, an output folder, `module:function`, or a torch module."""

import copy
import importlib
import os
import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import normalizers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

from paring.errors import InputError, first_line
from paring.graph.network import Network, Whole
from paring.runtime.encoding import TextInputs
from paring.runtime.folder import is_inside, open_folder, reading
from paring.runtime.manifest import MANIFEST_FILE, Kind, Origin
from paring.runtime.prompts import PromptInputs
from paring.runtime.tables import TableEncoder, TableInputs
from paring.source.decoder import Decoder, EncoderDecoder
from paring.source.hub import PROCESSOR_FILE, TOKENIZER_FILES, file_in, model_folder
from paring.source.reopen import LOADERS, load_network, read_config
from paring.source.sentence import read_embedder, read_json
from paring.source.source import Source
from paring.source.table import read_shape
from paring.tasks import Sequences

_FACTORY = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")
_NO_CODE = {"trust_remote_code": False}
_HEADS: dict[str, Kind] = {
    "SequenceClassification": "classifier",
    "TokenClassification": "tagger",
    "QuestionAnswering": "answerer",
}

Model = str | os.PathLike[str] | nn.Module


def open_source(model: Model, task: str | None, tokenizer: Any = None, image_processor: Any = None) -> Source:
    if isinstance(model, nn.Module):
        source = _from_module(model, task)
    elif (Path(model) / MANIFEST_FILE).is_file():
        source = _from_output(Path(model))
    elif _is_factory(model):
        source = _from_module(_call(str(model)), task)
    else:
        source = _from_hub(os.fspath(model), task)
    source.module.float().eval().cpu()
    given = {"tokenizer": tokenizer, "image_processor": image_processor}
    return replace(source, **{name: copy.deepcopy(value) for name, value in given.items() if value is not None})


def open_student(model: Model, teacher: Source, classes: tuple[str, ...]) -> Source:
    """A pretrained model without the teacher's kind of head gets a new one."""
    named = not isinstance(model, nn.Module) and not (Path(model) / MANIFEST_FILE).is_file()
    kind = teacher.origin.kind
    if named and not _is_factory(model) and kind in LOADERS and kind != "embedder":
        student = _from_hub(os.fspath(model), None, kind, classes)  # type: ignore[arg-type]
    else:
        student = open_source(model, "embedding" if kind == "embedder" else None)
    if classes and student.config is not None and student.config.num_labels == len(classes):
        student.config.id2label, student.config.label2id = (
            dict(enumerate(classes)),
            {it: n for n, it in enumerate(classes)},
        )
    student.module.eval()
    return student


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
    model = copy.deepcopy(model.network if isinstance(model, Whole) else model)
    if not isinstance(model, transformers.PreTrainedModel):
        return Source(
            model,
            Origin("a Paring network" if isinstance(model, Network) else type(model).__name__, "module"),
        )
    name, folder = model.name_or_path, None
    with suppress(InputError):  # where it came from may be gone, and the user may have given a tokenizer
        folder = model_folder(name, embeds=task == "embedding", weights=False) if name else None
    tokenizer, processor = _preprocessors(folder)
    if not hasattr(transformers, type(model).__name__):  # the user's own class, which a config can't rebuild
        origin = Origin(type(model).__name__, "module")
        return Source(model, origin, tokenizer=tokenizer, config=model.config, image_processor=processor)
    kind = _kind(type(model).__name__, type(model).__name__, folder, task)
    model = model.base_model if kind == "embedder" else model
    return _describe(model, name or type(model).__name__, kind, folder, tokenizer, processor)


def _from_hub(name: str, task: str | None, head: Kind | None = None, classes: tuple[str, ...] = ()) -> Source:
    folder = model_folder(name, embeds=task == "embedding")
    try:
        config = read_config(folder)
    except (OSError, ValueError) as error:
        raise InputError(f"The model {name!r} can't be opened: {first_line(error)}") from error
    architecture = (config.architectures or ["model without a head"])[0]
    kind = head or _kind(name, architecture, folder, task)
    if classes and not architecture.endswith("Classification"):
        config.num_labels = len(classes)
    embeds = kind == "embedder"
    try:
        model, loading = getattr(transformers, LOADERS[kind]).from_pretrained(
            folder, config=config, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **_NO_CODE
        )
        tokenizer, processor = _preprocessors(folder)
    except Exception as error:  # its readers' errors have no common base
        raise InputError(f"The model {name!r} can't be loaded from safetensors: {first_line(error)}") from error
    if missing := sorted(
        key for key in loading["missing_keys"] if not (head or (embeds and key.startswith("pooler.")))
    ):
        raise InputError(f"{name} has no weights for {', '.join(missing[:3])}, which would be random. Train it first.")
    return _describe(model, name, kind, folder, tokenizer, processor)


def _preprocessors(folder: Path | None) -> tuple[Any, Any]:
    """The model's tokenizer and its image processor. It has one of them, if any."""
    if file_in(folder, PROCESSOR_FILE):
        return None, transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", **_NO_CODE)
    # Without any of these files, transformers makes up an empty tokenizer.
    if any(file_in(folder, name) for name in TOKENIZER_FILES):
        return transformers.AutoTokenizer.from_pretrained(folder, **_NO_CODE), None
    return None, None


def _kind(name: str, architecture: str, folder: Path | None, task: str | None) -> Kind:
    if "ForImageClassification" in architecture:
        return "image-classifier"
    if task != "embedding" and (head := architecture.rpartition("For")[2]) in _HEADS:
        return _HEADS[head]
    if task == "embedding" or (task is None and file_in(folder, "modules.json")):
        return "embedder"
    if architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return "language-model"
    if architecture in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values():
        return "encoder-decoder"
    raise InputError(
        f"{name} is a {architecture}. Paring takes classifiers of texts, tokens or images, scorers, embedders, "
        "extractive question answerers, and causal or encoder-decoder language models; for the mean of its "
        "token vectors, give --task embedding."
    )


def _describe(model: Any, name: str, kind: Kind, folder: Path | None, tokenizer: Any, processor: Any) -> Source:
    config = model.config
    # A folder's path would tell those who get the output about this machine.
    name = Path(name).resolve().name if Path(name).is_dir() else name
    revision = folder.name if folder and folder.parent.name == "snapshots" else None
    if kind == "language-model":
        return Source(Decoder(model), Origin(name, kind, revision), "generation", (), tokenizer, config)
    if kind == "encoder-decoder":
        return Source(EncoderDecoder(model), Origin(name, kind, revision), Sequences.name, (), tokenizer, config)
    if kind == "embedder":
        embedder = read_embedder(model, folder)
        settings = read_json(folder, "sentence_bert_config.json")
        if settings.get("do_lower_case") and tokenizer is not None:
            steps = [normalizers.Lowercase(), tokenizer.backend_tokenizer.normalizer]
            tokenizer.backend_tokenizer.normalizer = normalizers.Sequence([step for step in steps if step])
        origin = Origin(name, "embedder", revision, embedder.pooling)
        return Source(embedder, origin, "embedding", (), tokenizer, config, max_length=settings.get("max_seq_length"))
    if kind == "answerer":
        return Source(model, Origin(name, kind, revision), "answers", (), tokenizer, config)
    classes = tuple(str(config.id2label[number]) for number in range(config.num_labels))
    tasks = {"regression": "scoring", "multi_label_classification": "multi-label"}
    task = tasks.get(config.problem_type, "classification" if classes[1:] else "scoring")
    task = "tokens" if kind == "tagger" else task
    return Source(model, Origin(name, kind, revision), task, classes, tokenizer, config, processor)


def _check_tokenizer_stays_in(folder: Path) -> None:
    """transformers reads whatever files its settings name."""
    for key, value in read_json(folder, "tokenizer_config.json").items():
        for name in (value if isinstance(value, list) else [value]) if key.endswith(("_file", "_files")) else ():
            if any(it.is_file() and not is_inside(it, folder) for it in (Path(str(name)), folder / str(name))):
                raise InputError(f"The tokenizer of {folder} names a file outside its folder. Remove its {key!r}.")


def _from_output(folder: Path) -> Source:
    manifest = open_folder(folder)
    network = load_network(folder)
    if isinstance(manifest.inputs, TableInputs):
        shape, table = read_shape(folder), TableEncoder(manifest.inputs)
        return Source(network, manifest.source, manifest.task, tuple(manifest.classes), config=shape, table=table)
    with reading(folder):
        _check_tokenizer_stays_in(folder)
        config = read_config(folder) if "config.json" in manifest.files else None
        tokenizer, processor = _preprocessors(folder)
    source = Source(network, manifest.source, manifest.task, tuple(manifest.classes), tokenizer, config, processor)
    if isinstance(manifest.inputs, PromptInputs):
        return replace(source, prompts=manifest.inputs)
    return replace(source, max_length=manifest.inputs.max_length) if isinstance(manifest.inputs, TextInputs) else source
