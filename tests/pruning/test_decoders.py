"""Decoders and encoder-decoders have the encoders' residual block, so every kind of cut works on them."""

import models
import numpy as np
import pytest
import torch
import transformers

from paring.backends.onnx.exporter import OnnxExporter
from paring.ir.capture.program import recapture
from paring.ir.stack import Stack
from paring.passes.prices import cost_of
from paring.passes.pricing import weight_prices
from paring.pruning.importance import observe
from paring.pruning.momentum import drop, regrow
from paring.pruning.reserve import Reserve
from paring.pruning.width import prune_width
from paring.serve.prompts import cache_inputs, text_caches
from paring.serve.session import Session
from paring.sources.decoder import Decoder, EncoderDecoder
from paring.sources.edits import put_together, take_apart
from paring.tasks import Generation, Sequences
from paring.train.teacher import Teacher

SIZES = {"vocab_size": len(models.VOCABULARY), "hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = SIZES | {"intermediate_size": 160, "num_key_value_heads": 2, "head_dim": 24, "pad_token_id": 0}
BART = {"d_model": 96, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128}
FAMILIES = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**GATED)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES)),
    "gemma3": lambda: transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**GATED, sliding_window=6)),
    "t5": lambda: models.encoder_decoder(d_model=96, num_layers=2, num_heads=4, feed_forward_proj="gated-gelu"),
    "bart": lambda: transformers.BartForConditionalGeneration(
        transformers.BartConfig(vocab_size=SIZES["vocab_size"], **BART)
    ),
}


def pricing(network):
    return weight_prices(network, tables=False)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    torch.manual_seed(0)
    model = models.stirred(FAMILIES[request.param]())
    has_encoder = model.config.is_encoder_decoder
    model = EncoderDecoder(model) if has_encoder else Decoder(model)

    def step(length, past):
        cache = {name: torch.randn(3, heads, past, size) for name, (heads, size) in model.caches().items()}
        ids, mask = models.batch(*[length] * 3)["input_ids"], torch.ones(3, length + past).long()
        if has_encoder:
            return models.batch(11, 6, 9) | {"decoder_input_ids": ids, "decoder_attention_mask": mask} | cache
        return {"input_ids": ids, "attention_mask": mask} | cache

    example = step(5, 7)
    original = models.captured(model, example).requires_grad_()
    return (
        model,
        original,
        Sequences() if has_encoder else Generation(),
        step,
        OnnxExporter(original, example, "logits"),
    )


def assert_the_file_gives_the_same(network, exporter, inputs, folder):
    blank = {name: np.zeros((3, 1, 0, 1), np.float32) for name in text_caches(inputs)}
    given = Session(exporter.write(network, folder / "model.onnx")).all_outputs(
        {name: value.numpy() for name, value in inputs.items()} | blank
    )
    for own, wanted in zip(given, network.body(*inputs.values()), strict=True):
        np.testing.assert_allclose(own, wanted.detach(), atol=2e-3, rtol=1e-3)


@torch.no_grad()
def test_every_block_is_found_and_gives_the_models_logits_and_cache(family, tmp_path):
    model, original, task, step, exporter = family
    kinds = [[sublayer.kind for sublayer in stack.sublayers] for stack in original.find(Stack).values()]
    plain, crossing = ["self-attention", "feed-forward"] * 2, ["self-attention", "cross-attention", "feed-forward"] * 2
    assert kinds == ([plain, crossing] if isinstance(task, Sequences) else [plain])
    assert not any("not pruned" in note for note in original.untouched)
    for inputs in (step(1, 9), step(12, 0)):
        own = slice(1 + len(cache_inputs(inputs)))  # the text's keys and values mean nothing on its padding
        torch.testing.assert_close(original.body(*inputs.values())[own], model(**inputs)[own], atol=2e-3, rtol=1e-3)
        assert_the_file_gives_the_same(original, exporter, inputs, tmp_path)


def test_heads_neurons_layers_and_width_are_cut_and_the_result_exports_and_reopens(family, tmp_path):
    model, original, task, step, exporter = family
    network, batches, generator = original.copy(), [step(30, 0) for _ in range(4)], torch.Generator().manual_seed(0)
    for stack in network.find(Stack).values():
        prune_width(network, task, stack, 64, batches, generator)
    drop(network, Reserve.of(network), observe(network, task, batches, generator), pricing(network), 0.0)
    units = {(sublayer.attends, sublayer.units, sublayer.width) for sublayer, _ in network.sublayers()}
    assert units == {(True, 0, 64), (True, 1, 64), (False, 0, 64), (False, 16, 64)}
    inputs = step(2, 9)
    for name, (sublayer, _) in zip(
        [name for name in inputs if name.endswith("key")],
        [pair for pair in network.sublayers() if pair[0].attends and pair[0].mixer.side.past_key],
        strict=True,
    ):
        for part in (name, name.removesuffix("key") + "value"):
            inputs[part] = inputs[part][:, : sublayer.units]
    assert_the_file_gives_the_same(network, exporter, inputs, tmp_path)
    edits, tensors = take_apart(network)
    reopened = recapture(
        model, exporter.example, {*edits.units, *(word for name in tensors for word in name.split("."))}
    )
    put_together(reopened, edits, tensors, {})
    torch.testing.assert_close(reopened(**inputs), network(**inputs))


def test_dropped_units_regrow_and_hidden_states_are_distilled(family):
    _, original, task, step, _ = family
    network, batches = original.copy(), [step(30, 0) for _ in range(4)]
    teacher, budget = Teacher(original, task, batches), cost_of(original, pricing)
    teacher.attach(network)
    assert sum(sublayer.readout is not None for sublayer, _ in network.sublayers()) == 3
    statistics, prices = observe(network, task, batches, torch.Generator().manual_seed(0)), pricing(network)
    in_units = sum(price.per_unit * part.units for part, price in prices.items())
    reserve = drop(network, Reserve.of(network), statistics, prices, budget - 0.6 * in_units)
    before, shares = network.copy(), {sublayer.name: 1.0 for sublayer, _ in network.sublayers()}
    regrow(network, reserve, shares, pricing, budget - 0.3 * in_units, [teacher.label(batches[0])], teacher.loss)
    assert cost_of(before, pricing) < cost_of(network, pricing) <= budget - 0.3 * in_units
    torch.testing.assert_close(network(**batches[0]), before(**batches[0]), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_stream_that_is_one_channel_narrower_gives_nearly_the_same(family):
    _, original, task, step, _ = family
    network, batches, inputs = original.copy(), [step(30, 0) for _ in range(12)], step(30, 0)
    for stack in network.find(Stack).values():
        prune_width(network, task, stack, 95, batches, torch.Generator().manual_seed(0))
    wanted = original(**inputs)
    assert (network(**inputs) - wanted).norm() < 0.5 * (wanted - wanted.mean((0, 1))).norm()
