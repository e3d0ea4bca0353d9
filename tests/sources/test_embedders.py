"""sentence-transformers' models, against that library."""

import io
import json

import models
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sources import TEXTS, change, opened, saved, small

import paring

PROMPTS = {"query": "good1 good2 ", "document": "bad1 "}


def embedder(folder, *after, pooling="mean", include_prompt=True, tokenizer=None, **settings):
    encoder = modules.Transformer(str(saved(folder / "encoder", small("BertModel"), tokenizer)))
    steps = [encoder, modules.Pooling(16, pooling, include_prompt), *after]
    SentenceTransformer(modules=steps, **settings).save(str(folder / "model"), create_model_card=False)
    return folder / "model"


def their_embeddings(folder, texts=TEXTS, **settings):
    return SentenceTransformer(str(folder), local_files_only=True).encode(texts, batch_size=1, **settings)


@pytest.mark.parametrize("pooling", [*modules.Pooling.POOLING_MODES, ("max", "cls")])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_each_pooling_with_a_default_prompt_and_left_padding(tmp_path, pooling, include_prompt):
    settings = {"prompts": PROMPTS, "default_prompt_name": "query"}
    folder = embedder(tmp_path, pooling=pooling, include_prompt=include_prompt, **settings)
    change(folder / "tokenizer_config.json", padding_side="left")
    np.testing.assert_allclose(opened(folder).predict(), their_embeddings(folder), atol=1e-5)


def test_residual_dense_layers_and_a_truncated_vector(tmp_path):
    dense = [modules.Dense(16, 16, use_residual=True), modules.Dense(16, 12, False, None, use_residual=True)]
    folder = embedder(tmp_path, *dense, modules.Dropout(), modules.Normalize(), truncate_dim=5)
    np.testing.assert_allclose(opened(folder).predict(), their_embeddings(folder), atol=1e-5)


@pytest.mark.parametrize(("name", "length"), [("sentence_bert_config.json", 30), ("sentence_roberta_config.json", 8)])
def test_the_length_in_the_models_settings_outranks_the_tokenizers(tmp_path, name, length):
    folder = embedder(tmp_path)
    change(folder / "tokenizer_config.json", model_max_length=16)
    change((folder / "sentence_bert_config.json").rename(folder / name), max_seq_length=length)
    np.testing.assert_allclose(opened(folder).predict(), their_embeddings(folder), atol=1e-5)


def test_lower_casing_is_in_the_saved_tokenizer(tmp_path):
    cased = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(models.VOCABULARY)}, do_lower_case=False)
    folder = embedder(tmp_path, tokenizer=cased)
    change(folder / "sentence_bert_config.json", do_lower_case=True)
    model = opened(folder, ["GOOD1 Bad2", "word1", "WORD3"])
    np.testing.assert_allclose(model.predict(), their_embeddings(folder, ["GOOD1 Bad2", "word1", "WORD3"]), atol=1e-5)
    model.source.save_companions(tmp_path / "out", model.encoder)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("GOOD1").input_ids == [2, 5, 3]


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        ("config_sentence_transformers.json", {"query_prefix": "[Q] "}),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"add_special_tokens": False}}}),
        ("1_Pooling/config.json", {"skip_last": True}),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}),
    ],
)
def test_an_unknown_setting_is_refused(tmp_path, file, setting):
    folder = embedder(tmp_path, modules.Dense(16, 8))
    change(folder / file, **setting)
    with pytest.raises(paring.InputError, match=f"{file} sets {next(iter(setting))}"):
        opened(folder)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda steps: [steps[0], steps[2]], "no Pooling module"),
        (lambda steps: [steps[0], steps[2], steps[1]], "in that order"),
        (lambda steps: [*steps[:2], steps[2] | {"type": "pylate.models.Dense"}], "code of its own"),
    ],
)
def test_a_model_without_pooling_or_with_an_unknown_module_is_refused(tmp_path, edit, message):
    file = embedder(tmp_path, modules.Dense(16, 8)) / "modules.json"
    file.write_text(json.dumps(edit(json.loads(file.read_text()))))
    for task in (None, "embedding"):
        with pytest.raises(paring.InputError, match=message):
            opened(file.parent, task=task)


@pytest.mark.parametrize("activation", [torch.nn.Sigmoid(), torch.nn.Identity()])
def test_a_cross_encoder_gives_its_own_scores(tmp_path, activation):
    base = saved(tmp_path / "base", small("BertForSequenceClassification", num_labels=1))
    theirs = CrossEncoder(str(base), activation_fn=activation, prompts=PROMPTS, default_prompt_name="query")
    theirs.save(str(tmp_path / "model"), create_model_card=False)
    model = opened(tmp_path / "model", TEXTS[::-1], TEXTS)
    np.testing.assert_allclose(model.predict(), theirs.predict(list(zip(TEXTS[::-1], TEXTS, strict=True))), atol=1e-5)


def test_the_check_stops_a_run_that_has_lost_the_default_prompt(tmp_path, monkeypatch):
    folder = embedder(tmp_path, prompts=PROMPTS, default_prompt_name="query")
    monkeypatch.setattr("paring.sources.source.saved_prompt", lambda *_: paring.serve.encoding.SavedPrompt("", 0))
    with pytest.raises(paring.InputError, match="doesn't reproduce what sentence-transformers gives"):
        opened(folder).captured()


def test_an_output_folder_has_the_saved_prompts(tmp_path, command):
    folder = embedder(tmp_path, include_prompt=False, prompts=PROMPTS, default_prompt_name="document")
    options = {"weight_bits": 8, "activation_bits": None, "effort": "none", "max_drop": 100}
    out = paring.quantize(folder, models.reviews(120)[0], **options).save(tmp_path / "out")
    model, queries = paring.load(out), their_embeddings(folder, prompt_name="query")
    np.testing.assert_allclose(model.predict(TEXTS, prompt="query"), queries, atol=0.03)
    np.testing.assert_allclose(model.predict(TEXTS), their_embeddings(folder), atol=0.03)
    assert np.abs(model.predict(TEXTS) - queries).max() > 0.1
    pd.DataFrame({"text": TEXTS}).to_csv(tmp_path / "texts.csv", index=False)
    printed = command("predict", out, "--data", tmp_path / "texts.csv", "--prompt", "query")[1]
    np.testing.assert_allclose(pd.read_csv(io.StringIO(printed)), queries, atol=0.03)
    with pytest.raises(paring.InputError, match=r"saved prompts \(.*query.*\); got 'title'"):
        model.predict(TEXTS, prompt="title")
