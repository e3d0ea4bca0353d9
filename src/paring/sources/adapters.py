"""LoRA and its kin: an adapter is merged into its base, by peft, and the merged model is what is compressed."""

import tempfile
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from paring.errors import InputError, first_line
from paring.ir.capture.calling import tensors_in
from paring.ir.trace import same_values
from paring.sources.hub import ADAPTER_FILE, Location, file_in, model_folder, read_json

_WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."  # of the names in that file
_KINDS: dict[str | None, str] = {
    "SEQ_CLS": "classifier",
    "TOKEN_CLS": "tagger",
    "QUESTION_ANS": "answerer",
    "CAUSAL_LM": "language-model",
    "SEQ_2_SEQ_LM": "encoder-decoder",
}


class Adapter:
    """The one in a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._settings = read_json(folder, ADAPTER_FILE)
        try:
            with safetensors.safe_open(folder / _WEIGHTS_FILE, "pt") as file:
                names = file.keys()
                self._shapes = {name.removeprefix(_PREFIX): file.get_slice(name).get_shape() for name in names}
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"The adapter's weights must be in {_WEIGHTS_FILE}: {first_line(error)}.") from error

    @property
    def kind(self) -> str | None:
        return _KINDS.get(self._settings.get("task_type"))

    @property
    def classes(self) -> int | None:
        """How many outputs the head has that was trained with it."""
        heads = (
            "classifier.weight",
            "classifier.out_proj.weight",
            "score.weight",
            "classification_head.out_proj.weight",
        )
        return next((self._shapes[name][0] for name in heads if name in self._shapes), None)

    def lacks(self, names: Collection[str]) -> list[str]:
        return [name for name in names if name not in self._shapes]

    @contextmanager
    def base(self) -> Iterator[Path]:
        """A folder with the base model alone. Given one that has an adapter too, transformers would attach it."""
        if any(self.folder.glob("model*.safetensors")):
            with tempfile.TemporaryDirectory(prefix="paring-") as alone:
                for file in self.folder.iterdir():
                    if not file.name.startswith("adapter_"):
                        (Path(alone) / file.name).symlink_to(file.resolve())
                yield Path(alone)
            return
        if not (name := self._settings.get("base_model_name_or_path")):
            raise InputError(f"The adapter names no base model. Set base_model_name_or_path in its {ADAPTER_FILE}.")
        try:
            folder = model_folder(Location(name, None if Path(name).is_dir() else self._settings.get("revision")))
        except InputError as error:
            raise InputError(f"The adapter needs its base. {error}") from error
        if file_in(folder, ADAPTER_FILE):
            raise InputError(f"The adapter's base, {name}, has an adapter itself. Merge that one first.")
        yield folder

    def merged_into(self, base: Any) -> Any:
        import peft

        try:
            with warnings.catch_warnings():
                # peft only warns of what it leaves out.
                warnings.filterwarnings("error", "(?s).*missing adapter keys|Unexpected keyword arguments")
                warnings.filterwarnings("ignore", "(?s).*Found unexpected adapter keys")  # refused below
                adapted = peft.PeftModel.from_pretrained(base, self.folder, torch_device="cpu")
            unused = self._shapes.keys() - _stored_names(adapted)
        except Exception as error:  # its errors have no common base
            raise InputError(f"The adapter can't be loaded onto its base: {first_line(error)}") from error
        if unused:
            raise InputError(f"The adapter has weights for {min(unused)}, which its base lacks. Check its task_type.")
        return merged(adapted)


def _stored_names(adapted: Any) -> set[str]:
    import peft

    return {name.removeprefix(_PREFIX) for name in peft.get_peft_model_state_dict(adapted, save_embedding_layers=True)}


def has_adapter(model: nn.Module) -> bool:
    return type(model).__module__.startswith("peft.") or bool(getattr(model, "_hf_peft_config_loaded", False))


@torch.no_grad()
def merged(adapted: Any) -> Any:
    """A `PeftModel`, or a transformers model with an adapter attached, as a plain model that gives the same."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    adapted.float().eval().cpu()
    model = adapted.get_base_model() if hasattr(adapted, "get_base_model") else adapted
    _untie(model)
    try:
        wanted = _some_outputs(adapted, model)
        for path, layer in reversed(list(model.named_modules())):
            if isinstance(layer, AuxiliaryTrainingWrapper):
                model.set_submodule(path, layer.unload_and_optionally_merge_module(True, False, None))
            elif isinstance(layer, BaseTunerLayer) and ".token_adapter" not in path:
                layer.merge()
                model.set_submodule(path, layer.get_base_layer())
        given = _some_outputs(model, model)
    except Exception as error:
        raise InputError(f"The adapter can't be merged into its base: {first_line(error)}") from error
    if wanted is not None and given is not None and not same_values(given, wanted):
        raise InputError(
            "The adapter can't be merged into its base: the answers change. Paring takes LoRA and its kin."
        )
    model._hf_peft_config_loaded = False
    return model


def _untie(model: Any) -> None:
    """An adapter on the embeddings or the output layer changes just that one, though they share their weights."""
    if not getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        return
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if head is not None and any(type(layer).__module__.startswith("peft.") for layer in (head, embeddings)):
        layer = head.get_base_layer() if hasattr(head, "get_base_layer") else getattr(head, "original_module", head)
        layer.weight = nn.Parameter(layer.weight.clone())
        model.config.tie_word_embeddings = False


def _some_outputs(callable_model: Any, model: Any) -> Tensor | None:
    """On a made-up input. None for a model whose inputs aren't known."""
    name, config = getattr(model, "main_input_name", None), getattr(model, "config", None)
    if name != "input_ids" or config is None:
        return None
    ids = torch.arange(4, 12)[None] % config.vocab_size
    if isinstance(end := getattr(config, "eos_token_id", None), int):
        ids[0, -1] = end  # BART classifies there
    answer = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
    outputs = callable_model(input_ids=ids, attention_mask=torch.ones_like(ids), **answer)
    return next(iter(tensors_in(outputs).values()))
