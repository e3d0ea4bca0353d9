"""A model's name, to a folder with its files."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import httpx2
import huggingface_hub
from huggingface_hub import errors

from paring.errors import InputError, first_line

TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "sentencepiece.bpe.model")
PROCESSOR_FILE = "preprocessor_config.json"
ADAPTER_FILE = "adapter_config.json"
MODULES_FILE = "modules.json"
_COMPANIONS = ["*.json", "*.txt", "*.model", "*.jinja"]
_WEIGHTS = ["model*.safetensors", "adapter_model.safetensors", "[0-9]*/model*.safetensors", "[0-9]*/pytorch_model.bin"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*"]
# Without one of these, a model would still open, and give other answers.
_SETTINGS = (MODULES_FILE, ADAPTER_FILE, "config_sentence_transformers.json", "generation_config.json")
_SECONDS_FOR_THE_HUB = 10


@dataclass(frozen=True)
class Location:
    """Where a model's files are: a folder, or a repository on the hub."""

    name: str
    revision: str | None = None
    subfolder: str | None = None

    def __post_init__(self) -> None:
        inside = PurePosixPath(self.subfolder or "")
        if inside.is_absolute() or ".." in inside.parts:
            raise InputError(f"--subfolder must be a path inside the model's folder; got {self.subfolder}.")
        if self.revision and Path(self.name).is_dir():
            raise InputError(f"--revision is for a model on the hub, and {self.name} is a folder. Leave it out.")

    def within(self, name: str) -> str:
        return str(PurePosixPath(self.subfolder or "", name))


def model_folder(location: Location, *, weights: bool = True) -> Path:
    """The revision's latest commit; or, if the hub can't be reached, the one in the cache."""
    if Path(location.name).is_file():
        raise InputError(
            f"{location.name} is one file. Paring needs the torch model that it was made from: give its folder or name."
        )
    root = Path(location.name) if Path(location.name).is_dir() else _snapshot(location, weights)
    if not (folder := root / location.within("")).is_dir():
        raise InputError(f"The model {location.name!r} has no subfolder {location.subfolder!r}. Check --subfolder.")
    return folder


def cached_folder(location: Location) -> Path | None:
    """As far as any library has fetched it."""
    for name in ("config.json", ADAPTER_FILE, MODULES_FILE):
        found = huggingface_hub.try_to_load_from_cache(location.name, location.within(name), revision=location.revision)
        if isinstance(found, str):
            return Path(found).parent
    return None


def commit_of(folder: Path | None) -> str | None:
    """Of a folder in the hub's cache."""
    snapshots = (path for path in (folder, *folder.parents) if path.parent.name == "snapshots") if folder else ()
    return next((path.name for path in snapshots if path.parents[1].name.startswith("models--")), None)


def file_in(folder: Path | None, name: str) -> Path | None:
    return folder / name if folder and (folder / name).is_file() else None


def read_json(folder: Path | None, name: str) -> Any:
    """Empty if there is no such file."""
    if (path := file_in(folder, name)) is None:
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"The model's {name} is damaged: {first_line(error)}. Copy or save it again.") from error


def _snapshot(location: Location, weights: bool) -> Path:
    try:
        # The download would wait without end for a hub that doesn't answer.
        hub = huggingface_hub.HfApi()
        hub.model_info(location.name, revision=location.revision or "main", timeout=_SECONDS_FOR_THE_HUB)
        root = _download(location, _COMPANIONS + (_WEIGHTS if weights else []))
        if weights and not any(root.glob(location.within("*model*.safetensors"))):
            return _download(location, ["pytorch_model*.bin"])
        return root
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"The model {location.name!r} has no revision {location.revision!r}. Give a branch, a tag or a commit."
        ) from error
    except errors.HFValidationError as error:
        raise _not_found(location) from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, httpx2.HTTPError) as error:
        if (cached := cached_folder(location)) and _has_its_settings(cached, location):
            return next(path for path in (cached, *cached.parents) if path.parent.name == "snapshots")
        if isinstance(error, errors.GatedRepoError):
            raise InputError(
                f"The model {location.name!r} is gated. Accept its terms on the hub, and log in with `hf auth login`."
            ) from error
        if isinstance(error, errors.RepositoryNotFoundError):
            raise _not_found(location) from error
        raise InputError(
            f"The model {location.name!r} isn't in the cache, and the hub can't be reached or refuses it: "
            f"{first_line(error.__cause__ or error).rstrip('.')}. Try again, or give the model's folder."
        ) from error


def _download(location: Location, patterns: list[str]) -> Path:
    return Path(
        huggingface_hub.snapshot_download(
            location.name,
            revision=location.revision,
            allow_patterns=list(map(location.within, patterns)),
            ignore_patterns=list(map(location.within, _OTHER_RUNTIMES)),
        )
    )


def _not_found(location: Location) -> InputError:
    return InputError(
        f"The model {location.name!r} can't be found, or is private. Give a Hugging Face name or folder, an output "
        "folder, or package.module:function."
    )


def _has_its_settings(cached: Path, location: Location) -> bool:
    """A library that only wanted the encoder didn't fetch an embedder's pooling. The cache may list what it lacks."""
    try:
        listed = {file.path for file in huggingface_hub.get_cached_repo_tree(location.name, revision=location.revision)}
    except errors.CachedRepoTreeNotFoundError:
        return True
    return all(file_in(cached, name) for name in _SETTINGS if location.within(name) in listed)
