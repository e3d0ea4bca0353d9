"""A Llama-shaped model through llama.cpp's quantizer, with an importance matrix, and back into torch."""

import copy
import json
import subprocess
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

CALIBRATION_PASSAGES = 32


def _call(*command: Any) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def _weights(model: Any) -> dict[str, tuple[Tensor, Tensor]]:
    """By llama.cpp's name, each weight and the order of its rows there: it keeps rotary pairs side by side."""
    names, size = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers), model.config.head_dim
    found = {}
    for name, weight in model.named_parameters():
        order = torch.arange(len(weight))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            order = order.view(-1, 2, size // 2).transpose(1, 2).flatten()
        found[names.get_name(name, try_suffixes=(".weight",))] = weight.detach(), order
    return found


def _write(model: Any, tokenizer: Any, file: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_add_bos_token(False)
    for name, (weight, order) in _weights(model).items():
        writer.add_tensor(name, weight[order].numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(model: Any, tokenizer: Any, text: str, kind: str, work: Path) -> Path:
    if not (matrix := work / "importance.gguf").exists():
        work.mkdir(parents=True, exist_ok=True)
        _write(model, tokenizer, work / "float.gguf")
        (work / "text.txt").write_text(text)
        options = ["-f", work / "text.txt", "--chunks", CALIBRATION_PASSAGES, "-c", 512, "-o", matrix]
        _call("llama-imatrix", "-m", work / "float.gguf", *options)
    if not (file := work / f"{kind}.gguf").exists():
        _call("llama-quantize", "--imatrix", matrix, work / "float.gguf", file, kind)
    return file


def in_torch(model: Any, file: Path) -> Any:
    """A copy of the model with the file's weights. Its activations stay in float, which favours it a little."""
    model = copy.deepcopy(model)
    weights = _weights(model)
    for tensor in gguf.GGUFReader(file).tensors:
        weight, order = weights[tensor.name]
        weight[order] = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    return model
