"""A model's name, to a folder with its files. The hub is asked only for what the cache lacks."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub import errors

from paring.errors import InputError, first_line

TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "sentencepiece.bpe.model")
PROCESSOR_FILE = "preprocessor_config.json"
_COMPANIONS = ["*.json", "*.txt", "*.model", "*.jinja"]
_WEIGHTS = ["model*.safetensors", "[0-9]*/model.safetensors"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*"]
_HEADS = ("Classification", "QuestionAnswering", "CausalLM", "LMHeadModel", "ConditionalGeneration")


def model_folder(name: str, *, embeds: bool, weights: bool = True) -> Path:
    if Path(name).is_dir():
        return Path(name)
    download = partial(
        huggingface_hub.snapshot_download,
        name,
        allow_patterns=_COMPANIONS + _WEIGHTS * weights,
        ignore_patterns=_OTHER_RUNTIMES,
    )
    try:
        with suppress(errors.LocalEntryNotFoundError):
            cached = Path(download(local_files_only=True))
            if _is_listed(name) or _looks_whole(cached, embeds, weights):
                return cached
        return Path(download())
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise InputError(
            f"The model {name!r} can't be found, or is private. Give a Hugging Face name or folder, an output "
            "folder, or package.module:function."
        ) from error
    except (errors.LocalEntryNotFoundError, httpx2.HTTPError) as error:
        raise InputError(
            f"The model {name!r} isn't in the cache, and the hub can't be reached or refuses it: "
            f"{first_line(error.__cause__ or error).rstrip('.')}. Try again, or give the model's folder."
        ) from error


def file_in(folder: Path | None, name: str) -> Path | None:
    return folder / name if folder and (folder / name).is_file() else None


def _is_listed(name: str) -> bool:
    """Whether the cache knows all of the model's files. It has then checked that it has them."""
    try:
        return bool(huggingface_hub.get_cached_repo_tree(name))
    except errors.CachedRepoTreeNotFoundError:
        return False


def _looks_whole(folder: Path, embeds: bool, weights: bool) -> bool:
    """As another library left it. One that only wanted the encoder didn't fetch an embedder's pooling."""
    names = {path.name for path in folder.iterdir()}
    if not names >= {"config.json", *["model.safetensors"] * weights} or not names & {PROCESSOR_FILE, *TOKENIZER_FILES}:
        return False
    architectures = json.loads((folder / "config.json").read_bytes()).get("architectures") or [""]
    return "modules.json" in names or (architectures[0].endswith(_HEADS) and not embeds)
