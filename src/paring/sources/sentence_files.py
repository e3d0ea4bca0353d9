"""The files of a sentence-transformers model. A module or a setting that isn't known here is refused."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from paring.errors import InputError, first_line
from paring.serve.manifest import Dense, Pooling
from paring.sources.hub import MODULES_FILE, file_in, read_json
from paring.sources.sentence import MEAN_POOLING, Embedder

_MODEL_SETTINGS = "config_sentence_transformers.json"
_ENCODER_SETTINGS = "sentence_*_config.json"  # "bert", or in older models the encoder's family
# By the names in older files, in the order in which their vectors are joined.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ON_THE_SENTENCE = {"module_input_name": ["sentence_embedding"], "module_output_name": ["sentence_embedding"]}
_TEXT_ONLY = [{"text": {"method": "forward", "method_output_name": name}} for name in ("last_hidden_state", "logits")]


@dataclass(frozen=True)
class SentenceSettings:
    """What the files say about the text that goes in."""

    max_length: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    include_prompt: bool = True  # in the pooling


def modules_in(folder: Path | None) -> list[tuple[str, str]]:
    """The kind of each module, such as "Pooling", and its subfolder."""
    modules = []
    for module in read_json(folder, MODULES_FILE):
        name, path = str(module.get("type")), Path(module.get("path", ""))
        if not name.startswith("sentence_transformers.") or module.get("kwargs"):
            raise InputError(f"The model's module {name} has code of its own, which Paring doesn't run.")
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"The model's {MODULES_FILE} names {path}, which is outside its folder.")
        modules.append((name.rpartition(".")[2], str(path)))
    return modules


def encoder_folder(folder: Path) -> Path:
    """Where transformers' own files are."""
    paths = [path for kind, path in modules_in(folder)[:1] if kind == "Transformer"]
    return folder / paths[0] if paths and (folder / paths[0]).is_dir() else folder


def is_cross_encoder(folder: Path | None) -> bool:
    return read_json(folder, _MODEL_SETTINGS).get("model_type") == "CrossEncoder"


def read_settings(folder: Path | None) -> SentenceSettings:
    if folder is None or not modules_in(folder):
        return SentenceSettings()
    model = _read(
        folder,
        _MODEL_SETTINGS,
        {"prompts", "default_prompt_name", "truncate_dim", "activation_fn"}
        | {"__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules"},  # these change no output
        {"model_type": ["SentenceTransformer", "CrossEncoder"]},
    )
    encoder = _read(
        encoder_folder(folder),
        min((file.name for file in encoder_folder(folder).glob(_ENCODER_SETTINGS)), default=""),
        {"max_seq_length", "do_lower_case", "unpad_inputs"},
        {
            "transformer_task": ["feature-extraction", "sequence-classification"],
            "module_output_name": ["token_embeddings", "scores"],
            "modality_config": _TEXT_ONLY,
        },
    )
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    if (default := model.get("default_prompt_name")) not in (None, *prompts):
        raise InputError(f"The model's default prompt {default!r} isn't among the prompts in its {_MODEL_SETTINGS}.")
    poolings = [read_json(folder, f"{path}/config.json") for kind, path in modules_in(folder) if kind == "Pooling"]
    include_prompt = all(pooling.get("include_prompt", True) for pooling in poolings)
    lower_case = bool(encoder.get("do_lower_case"))
    return SentenceSettings(encoder.get("max_seq_length"), lower_case, prompts, default, include_prompt)


def cross_encoder_activation(folder: Path | None, config: Any) -> str | None:
    """ "Sigmoid" or "Identity", if the model is a `CrossEncoder` and names one."""
    if others := [kind for kind, _ in modules_in(folder) if kind != "Transformer" and is_cross_encoder(folder)]:
        raise InputError(f"The model's {others[0]} module isn't supported: a CrossEncoder must be one Transformer.")
    name = (
        read_json(folder, _MODEL_SETTINGS).get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    return _activation(name, ("Sigmoid", "Identity")) if name else None


def read_embedder(encoder: nn.Module, folder: Path | None) -> Embedder:
    """The encoder with the modules in `modules.json`; with mean pooling if there is no such file."""
    modules = [(kind, path) for kind, path in modules_in(folder) if kind != "Dropout"]
    if folder is None or not modules:
        return Embedder(encoder, MEAN_POOLING)
    check_embeds(folder)
    normalize = modules[-1][0] == "Normalize"
    if normalize:
        _read(folder, f"{modules[-1][1]}/config.json", (), _ON_THE_SENTENCE)
    dense_paths = [path for kind, path in modules if kind == "Dense"]
    dense = [_dense(folder, path) for path in dense_paths]
    truncate_dim = read_json(folder, _MODEL_SETTINGS).get("truncate_dim")
    embedder = Embedder(encoder, Pooling(_modes(folder, modules[1][1]), dense, normalize, truncate_dim))
    for path, layer, shortcut, spec in zip(dense_paths, embedder.dense, embedder.shortcuts, dense, strict=True):
        weights = {"linear.bias": torch.zeros(spec.outputs)} | _weights(folder, path)
        try:
            nn.ModuleDict({"linear": layer, "residual": shortcut}).load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(f"The weights in the model's {path} don't fit its config.json.") from error
    return embedder


def check_embeds(folder: Path) -> None:
    """The modules, if there are any, give one vector for each text, in a way that is known here."""
    kinds = [kind for kind, _ in modules_in(folder) if kind != "Dropout"]
    if not kinds:
        return
    if "Pooling" not in kinds:
        raise InputError(
            f"The model has no Pooling module, only {', '.join(kinds)}. Paring takes embedders that pool the "
            "vectors of a transformer's tokens into one for each text."
        )
    last = ["Normalize"] if kinds[-1] == "Normalize" else []
    if kinds != ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense"), *last]:
        raise InputError(
            f"The model's modules are {', '.join(kinds)}. Supported are Transformer, Pooling, Dense and Normalize, "
            "in that order."
        )


def _read(folder: Path, name: str, free: Collection[str], limited: Mapping[str, list[Any]]) -> dict[str, Any]:
    """A file's settings. The `free` ones may have any value, the `limited` ones those listed, and others none."""
    settings: dict[str, Any] = read_json(folder, name)
    for key, value in settings.items():
        if key not in free and value not in (None, {}, *limited.get(key, ())):
            raise InputError(
                f"The model's {name} sets {key} to {str(value)[:80]}, which Paring doesn't apply. "
                "If the model works without it, remove it from a copy of the folder."
            )
    return settings


def _modes(folder: Path, path: str) -> list[str]:
    known = {"pooling_mode", *_MODES, "include_prompt", "embedding_dimension", "word_embedding_dimension"}
    if not (config := _read(folder, f"{path}/config.json", known, {})):
        raise InputError(f"The model's {path}/config.json is missing. Copy or fetch the whole model.")
    named = config.get("pooling_mode") or [mode for flag, mode in _MODES.items() if config.get(flag)] or "mean"
    modes = [named] if isinstance(named, str) else list(named)
    if unknown := set(modes) - set(_MODES.values()):
        raise InputError(f"The model pools by {', '.join(unknown)}; supported are {', '.join(_MODES.values())}.")
    return modes


def _dense(folder: Path, path: str) -> Dense:
    known = {"in_features", "out_features", "bias", "activation_function", "use_residual"}
    config = _read(folder, f"{path}/config.json", known, _ON_THE_SENTENCE)
    if not config.keys() >= {"in_features", "out_features"}:
        raise InputError(f"The model's {path}/config.json is missing or gives no sizes. Copy or fetch the whole model.")
    activation = _activation(config.get("activation_function", "torch.nn.Tanh"), ("Tanh", "Identity"))
    return Dense(config["in_features"], config["out_features"], activation == "Tanh", bool(config.get("use_residual")))


def _activation(path: str, supported: tuple[str, ...]) -> str:
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in supported:
        raise InputError(f"The model's activation {path} isn't supported; torch's {' and '.join(supported)} are.")
    return name


def _weights(folder: Path, path: str) -> dict[str, Tensor]:
    if (file := file_in(folder, f"{path}/model.safetensors") or file_in(folder, f"{path}/pytorch_model.bin")) is None:
        raise InputError(f"The model's {path} has no weights. Save it again with sentence-transformers.")
    try:
        return (
            torch.load(file, "cpu", weights_only=True) if file.suffix == ".bin" else safetensors.torch.load_file(file)
        )
    except Exception as error:  # the readers' errors have no common base
        raise InputError(f"The weights in the model's {path} are damaged: {first_line(error)}.") from error
