"""An output folder as a torch module again."""

import copy
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import nn

from paring.errors import InputError, first_line
from paring.ir.capture.program import recapture
from paring.ir.cascade import Cascade
from paring.ir.network import Network, for_the_user
from paring.serve.encoders import open_encoder
from paring.serve.folder import open_folder, reading
from paring.serve.manifest import WEIGHTS_FILE, Manifest
from paring.sources.attention import AttentionStudent
from paring.sources.cascade import put_cascade_together
from paring.sources.decoder import Decoder, EncoderDecoder
from paring.sources.edits import put_together
from paring.sources.examples import made_up_batch
from paring.sources.sentence import Embedder
from paring.sources.table import NETWORK_FILE, read_network

# transformers' class for each kind of original.
LOADERS = {
    "classifier": "AutoModelForSequenceClassification",
    "embedder": "AutoModel",
    "image-classifier": "AutoModelForImageClassification",
    "tagger": "AutoModelForTokenClassification",
    "answerer": "AutoModelForQuestionAnswering",
    "language-model": "AutoModelForCausalLM",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
}
_FORMAT_3_NAMES = {"codes": "integers", "fine_codes": "fine_integers", "spread": "channel_scale"}


def load_torch(folder: str | os.PathLike[str], module: nn.Module | None = None) -> nn.Module:
    """The compressed model in torch. If the original was your own module, pass one of the same class.

    Its weights don't matter, and it isn't changed.
    """
    model = load_model(Path(folder), module)
    return model if isinstance(model, Cascade) else for_the_user(model)


def load_model(folder: Path, module: nn.Module | None = None) -> Network | Cascade:
    manifest = open_folder(folder)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        with reading(folder):
            skeleton = _skeleton(folder, manifest) if module is None else copy.deepcopy(module)
            example = made_up_batch(open_encoder(folder, manifest.inputs))
        network = recapture(skeleton.float().eval().cpu(), example, list(manifest.edits.units), manifest.outputs)
    if NETWORK_FILE in manifest.files:  # a table's network as it was trained, with no edits
        return network.eval()
    try:
        tensors = safetensors.torch.load_file(folder / WEIGHTS_FILE)
        if manifest.format_version < 3:
            tensors = {_format_3_name(name): tensor for name, tensor in tensors.items()}
        if manifest.cascade:
            with torch.random.fork_rng(devices=[]):
                return put_cascade_together(network, manifest.cascade, manifest.edits, tensors, example).eval()
        put_together(network, manifest.edits, tensors, example)
    except (KeyError, IndexError, RuntimeError, OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"The weights in {folder} are damaged, or are for another model: {first_line(error)}"
        ) from error
    return network.eval()


def _format_3_name(name: str) -> str:
    """Of a tensor in an earlier format."""
    path, _, last = name.rpartition(".")
    return f"{path}.{_FORMAT_3_NAMES[last]}" if last in _FORMAT_3_NAMES else name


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
    model = getattr(transformers, LOADERS[manifest.source.kind]).from_config(config, trust_remote_code=False)
    if manifest.source.pooling:
        return Embedder(model, manifest.source.pooling)
    wrapper = {"language-model": Decoder, "encoder-decoder": EncoderDecoder}.get(manifest.source.kind)
    return wrapper(model) if wrapper else model
