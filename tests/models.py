"""Small models and data for the tests, all made here."""

import copy
import itertools
import math
import random
from collections import Counter

import onnx_ir as ir
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import nn

from paring.backends.onnx.exporter import OnnxExporter
from paring.ir.capture.program import capture
from paring.ir.layers import Convolution, Layer
from paring.quantization.calibrate import calibrate_network
from paring.quantization.embeddings import large_tables, quantized_embedding
from paring.serve.recipe import INT8
from paring.serve.session import Session

GOOD = [f"good{number}" for number in range(8)]
BAD = [f"bad{number}" for number in range(8)]
FILLER = [f"word{number}" for number in range(1100)]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *GOOD, *BAD, *FILLER]
SIZES = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 40, "pad_token_id": 0}
BERT_SIZES = SIZES | {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 256}


def tokenizer():
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.Lowercase()
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="[PAD]",
        unk_token="[UNK]",
        cls_token="[CLS]",
        sep_token="[SEP]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def reviews(count, seed=0):
    """Texts of filler with a few good or bad words, and their labels."""
    chance = random.Random(seed)
    labels = [chance.choice(["sour", "sweet"]) for _ in range(count)]
    texts = []
    for label in labels:
        words = chance.choices(FILLER[:200], k=chance.randint(3, 12))
        words += chance.choices(GOOD if label == "sweet" else BAD, k=2)
        texts.append(" ".join(chance.sample(words, len(words))))
    return texts, labels


def stirred(model):
    """Fresh models have zero biases, unit gains and tiny weights, which would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.08 * torch.randn_like(parameter)
    return model.eval()


def bert(**changes):
    return stirred(transformers.BertForSequenceClassification(transformers.BertConfig(**BERT_SIZES | changes)))


class HandWrittenBlock(nn.Module):
    """Norms first, query, key and value interleaved in one matrix, and everything spelled out."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.a, self.b = nn.LayerNorm(width), nn.LayerNorm(width)
        self.c, self.d = nn.Linear(width, 3 * width), nn.Linear(width, width, bias=False)
        self.e, self.f = nn.Linear(width, 128), nn.Linear(128, width)

    def forward(self, x, padding):
        rows, length, width = x.shape
        value, query, key = self.c(self.a(x)).view(rows, length, self.heads, 3, -1).permute(3, 0, 2, 1, 4)
        scores = (query / math.sqrt(query.shape[-1])) @ key.transpose(-1, -2)
        weights = scores.masked_fill(padding[:, None, None, :], -1e30).softmax(-1)
        x = x + self.d((weights @ value).transpose(1, 2).reshape(rows, length, width))
        inner = self.e(self.b(x))
        return self.f(0.5 * inner * (1 + torch.tanh(0.7978845608 * (inner + 0.044715 * inner**3)))) + x


class HandWritten(nn.Module):
    def __init__(self, block=HandWrittenBlock):
        super().__init__()
        self.words = nn.Embedding(len(VOCABULARY), 96)
        self.blocks = nn.ModuleList(block(96, 4) for _ in range(2))
        self.head = nn.Linear(96, 3)

    def forward(self, input_ids, *, attention_mask):
        x = self.words(input_ids)
        for block in self.blocks:
            x = block(x, attention_mask == 0)
        real = attention_mask[..., None]
        return {"features": x, "logits": self.head((x * real).sum(1) / real.sum(1))}


def language_tokenizer():
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for m in messages %}{{ 'good0' if m.role == 'user' else 'bad0' }} {{ m.content }} {{ eos_token }} "
        "{% endfor %}{% if add_generation_prompt %}bad0{% endif %}"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="[UNK]", eos_token="[SEP]", chat_template=template
    )


def language_model(family):
    """Both have tied weights. The Llama has gated layers, rotary positions and shared heads of keys."""
    sizes = {"vocab_size": len(VOCABULARY), "bos_token_id": 2, "eos_token_id": 3, "max_position_embeddings": 300}
    sizes |= {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "tie_word_embeddings": True}
    if family == "gpt2":
        return stirred(transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)))
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=2, intermediate_size=160)
    return stirred(transformers.LlamaForCausalLM(config))


def encoder_decoder(**changes):
    sizes = {"vocab_size": len(VOCABULARY), "d_model": 32, "d_kv": 8, "num_heads": 2, "d_ff": 128, "num_layers": 1}
    config = transformers.T5Config(**sizes | changes, eos_token_id=3, pad_token_id=0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config).eval()


def with_statistics(model):
    """Batch norms that do something."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor in (norm.running_var, norm.weight.data):
                tensor.uniform_(0.5, 1.5)
            for tensor in (norm.running_mean, norm.bias.data):
                tensor.normal_(0, 0.2)
    return model.eval()


def perceptron(*widths):
    layers = [part for sizes in itertools.pairwise(widths) for part in (nn.Linear(*sizes), nn.ReLU())]
    for layer in layers[::2]:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*layers[:-1]).eval()


def batch(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(4, len(VOCABULARY), mask.shape) * mask, "attention_mask": mask}


def captured(model, example=None):
    return capture(copy.deepcopy(model), example or batch(8, 3, 5), [])[0]


def exported(original, network, folder, example=None):
    return OnnxExporter(original, example or batch(8, 3, 5), "logits").write(network, folder / "model.onnx")


def quantize_layers(network, batches, precision=INT8):
    """Round the convolutions and the large matrix products to integers, in place."""
    products = network.find(Layer).items()
    large = [path for path, it in products if isinstance(it, Convolution) or it.weight.numel() >= 4096]
    calibrate_network(network, batches, dict.fromkeys(large, precision))


def quantize_tables(network, bits, token_counts=None):
    for path, table in large_tables(network).items():
        network.set_submodule(path, quantized_embedding(table, bits, token_counts))


def layer_weights(file):
    """How many weights a file's layers multiply by, in float and in integers. Embedding tables don't count."""
    model = ir.load(file)
    counts = Counter()
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if any(word in node.op_type for word in ("MatMul", "Gemm", "Conv")):
            weights = (value.const_value for value in node.inputs if value is not None and value.const_value)
            is_float = node.op_type in ("MatMul", "Gemm", "Conv")
            counts[is_float] += max((weight.size for weight in weights), default=0)
    return counts[True], counts[False]


def run_file(path, inputs):
    return torch.from_numpy(Session(path)({name: value.numpy() for name, value in inputs.items()}))
