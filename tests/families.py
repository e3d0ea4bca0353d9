"""A tiny model of each family in transformers that Paring is held to, saved as a user would have it."""

import models
import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

_COMMON = {
    "vocab_size": len(models.VOCABULARY),
    "max_position_embeddings": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_size": 64,
    "intermediate_size": 128,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
_SHARING = {"num_key_value_heads": 2, "head_dim": 16}
_BART = {
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 128,
    "decoder_ffn_dim": 128,
    "decoder_start_token_id": 3,
}
_T5 = {"d_kv": 16, "d_ff": 128, "num_decoder_layers": 2, "decoder_start_token_id": 0}
_IMAGE = {"image_size": 32, "patch_size": 8}
_DEBERTA = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16, "share_att_key": True}
_STAGES = {"depths": [1, 1], "hidden_sizes": [32, 64]}

# By its name: the class, and what its configuration needs besides the common sizes.
FAMILIES = {
    "BERT": ("BertForSequenceClassification", {}),
    "DistilBERT": ("DistilBertForSequenceClassification", {"hidden_dim": 128}),
    "RoBERTa": ("RobertaForTokenClassification", {}),
    "XLM-RoBERTa": ("XLMRobertaForSequenceClassification", {"num_labels": 3, "problem_type": "regression"}),
    "ELECTRA": ("ElectraForSequenceClassification", {"embedding_size": 32}),
    "ALBERT": ("AlbertForSequenceClassification", {"embedding_size": 32}),
    "MPNet": ("MPNetModel", {}),
    "DeBERTa-v3": ("DebertaV2ForSequenceClassification", _DEBERTA | {"norm_rel_ebd": "layer_norm"}),
    "ModernBERT": ("ModernBertForSequenceClassification", {"local_attention": 8, "global_attn_every_n_layers": 2}),
    "RoFormer": ("RoFormerForSequenceClassification", {}),
    "T5 encoder": ("T5EncoderModel", _T5),
    "BART classifier": ("BartForSequenceClassification", _BART),
    "GPT-2 classifier": ("GPT2ForSequenceClassification", {"pad_token_id": None}),
    "Qwen3 embedder": ("Qwen3Model", _SHARING),
    "Gemma 2 classifier": ("Gemma2ForSequenceClassification", _SHARING | {"sliding_window": 8}),
    "GPT-2": ("GPT2LMHeadModel", {}),
    "OPT": ("OPTForCausalLM", {"ffn_dim": 128, "word_embed_proj_dim": 64}),
    "GPT-NeoX": ("GPTNeoXForCausalLM", {}),
    "Phi": ("PhiForCausalLM", {}),
    "Phi-3": ("Phi3ForCausalLM", {"num_key_value_heads": 2}),
    "Llama": ("LlamaForCausalLM", _SHARING),
    "Mistral": ("MistralForCausalLM", _SHARING | {"sliding_window": 8}),
    "Qwen2": ("Qwen2ForCausalLM", _SHARING),
    "Qwen3": ("Qwen3ForCausalLM", _SHARING),
    "Qwen3-MoE": (
        "Qwen3MoeForCausalLM",
        _SHARING | {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2},
    ),
    "Gemma 2": ("Gemma2ForCausalLM", _SHARING | {"sliding_window": 8}),
    "Gemma 3": ("Gemma3ForCausalLM", _SHARING | {"sliding_window": 8}),
    "OLMo 2": ("Olmo2ForCausalLM", {"num_key_value_heads": 4}),
    "T5": ("T5ForConditionalGeneration", _T5 | {"feed_forward_proj": "gated-gelu"}),
    "BART": ("BartForConditionalGeneration", _BART),
    "mBART": ("MBartForConditionalGeneration", _BART),
    "Marian": ("MarianMTModel", _BART | {"decoder_vocab_size": len(models.VOCABULARY)}),
    "ViT": ("ViTForImageClassification", _IMAGE),
    "BEiT": ("BeitForImageClassification", _IMAGE | {"use_relative_position_bias": True}),
    "DINOv2": ("Dinov2Model", _IMAGE),
    "CLIP, images": ("CLIPVisionModelWithProjection", _IMAGE),
    "CLIP, texts": ("CLIPTextModelWithProjection", {}),
    "SigLIP, images": ("SiglipVisionModel", _IMAGE),
    "SigLIP, texts": ("SiglipTextModel", {}),
    "Swin": (
        "SwinForImageClassification",
        {"image_size": 32, "patch_size": 2, "embed_dim": 32, "depths": [2], "num_heads": [2], "window_size": 4},
    ),
    "ResNet": ("ResNetForImageClassification", _STAGES | {"embedding_size": 32, "layer_type": "basic"}),
    "ConvNeXt": ("ConvNextForImageClassification", _STAGES | {"num_stages": 2}),
    "EfficientNet": (
        "EfficientNetForImageClassification",
        {"width_coefficient": 0.5, "depth_coefficient": 0.1, "hidden_dim": 640},
    ),
}


def sees_images(name):
    return getattr(transformers, FAMILIES[name][0]).main_input_name == "pixel_values"


def save(name, folder):
    torch.manual_seed(0)
    architecture, settings = FAMILIES[name]
    model_class = getattr(transformers, architecture)
    has_stages = {"depths", "depth_coefficient"} & settings.keys()
    config = model_class.config_class(**settings if has_stages else _COMMON | settings)
    models.with_statistics(models.stirred(model_class(config))).save_pretrained(folder)
    if sees_images(name):
        kind = (
            transformers.EfficientNetImageProcessorPil if name == "EfficientNet" else transformers.ViTImageProcessorPil
        )
        kind(size={"height": 32, "width": 32}).save_pretrained(folder)
    elif name == "Qwen2":  # transformers opens its tokenizer as byte pairs, whatever the files say
        alphabet = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
        transformers.Qwen2Tokenizer({byte: number for number, byte in enumerate(alphabet)}, []).save_pretrained(folder)
    else:
        tokenizer = models.tokenizer()
        tokenizer.model_max_length, tokenizer.eos_token = 62, "[SEP]"
        if not getattr(config, "type_vocab_size", 0):
            tokenizer.model_input_names = ["input_ids", "attention_mask"]
        if config.pad_token_id is None:
            tokenizer.pad_token = None
        tokenizer.save_pretrained(folder)
    return folder


def task_of(name):
    """A text's encoder without a head must be told to embed."""
    return "embedding" if name in ("MPNet", "T5 encoder", "Qwen3 embedder") else None


def data(name, count=120):
    if not sees_images(name):
        return models.reviews(count)[0]
    generator = np.random.default_rng(0)
    return [Image.fromarray(generator.integers(256, size=(40, 36, 3), dtype=np.uint8)) for _ in range(count)]
