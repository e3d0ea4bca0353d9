"""The tasks that answer with places in the text: tokens and answers."""

import io
import json
import random

import models
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import transformers

import paring
from paring.data.rows import text_rows
from paring.serve.encoding import TextEncoder, TextInputs
from paring.tasks.tokens import Tokens, entities

TAGS = ["O", "B-GOOD", "B-BAD"]


def tag(word):
    return 1 if word in models.GOOD else 2 if word in models.BAD else 0


def saved(model, batches, folder):
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for batch in batches:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    return folder


def questions(count, seed):
    """The answer is the one good word."""
    chance, rows = random.Random(seed), []
    for _ in range(count):
        words = [*chance.choices(models.FILLER[:200], k=chance.randint(4, 30)), chance.choice(models.GOOD)]
        context = " ".join(chance.sample(words, len(words)))
        rows.append({"Question": "word1 good0", "Context": context, "answers": {"text": [words[-1]]}})
    return pd.DataFrame(rows)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    def batch(seed):
        inputs = models.tokenizer()(models.reviews(32, seed)[0], padding=True, return_tensors="pt")
        return {**inputs, "labels": torch.tensor(list(map(tag, models.VOCABULARY)))[inputs.input_ids]}

    torch.manual_seed(0)
    model = transformers.BertForTokenClassification(
        transformers.BertConfig(**models.BERT_SIZES, id2label=dict(enumerate(TAGS)))
    )
    original = saved(model, map(batch, range(100, 160)), tmp_path_factory.mktemp("tagger"))
    return original, paring.compress(original, models.reviews(600)[0], time="1s", max_drop=5)


@pytest.fixture(scope="module")
def answerer(tmp_path_factory):
    def batch(seed):
        rows = questions(32, seed)
        inputs = models.tokenizer()(list(rows.Question), list(rows.Context), padding=True, return_tensors="pt")
        places = ((inputs.input_ids >= 4) & (inputs.input_ids < 12) & (inputs.token_type_ids == 1)).long().argmax(1)
        return {**inputs, "start_positions": places, "end_positions": places}

    torch.manual_seed(0)
    model = transformers.BertForQuestionAnswering(transformers.BertConfig(**models.BERT_SIZES))
    return saved(model, map(batch, range(100, 160)), tmp_path_factory.mktemp("answerer"))


@pytest.mark.parametrize(
    ("tags", "found"),
    [
        ("B-X I-X O I-X B-X I-Y", [(0, 1, "X"), (3, 3, "X"), (4, 4, "X"), (5, 5, "Y")]),
        ("S-X B-X E-X I-X", [(0, 0, "X"), (1, 2, "X"), (3, 3, "X")]),
        ("NOUN NOUN SYM", [(0, 1, "NOUN"), (2, 2, "SYM")]),
    ],
)
def test_tags_become_entities(tags, found):
    assert entities(tags.split()) == found


def test_a_tagger_finds_each_entity_in_its_place_even_past_its_length(tagger, tmp_path, command):
    assert (tagger[1].report.task, tagger[1].report.quality.metric) == ("tokens", "entity-agreement")
    folder = tagger[1].save(tmp_path / "o")
    long = " ".join(models.reviews(30, seed=5)[0])
    short, empty, found = paring.load(folder).predict(["word1  GOOD2 word3", "", long])
    assert [(it["text"], it["label"], it["start"], it["end"]) for it in short] == [("GOOD2", "GOOD", 7, 12)]
    assert empty == []
    assert [long[it["start"] : it["end"]] for it in found] == [word for word in long.split() if tag(word)]
    (tmp_path / "t.txt").write_text("bad1 word2\n")
    table = pd.read_csv(io.StringIO(command("predict", folder, "--data", tmp_path / "t.txt")[1]))
    assert [it["label"] for it in json.loads(table.entities[0])] == ["BAD"]
    inputs = models.tokenizer()(["word1 good2"], return_tensors="pt")
    assert paring.load_torch(folder)(**inputs)[0, 1:3].argmax(1).tolist() == [0, 1]


def test_labelled_words_are_judged_by_entity_f1_and_a_miscounted_row_is_named(tagger, tmp_path):
    folder, words = tagger[1].save(tmp_path / "o"), [text.split() for text in models.reviews(40, seed=6)[0]]
    tags = [[TAGS[tag(word) % 2] for word in row] for row in words]  # the bad ones go unlabelled
    pd.DataFrame({"tokens": words, "ner_tags": tags}).to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    good, bad = (sum(tag(word) == kind for row in words for word in row) for kind in (1, 2))
    evaluation = paring.evaluate(folder, tmp_path / "t.jsonl")
    assert (evaluation.metric, evaluation.score) == ("entity-f1", pytest.approx(200 * good / (2 * good + bad)))
    with pytest.raises(paring.InputError, match="has 2 words and 1 tags"):
        paring.evaluate(folder, pd.DataFrame({"text": ["word1 good1"] * 2, "tags": ["O"] * 2}))


def test_an_answerer_is_cut_and_finds_answers_in_contexts_past_its_length(answerer, tmp_path, monkeypatch):
    monkeypatch.setattr("paring.pruning.as_asked.FEWEST_STEPS", 60)
    result = paring.distill(answerer, questions(500, 1), keep=0.5)
    assert (result.report.task, result.report.quality.metric) == ("answers", "f1")
    assert result.report.quality.compressed > 95
    folder = result.save(tmp_path / "o")
    context = " ".join([*models.FILLER[:150], "good5", *models.FILLER[150:170]])
    (found,) = paring.load(folder).predict({"question": "word1 good0", "context": context})
    assert found["answer"] == context[found["start"] : found["end"]] == "good5"
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    assert [it.name for it in session.get_outputs()] == ["start_logits", "end_logits"]
    inputs = models.tokenizer()(["word1"], ["word2 good3"], return_tensors="pt")
    ends = session.run(None, {name: it.numpy() for name, it in inputs.items()})[1]
    np.testing.assert_allclose(ends, paring.load_torch(folder)(**inputs)["end_logits"].detach(), atol=1e-3)
    assert paring.quantize(folder, questions(200, 2), weight_bits=8, effort="none").report.quality.compressed > 95


def test_a_words_tag_is_the_target_of_its_first_token_and_tags_that_do_not_line_up_are_left_out():
    texts = ["good1, word2 bad3", "word1", "word1 word2"]
    inputs = TextInputs(["input_ids", "attention_mask"], 40, pad_id=0, pad_left=False, pairs=False, places=True)
    feed = TextEncoder(models.tokenizer().backend_tokenizer, inputs)(text_rows(texts)).feed([0, 1, 2])
    task = Tokens(tuple(TAGS))
    targets = task.targets(task.read_labels(["B-GOOD O B-BAD", "O", "O"], ""), lambda: feed)
    assert targets.tolist() == [[-1, 1, -1, 0, 2, -1], [-1, 0, -1, -1, -1, -1], [-1] * 6]
    logits, targets = torch.randn(3, 6, 3), torch.from_numpy(targets)
    expected = torch.nn.functional.cross_entropy(logits.mT, targets, ignore_index=-1)
    torch.testing.assert_close(task.label_loss(logits, targets), expected)
