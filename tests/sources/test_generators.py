"""Language models and encoder-decoder ones, against transformers' `generate`."""

import models
import numpy as np
import pytest
import torch
import transformers
from sources import TEXTS, opened, saved, small

import paring
from paring.data.rows import text_rows
from paring.serve.chat import chat_prompt
from paring.serve.generation import Sampling, Writer
from paring.serve.prompts import in_pieces
from paring.serve.sequences import with_answers
from paring.sources.generating import read_rules
from paring.sources.parity.generated import NetworkSession
from paring.tasks.task import model_inputs


def llama(**settings):
    sizes = {"num_key_value_heads": 2, "bos_token_id": 2, "eos_token_id": 3, "max_position_embeddings": 800}
    return small(settings.pop("architecture", "LlamaForCausalLM"), **sizes | settings)


def their_text(model, tokenizer, text, **settings):
    ids = tokenizer(text, return_tensors="pt").input_ids
    written = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0]
    return tokenizer.decode(written[0 if model.config.is_encoder_decoder else ids.shape[1] :], skip_special_tokens=True)


@torch.no_grad()
def our_text(ours, network, text, new_tokens):
    writer = Writer(None, NetworkSession(network), ours.encoder)
    return "".join(writer.write(writer.tokens(text), Sampling(max_new_tokens=new_tokens))).strip()


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 2, "min_length": 12},
        {"suppress_tokens": [4, 5], "begin_suppress_tokens": [6, 7], "min_new_tokens": 5},
        {"bad_words_ids": [[3], [4], [5, 6], [1, 1, 1]], "forced_eos_token_id": 3},
    ],
)
def test_generation_settings_change_the_logits_as_in_transformers(settings):
    model, prompt = llama(vocab_size=8), [1, 5, 1, 1]
    model.generation_config.update(**settings)
    wanted = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
    theirs = model.generate(torch.tensor([prompt]), max_new_tokens=10, **wanted)
    rules, written = read_rules(model.generation_config), theirs.sequences[0, 4:].tolist()
    ours = [
        rules.apply(logits[0].numpy(), prompt, prompt, written[:step], 10) for step, logits in enumerate(theirs.logits)
    ]
    np.testing.assert_allclose(ours, torch.cat(theirs.scores), rtol=1e-6)
    assert not np.allclose(ours, torch.cat(theirs.logits))


def test_a_translator_writes_its_forced_language_and_reads_its_whole_length(tmp_path):
    sizes = {"d_model": 16, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 1}
    tokens = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 3}
    config = transformers.BartConfig(vocab_size=len(models.VOCABULARY), init_std=0.5, **sizes, **tokens)
    model, tokenizer = transformers.BartForConditionalGeneration(config).eval(), models.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["word1000"]})
    language = tokenizer.convert_tokens_to_ids("word1000")
    model.generation_config.update(forced_bos_token_id=language, no_repeat_ngram_size=2, num_beams=4)
    texts = [TEXTS[0], " ".join(models.FILLER[:900])]
    ours = opened(saved(tmp_path, model, tokenizer), texts)
    network = ours.captured()
    assert network.untouched[-1] == "These generation settings of the original aren't applied: num_beams=4."
    wanted = [their_text(model, tokenizer, text, max_new_tokens=8, num_beams=1) for text in texts]
    with torch.no_grad():
        assert list(ours.encoder.answers(NetworkSession(network), ours.rows, 8)) == wanted
    assert [our_text(ours, network, text, 8) for text in texts] == wanted
    led = ours.encoder(with_answers(ours.rows, wanted)).feed([0])
    assert model_inputs(led)["decoder_input_ids"][0, :2].tolist() == [3, language]


LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 600, "factor": 2.0, "rope_theta": 100.0}
LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4}


@pytest.mark.parametrize(
    "settings",
    [
        {"architecture": "Phi3ForCausalLM", "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 600},
        {"architecture": "MistralForCausalLM", "sliding_window": 600},
    ],
    ids=["longrope", "window"],
)
def test_a_long_text_is_continued_as_the_original_does(settings):
    model, tokenizer = llama(initializer_range=0.5, **settings), models.language_tokenizer()
    ours = opened(model, tokenizer=tokenizer)
    network = ours.captured()
    for length in (597, 700):
        text = " ".join(models.FILLER[:length])
        assert our_text(ours, network, text, 8) == their_text(model, tokenizer, text, max_new_tokens=8)


def test_the_check_finds_positions_that_change_past_a_switch(monkeypatch):
    monkeypatch.setattr("paring.sources.decoder.replace_long_rope", lambda model: None)
    ours = opened(llama(initializer_range=0.5, rope_parameters=LONG_ROPE), tokenizer=models.language_tokenizer())
    with pytest.raises(paring.InputError, match="on a text of 796 tokens: the outputs differ"):
        ours.captured()


def test_a_chat_template_with_generation_blocks_and_no_bos_token(tmp_path):
    tokenizer = models.language_tokenizer()
    tokenizer.init_kwargs["bos_token"] = None
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{{ eos_token }}"
        "{% endfor %}"
    )
    tokenizer.save_pretrained(tmp_path)
    messages = [{"role": "user", "content": "word1"}]
    assert chat_prompt(tmp_path, messages) == tokenizer.apply_chat_template(messages, tokenize=False) == "word1[SEP]"


def test_a_long_text_is_sampled_from_start_to_end(monkeypatch):
    monkeypatch.setattr("paring.serve.prompts.MOST_CHARACTERS", 200_000)
    encoder = opened(llama(), tokenizer=models.language_tokenizer()).encoder
    passages = encoder.passages(in_pieces(text_rows(["good1 " * 100_000, "bad1 " * 120_000])))
    text = "".join(passages.inputs["text"])
    assert len(text) < 250_000
    assert 0.15 < text.count("bad1") / len(text.split()) < 0.85
