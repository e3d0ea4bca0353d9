"""A transformers model, from its files or already in memory, as a `Source`."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from paring.errors import InputError, first_line
from paring.serve.manifest import Origin
from paring.sources.adapters import Adapter
from paring.sources.heads import embeds, kind_of, number_classes_from_zero, task_of
from paring.sources.hub import (
    ADAPTER_FILE,
    PROCESSOR_FILE,
    TOKENIZER_FILES,
    Location,
    cached_folder,
    commit_of,
    file_in,
    model_folder,
)
from paring.sources.reopen import read_config
from paring.sources.sentence_files import (
    check_embeds,
    cross_encoder_activation,
    encoder_folder,
    is_cross_encoder,
    modules_in,
    read_embedder,
    read_settings,
)
from paring.sources.source import Source
from paring.sources.tokenizing import lower_cased
from paring.sources.wrappers import IMAGE_TOWER, TEXT_TOWER, class_of, wrapped
from paring.tasks import HEADS

_NO_CODE = {"trust_remote_code": False}


def from_hub(location: Location, task: str | None, head: str | None = None, classes: tuple[str, ...] = ()) -> Source:
    """With a `head`, the model gets a new one of that kind for the `classes`, unless it has one."""
    name, folder = location.name, model_folder(location)
    if is_embedder := not head and embeds(folder, task):
        check_embeds(folder)
    own = encoder_folder(folder)
    adapter = Adapter(own) if file_in(own, ADAPTER_FILE) else None
    with adapter.base() if adapter else nullcontext(own) as base:
        config = _config(name, own if file_in(own, "config.json") else base)
        architecture = (config.architectures or ["model without a head"])[0]
        kind = (
            head or (adapter.kind if adapter and not is_embedder else None) or kind_of(name, architecture, folder, task)
        )
        if classes and not architecture.endswith("Classification"):
            config.num_labels = len(classes)
        if adapter and adapter.classes and adapter.classes != config.num_labels:
            config.num_labels = adapter.classes
        model, missing = _load(name, base, config, kind, architecture, new_head=bool(adapter and adapter.classes))
        with _loading(name):
            pairs = (preprocessors(place, kind) for place in (own, base))
            found = [both for both in pairs if any(part is not None for part in both)]
    if adapter:
        missing = adapter.lacks(missing)
    if missing := sorted(key for key in missing if not (head or (kind == "embedder" and key.startswith("pooler.")))):
        raise InputError(f"{name} has no weights for {', '.join(missing[:3])}, which would be random. Train it first.")
    tokenizer, processor = found[0] if found else (None, None)
    source = _describe(adapter.merged_into(model) if adapter else model, name, kind, folder, tokenizer, processor)
    is_of_sentence_transformers = source.activation or (
        modules_in(folder) and (is_embedder or is_cross_encoder(folder))
    )
    return replace(
        source,
        origin=replace(source.origin, subfolder=location.subfolder),
        sentence_folder=folder if is_of_sentence_transformers else None,
    )


def from_pretrained_module(model: Any, task: str | None) -> Source:
    """`model` is Paring's own copy. Its tokenizer and pooling are looked for where it was loaded from."""
    name, class_name, folder = model.name_or_path, type(model).__name__, None
    with suppress(InputError, ValueError):  # that place may be gone, and the user may have given a tokenizer
        folder = _folder_beside(name, task) if name else None
    if getattr(transformers, class_name, None) is not type(model):
        return _describe_own_class(model, *preprocessors(folder))
    kind = kind_of(class_name, class_name, folder, task)
    model.config.architectures = [class_name]
    model = model.base_model if kind == "embedder" else model
    return _describe(model, name or class_name, kind, folder, *preprocessors(folder, kind))


def preprocessors(folder: Path | None, kind: str | None = None) -> tuple[Any, Any]:
    """The model's tokenizer and its image processor. It has one of them, if any."""
    names = {TEXT_TOWER: [], IMAGE_TOWER: [PROCESSOR_FILE, "processor_config.json"]}.get(kind or "", [PROCESSOR_FILE])
    if any(file_in(folder, name) for name in names):
        return None, transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", **_NO_CODE)
    # Without any of these files, transformers makes up an empty tokenizer.
    if any(file_in(folder, name) for name in TOKENIZER_FILES):
        return transformers.AutoTokenizer.from_pretrained(folder, **_NO_CODE), None
    return None, None


def sharing_weights(model: nn.Module) -> nn.Module:
    """A copy that nothing but training can change. Its buffers are its own, since a forward may write to them."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _folder_beside(name: str, task: str | None) -> Path:
    """The commit in the cache is the one that the weights came from, so a newer one isn't looked for."""
    cached = None if Path(name).is_dir() else cached_folder(Location(name))
    has_preprocessor = any(file_in(cached, file) for file in (PROCESSOR_FILE, *TOKENIZER_FILES))
    if cached and has_preprocessor and task != "embedding":
        return cached
    return model_folder(Location(name, commit_of(cached)), weights=False)


def _config(name: str, folder: Path) -> Any:
    try:
        return read_config(folder)
    except Exception as error:  # its validators' errors have no common base
        raise InputError(f"The model {name!r} can't be opened: {first_line(error)}") from error


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its readers' errors have no common base
        raise InputError(f"The model {name!r} can't be loaded: {first_line(error)}") from error


def _load(
    name: str, folder: Path, config: Any, kind: str, architecture: str, new_head: bool
) -> tuple[Any, Collection[str]]:
    """The model, and the names of the weights that its files lack."""
    with _loading(name):
        model, loading = class_of(kind, config).from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=new_head,
            **_NO_CODE,
        )
    # transformers' own classes leave out only what doesn't matter to them, such as the head used in pretraining.
    if config.architectures and not hasattr(transformers, architecture):
        unused = sorted(key for key in loading["unexpected_keys"] if "pooler" not in key.split("."))
        if unused or getattr(config, "auto_map", None):
            own = f"weights for {unused[0]}" if unused else "code of its own"
            raise InputError(
                f"{name} is a {architecture}, which transformers doesn't have, with {own}. "
                "Load it with its own class, and give that module."
            )
    return model, {*loading["missing_keys"], *(mismatch[0] for mismatch in loading["mismatched_keys"])}


def _describe(model: Any, name: str, kind: str, folder: Path | None, tokenizer: Any, processor: Any) -> Source:
    config = model.config
    # A folder's path would tell those who get the output about this machine.
    origin = Origin(Path(name).resolve().name if Path(name).is_dir() else name, kind, commit_of(folder))
    classes = number_classes_from_zero(config) if kind.endswith(("classifier", "tagger")) else ()
    if kind == TEXT_TOWER and tokenizer is not None:
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
        config.get_text_config().pad_token_id = tokenizer.pad_token_id
    reference = sharing_weights(wrapped(model, kind) if kind in (TEXT_TOWER, IMAGE_TOWER) else model)
    module, task = wrapped(model, kind), HEADS[kind][1].name
    source = Source(module, origin, task, classes, tokenizer, config, processor, reference=reference)
    if not kind.endswith("classifier") and kind != "embedder":
        return source
    if kind == "embedder" or is_cross_encoder(folder):
        settings = read_settings(folder)
        if tokenizer is not None:
            tokenizer.model_max_length = max(tokenizer.model_max_length, settings.max_length or 0)
            tokenizer = lower_cased(tokenizer) if settings.lower_case else tokenizer
        source = replace(source, sentence=settings, tokenizer=tokenizer)
    if kind == "embedder":
        embedder = read_embedder(model, folder).eval()
        origin = replace(origin, pooling=embedder.pooling)
        return replace(source, module=embedder, origin=origin, reference=sharing_weights(embedder))
    activation = cross_encoder_activation(folder, config)
    task, sigmoid = task_of(config, activation)
    return replace(source, origin=replace(origin, sigmoid=sigmoid), task=task, activation=activation)


def _describe_own_class(model: Any, tokenizer: Any, processor: Any) -> Source:
    """A config can't rebuild it, but may say what its outputs mean."""
    config, classes = model.config, number_classes_from_zero(model.config)
    if classes == tuple(f"LABEL_{number}" for number in range(len(classes))):  # what any config has by default
        classes = ()
    inherited = [parent.__name__ for parent in type(model).__mro__]
    task, sigmoid = None, False
    if config.problem_type or any(
        name.endswith(("SequenceClassification", "ImageClassification")) for name in inherited
    ):
        task, sigmoid = task_of(config)
        if config.problem_type != "multi_label_classification":
            task = None  # its outputs show the rest
    origin = Origin(type(model).__name__, "module", sigmoid=sigmoid)
    return Source(model, origin, task, classes, tokenizer, config, processor, reference=sharing_weights(model))
