"""What kind of model a configuration describes, and what its outputs mean."""

import re
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

from paring.errors import InputError
from paring.serve.images import PIXELS
from paring.sources.hub import PROCESSOR_FILE, file_in
from paring.sources.sentence_files import is_cross_encoder, modules_in
from paring.sources.wrappers import IMAGE_TOWER, TEXT_TOWER, has_two_towers
from paring.tasks import HEADS, ImageEmbedding, MultiRegression

_TASKS = {"regression": "scoring", "multi_label_classification": "multi-label"}


def embeds(folder: Path | None, task: str | None) -> bool:
    return task == "embedding" or (task is None and bool(modules_in(folder)) and not is_cross_encoder(folder))


def kind_of(name: str, architecture: str, folder: Path | None, task: str | None) -> str:
    """`task` is the one that was asked for."""
    has_images = bool(file_in(folder, PROCESSOR_FILE))
    if has_two_towers(architecture):
        return IMAGE_TOWER if task == ImageEmbedding.name else TEXT_TOWER
    is_tower = re.search(HEADS[TEXT_TOWER][0].architectures, architecture)
    if embeds(folder, task) and not (has_images or is_tower or "ForImageClassification" in architecture):
        return "embedder"
    sees_images = has_images and getattr(getattr(transformers, architecture, None), "main_input_name", PIXELS) == PIXELS
    sees_images &= not re.search("EncoderDecoder|Causal", architecture)
    for kind, (head, _) in HEADS.items():
        # Models of speech and images are named as those from text to text are.
        is_listed = kind != "encoder-decoder" or architecture in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values()
        is_listed &= not head.needs_image_processor or sees_images
        if is_listed and re.search(head.architectures, architecture):
            return kind
    advice = "" if has_images else "; for the mean of its token vectors, give --task embedding"
    raise InputError(
        f"{name} is a {architecture}. Paring takes classifiers and embedders of texts or images, taggers, scorers, "
        f"extractive question answerers, and causal or encoder-decoder language models{advice}."
    )


def number_classes_from_zero(config: Any) -> tuple[str, ...]:
    """The classes, in the order of the outputs. An `id2label` that counts from 1 is renumbered."""
    numbers = sorted(config.id2label, key=int)
    if [int(number) - int(numbers[0]) for number in numbers] != list(range(len(numbers))):
        raise InputError(f"The model's id2label must number its classes without gaps; got {numbers[:10]}.")
    classes = tuple(str(config.id2label[number]) for number in numbers)
    if numbers[0] != 0:
        name_classes(config, classes)
    return classes


def name_classes(config: Any, classes: tuple[str, ...]) -> None:
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: number for number, name in enumerate(classes)}


def task_of(config: Any, activation: str | None = None) -> tuple[str, bool]:
    """A classifier's task, and whether its one output goes through a sigmoid.

    That is as transformers' pipelines have it, unless the model names an `activation` for `CrossEncoder`.
    """
    if config.num_labels > 1 and config.problem_type == "regression" and activation != "Sigmoid":
        return MultiRegression.name, False
    if config.num_labels > 1:
        return "multi-label" if activation == "Sigmoid" else _TASKS.get(config.problem_type, "classification"), False
    task = _TASKS.get(config.problem_type, "scoring")
    sigmoid = activation == "Sigmoid" if activation else config.problem_type != "regression"
    return task, sigmoid and task == "scoring"
