import io
import json
import shutil
import subprocess
import sys

import models
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
import transformers

import paring
from paring.data.rows import text_rows
from paring.serve.generation import Sampling
from paring.serve.prompts import in_pieces

PROMPT = "word5 word6 good1 word7"


@pytest.fixture(scope="module")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("\n".join(models.reviews(600)[0]))
    return path


@pytest.fixture(scope="module", params=[("llama", 8, "float", "none"), ("gpt2", 3, 8, "low")], ids=lambda it: it[0])
def made(request, text_file, tmp_path_factory):
    torch.manual_seed(0)
    family, weight_bits, activation_bits, effort = request.param
    model, folder = models.language_model(family), tmp_path_factory.mktemp(family)
    model.save_pretrained(folder / "source")
    models.language_tokenizer().save_pretrained(folder / "source")
    options = {"weight_bits": weight_bits, "activation_bits": activation_bits, "effort": effort}
    result = paring.quantize(
        folder / "source", text_file, models.reviews(60, 5)[0], max_length=24, time="2m", **options
    )
    return model, result, result.save(folder / "out")


def ids_of(text):
    return torch.tensor([[models.VOCABULARY.index(word) for word in text.split()]])


def run(session, ids, mask, past=None):
    caches = session.get_inputs()[2:]
    past = past or [np.zeros((len(ids), it.shape[1], 0, it.shape[3]), np.float32) for it in caches]
    feed = {"input_ids": np.array(ids), "attention_mask": np.array(mask)}
    logits, *present = session.run(None, feed | {it.name: value for it, value in zip(caches, past, strict=True)})
    return logits, present


def test_the_file_has_optimums_cache_names_and_its_cache_and_padding_change_no_answer(made):
    session = onnxruntime.InferenceSession(made[2] / "model.onnx")
    names = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    assert [it.name for it in session.get_inputs()] == [
        "input_ids",
        "attention_mask",
        *(f"past_key_values.{it}" for it in names),
    ]
    assert [it.name for it in session.get_outputs()] == ["logits", *(f"present.{it}" for it in names)]
    whole, _ = run(session, [[30, 31, 32, 33]], [[1] * 4])
    _, past = run(session, [[0, 0, 30, 31, 32], [9, 8, 7, 6, 5]], [[0, 0, 1, 1, 1], [1] * 5])
    step, _ = run(session, [[33], [4]], [[0, 0, 1, 1, 1, 1], [1] * 6], past)
    np.testing.assert_allclose(step[0, 0], whole[0, 3], atol=0.03)
    simulated = made[1].model(torch.tensor([[30, 31, 32, 33]]), torch.ones(1, 4, dtype=torch.long))
    np.testing.assert_allclose(whole, simulated, atol=0.03)


def test_the_originals_perplexity_is_that_of_transformers(made):
    model, result, _ = made
    ids = ids_of(" ".join(models.reviews(60, 5)[0]))[0]
    passages = ids[: len(ids) // 24 * 24].view(-1, 24)
    quality = result.report.quality
    assert quality.original == pytest.approx(model(passages, labels=passages).loss.exp().item(), rel=1e-4)
    assert quality.drop == pytest.approx(100 * (quality.compressed / quality.original - 1))
    assert abs(quality.drop) < 10


def test_tied_weights_are_stored_once(made):
    sizes = [len(tensor.raw_data) for tensor in onnx.load(made[2] / "model.onnx").graph.initializer]
    assert sizes.count(len(models.VOCABULARY) * 64) == 1
    assert max(sizes) < len(models.VOCABULARY) * 64 * 2


def test_generating_follows_the_likeliest_token_of_the_reopened_model_and_streams_the_same_text(made):
    predictor, network, ids = paring.load(made[2]), paring.load_torch(made[2]), ids_of(PROMPT)
    pieces = list(predictor.generate(PROMPT, max_new_tokens=6, stream=True))
    assert len(pieces) == 6
    assert "".join(pieces) == predictor.generate(PROMPT, max_new_tokens=6)
    whole = ids_of(PROMPT + "".join(pieces))
    logits = network(input_ids=whole, attention_mask=torch.ones_like(whole))[0, ids.shape[1] - 1 : -1]
    assert (logits.amax(1) - logits.gather(1, whole[:, ids.shape[1] :].T)[:, 0]).max() < 0.03


def test_a_chat_goes_through_the_models_own_template(made):
    messages = [{"role": "user", "content": "word1 {{ 7 * 7 }}"}, {"role": "assistant", "content": "word2"}]
    text = transformers.AutoTokenizer.from_pretrained(made[2]).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    predictor = paring.load(made[2])
    assert predictor.generate(messages, max_new_tokens=5) == predictor.generate(text, max_new_tokens=5) != ""


def test_generating_ends_at_a_stop_token_and_at_the_end_of_the_context(made, tmp_path):
    predictor = paring.load(made[2])
    assert len(predictor.generate("word1 " * 297, max_new_tokens=50).split()) == 3
    with pytest.raises(paring.InputError, match="this one has 300"):
        predictor.generate("word1 " * 300)
    manifest = json.loads((shutil.copytree(made[2], tmp_path / "o") / "paring.json").read_text())
    assert manifest["inputs"]["stop_ids"] == [3]
    manifest["inputs"]["stop_ids"] = [int(predictor.outputs(PROMPT).argmax())]
    (tmp_path / "o/paring.json").write_text(json.dumps(manifest))
    assert paring.load(tmp_path / "o").generate(PROMPT) == ""


def test_the_commands_predict_and_evaluate_and_serving_imports_no_torch(made, command, tmp_path):
    (tmp_path / "prompts.txt").write_text(PROMPT)
    (tmp_path / "text.txt").write_text("\n".join(models.reviews(60, 5)[0]))
    printed = pd.read_csv(io.StringIO(command("predict", made[2], "--data", tmp_path / "prompts.txt")[1]))
    evaluation = json.loads(command("evaluate", made[2], "--data", tmp_path / "text.txt", "--json")[1])
    assert evaluation["score"] == pytest.approx(made[1].report.quality.compressed)
    script = (
        "import sys, paring; print(paring.load(sys.argv[1]).generate(sys.argv[2])); assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script, made[2], PROMPT], capture_output=True, text=True, check=True)
    assert list(printed.text) == [done.stdout.rstrip("\n")]


def test_sampling_follows_the_probabilities_within_top_p():
    logits, generator = np.log(np.array([0.1, 0.6, 0.3], np.float32)), np.random.default_rng(0)
    for top_p, expected in ((1, [0.1, 0.6, 0.3]), (0.8, [0, 2 / 3, 1 / 3])):
        picks = [Sampling(temperature=1, top_p=top_p).pick(logits, generator) for _ in range(3000)]
        np.testing.assert_allclose(np.bincount(picks) / 3000, expected, atol=0.03)


def test_one_long_line_becomes_many_rows_and_loses_no_text():
    text = "word1 " * 2000
    pieces = in_pieces(text_rows([text])).inputs["text"]
    assert len(pieces) > 5
    assert "".join(pieces) == f"{text}\n"


def test_compress_gives_a_language_model_the_narrowest_weights_that_hold(text_file, later_is_faster):
    model, tokenizer = models.language_model("gpt2"), models.language_tokenizer()
    report = paring.compress(model, text_file, tokenizer=tokenizer, max_length=24, max_drop=30, time="1s").report
    names = [candidate.name for candidate in report.candidates]
    assert (names[0], names[-1]) == ("8-bit weights in groups", "4-bit weights in groups")
    assert "4-bit weights in groups, 75% of the blocks at 8" in names
    assert report.compressed.name == names[-1]
    sizes = [candidate.megabytes for candidate in report.candidates]
    assert sizes == sorted(set(sizes), reverse=True)


def test_a_portable_language_model_has_standard_operators_and_generates(text_file, later_is_faster, tmp_path):
    model, tokenizer = models.language_model("llama"), models.language_tokenizer()
    result = paring.compress(
        model, text_file, tokenizer=tokenizer, max_length=24, max_drop=30, time="1s", portable=True
    )
    folder = result.save(tmp_path / "o")
    assert result.report.compressed.name == "int8"
    assert {node.domain for node in onnx.load(folder / "model.onnx").graph.node} == {""}
    wanted, given = model(ids_of(PROMPT)).logits[0, -1].detach(), paring.load(folder).outputs(PROMPT)[0]
    assert np.corrcoef(wanted, given)[0, 1] > 0.98
    assert len(paring.load(folder).generate(PROMPT, max_new_tokens=4).split()) == 4


def test_a_distilled_language_model_has_a_smaller_cache_and_generates_as_it_does_in_torch(text_file, device, tmp_path):
    model, tokenizer = models.language_model("gpt2"), models.language_tokenizer()
    options = {"tokenizer": tokenizer, "max_length": 24, "device": str(device)}
    folder = paring.distill(model, text_file, keep=0.1, time="1s", **options).save(tmp_path / "o")
    assert sum(cache.shape[1] for cache in onnxruntime.InferenceSession(folder / "model.onnx").get_inputs()[2:]) < 16
    whole = ids_of(PROMPT + paring.load(folder).generate(PROMPT, max_new_tokens=5))
    logits = paring.load_torch(folder)(input_ids=whole, attention_mask=torch.ones_like(whole))[0, 3:-1]
    assert logits.argmax(1).tolist() == whole[0, 4:].tolist()
