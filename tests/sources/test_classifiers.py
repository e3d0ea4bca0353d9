"""Classifiers, scorers, taggers and answerers, against transformers."""

import models
import numpy as np
import peft
import pytest
import torch
import transformers
from sources import SMALL, TEXTS, change, opened, saved, small
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import Unigram
from torch import nn

import paring
from paring.serve.encoders import open_encoder
from paring.serve.windows import Windows


def piped(model, tokenizer=None, texts=TEXTS, **settings):
    classify = transformers.pipeline("text-classification", model, tokenizer=tokenizer or models.tokenizer())
    return [classify(text, truncation=True, max_length=40, **settings) for text in texts]


def assert_as_piped(ours, model, tokenizer=None):
    columns, theirs = ours.task.columns(ours.outputs()), [row[0] for row in piped(model, tokenizer)]
    np.testing.assert_allclose(columns["score"], [row["score"] for row in theirs], atol=1e-5)
    if "label" in columns:
        assert list(columns["label"]) == [row["label"] for row in theirs]


@pytest.mark.parametrize("problem_type", [None, "regression"])
def test_one_output_goes_through_a_sigmoid_unless_it_is_a_regression(tmp_path, problem_type):
    model = small("BertForSequenceClassification", num_labels=1, problem_type=problem_type)
    assert_as_piped(opened(saved(tmp_path, model)), model)


def test_an_output_folder_scores_through_the_sigmoid_and_still_gives_logits(tmp_path):
    model = small("BertForSequenceClassification", num_labels=1)
    options = {"weight_bits": 8, "activation_bits": None, "effort": "none", "max_drop": 100}
    served = paring.load(
        paring.quantize(saved(tmp_path, model), models.reviews(120)[0], **options).save(tmp_path / "out")
    )
    np.testing.assert_allclose(served.predict(TEXTS), [row[0]["score"] for row in piped(model)], atol=0.005)
    np.testing.assert_allclose(served.outputs(TEXTS), logits_of(model), atol=0.02)


def test_a_subclass_keeps_its_labels_and_is_multi_label():
    class Own(transformers.BertForSequenceClassification):
        pass

    names = {0: "red", 1: "green", 2: "blue"}
    model = models.stirred(
        Own(transformers.BertConfig(**SMALL, id2label=names, problem_type="multi_label_classification"))
    )
    model.classifier.bias.data = torch.tensor([2.0, -2.0, 1.0])
    ours = opened(model, tokenizer=models.tokenizer())
    wanted = [[entry["label"] for entry in row if entry["score"] > 0.5] for row in piped(model, top_k=None)]
    assert list(ours.predict()) == wanted == [["red", "blue"]] * len(TEXTS)


def test_classes_numbered_from_one(tmp_path):
    model = small("BertForSequenceClassification", id2label={0: "a", 1: "b", 2: "c"})
    change(saved(tmp_path, model) / "config.json", id2label={"1": "a", "2": "b", "3": "c"})
    assert_as_piped(opened(tmp_path), model)


def test_xlnet_has_no_length_limit_and_is_padded_on_the_left(tmp_path):
    config = transformers.XLNetConfig(vocab_size=len(models.VOCABULARY), d_model=16, n_layer=1, n_head=2, d_inner=32)
    model = models.stirred(transformers.XLNetForSequenceClassification(config))
    assert opened(saved(tmp_path, model)).encoder.inputs.max_length == 512
    assert_as_piped(opened(tmp_path, max_length=40), model)


@pytest.mark.parametrize("architecture", ["Bert", "GPT2", "FNet"])
def test_a_rows_answer_does_not_hang_on_its_batch(architecture):
    class Masked(nn.Module):
        """FNet mixes in the padding too, whichever side it is on."""

        def __init__(self, model):
            super().__init__()
            self.model, self.config = model, model.config

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids)

    model, tokenizer = small(f"{architecture}ForSequenceClassification"), models.tokenizer()
    tokenizer.padding_side = "left"
    ours = opened(Masked(model) if architecture == "FNet" else model, tokenizer=tokenizer, max_length=40)
    alone = [model(**tokenizer(text, truncation=True, max_length=40, return_tensors="pt")).logits for text in TEXTS]
    np.testing.assert_allclose(ours.outputs(), torch.cat(alone).detach(), atol=1e-5)


def test_the_tokenizers_settings_are_applied_and_saved(tmp_path):
    tokenizer, texts = models.tokenizer(), [*TEXTS, "good1 [SEP] bad1"]
    tokenizer.truncation_side, tokenizer.split_special_tokens = "left", True
    ours = opened(small("BertForSequenceClassification"), texts, tokenizer=tokenizer)
    ours.source.save_companions(tmp_path, ours.encoder)
    wanted = tokenizer(texts, padding=True, truncation=True, max_length=40).input_ids
    served = open_encoder(tmp_path, ours.encoder.inputs)
    assert served(ours.rows).feed(range(5))["input_ids"].tolist() == wanted
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, truncation=True).input_ids == wanted
    )


def test_a_head_that_transformers_would_drop_is_refused(tmp_path):
    model = small("BertForTokenClassification")
    model.crf = nn.Linear(2, 2)
    change(saved(tmp_path, model) / "config.json", architectures=["BertCrfForTokenClassification"])
    with pytest.raises(paring.InputError, match=r"weights for crf\.bias"):
        opened(tmp_path)


def adapted(base_folder, **settings):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(base_folder, **settings)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=64, init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    model.base_model.model.classifier.modules_to_save.default.weight.data.normal_()
    return model


def logits_of(model):
    batch = models.tokenizer()(TEXTS, padding=True, truncation=True, max_length=40, return_tensors="pt")
    return model(**batch).logits.detach()


@pytest.mark.parametrize("place", ["beside its base", "alone", "in memory", "attached"])
def test_an_adapter_is_merged(tmp_path, place):
    base = saved(tmp_path / "base", small("BertForSequenceClassification"))
    model, folder = adapted(base), base if place == "beside its base" else tmp_path / "adapter"
    model.save_pretrained(folder)
    given = model if place == "in memory" else folder
    if place == "attached":
        given = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    ours = opened(given, tokenizer=models.tokenizer() if place == "attached" else None)
    np.testing.assert_allclose(ours.outputs(), logits_of(model), atol=1e-4)
    assert not [name for name in ours.source.module.state_dict() if "lora" in name or "modules_to_save" in name]


def test_an_adapter_brings_its_own_head_to_a_base_without_one(tmp_path):
    model = adapted(saved(tmp_path / "base", small("BertForPreTraining")), num_labels=5)
    model.save_pretrained(tmp_path / "adapter")
    np.testing.assert_allclose(opened(tmp_path / "adapter").outputs(), logits_of(model), atol=1e-4)


def test_an_adapter_whose_weights_would_be_left_out_is_refused(tmp_path):
    adapted(saved(tmp_path / "base", small("BertForSequenceClassification"))).save_pretrained(tmp_path / "adapter")
    change(tmp_path / "adapter/adapter_config.json", target_modules=["query"])
    with pytest.raises(paring.InputError, match=r"adapter has weights for .*value"):
        opened(tmp_path / "adapter")


def test_the_check_finds_a_branch_on_long_texts():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(len(models.VOCABULARY), 4)

        def forward(self, input_ids, attention_mask):
            summed = (self.words(input_ids) * attention_mask[..., None]).sum(1)
            return -summed if input_ids.shape[1] > 700 else summed

    opened(Branching(), tokenizer=models.tokenizer(), max_length=700).captured()
    with pytest.raises(paring.InputError, match=r"on a text of 900 tokens: .* --max-length"):
        opened(Branching(), tokenizer=models.tokenizer(), max_length=900).captured()


def test_the_check_finds_a_final_answer_that_is_not_the_pipelines(tmp_path, monkeypatch):
    monkeypatch.setattr("paring.sources.pretrained.task_of", lambda *_: ("scoring", False))
    with pytest.raises(paring.InputError, match=r"pipeline gives .* its score is"):
        opened(saved(tmp_path, small("BertForSequenceClassification", num_labels=1))).captured()


def by_token(model, outputs):
    """The model, made to give each token the outputs listed for it, and the first ones to any other."""
    table = torch.tensor(outputs[None]).repeat(model.config.vocab_size, 1)
    for token, values in outputs.items():
        if token is not None:
            table[token] = torch.tensor(values)
    seen = {}
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.update(ids=ids[0]))
    head = getattr(model, "classifier", None) or model.qa_outputs
    head.register_forward_hook(lambda *_: table[seen["ids"]])
    return model


def test_tags_without_prefixes_are_joined_as_the_pipeline_joins_them():
    model = small("BertForTokenClassification", id2label={0: "O", 1: "GOOD", 2: "BAD"})
    by_token(model, {None: [9.0, 0, 0], 4: [0, 9.0, 0], 5: [0, 9.0, 0], 12: [0, 0, 9.0]})
    text = "word1 good0 good1 bad0 word2 good0"
    theirs = transformers.pipeline("ner", model, tokenizer=models.tokenizer(), aggregation_strategy="simple")(text)
    ours = opened(model, [text], tokenizer=models.tokenizer()).predict()[0]
    assert [entity["text"] for entity in ours] == ["good0 good1", "bad0", "good0"]
    assert [(entity["label"], entity["start"], entity["end"]) for entity in ours] == [
        (entity["entity_group"], entity["start"], entity["end"]) for entity in theirs
    ]


def chinese_tokenizer():
    pieces = ["<pad>", "<unk>", "▁", "北", "京", "我", "在", "工作", "。"]
    backend = Tokenizer(Unigram([(piece, -1.0) for piece in pieces], unk_id=1))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>")


def test_chinese_with_sentencepiece_is_tagged_by_token_in_windows_too():
    model = small("BertForTokenClassification", id2label={0: "O", 1: "B-LOC", 2: "I-LOC"})
    by_token(model, {None: [9.0, 0, 0], 3: [0, 9.0, 0], 4: [0, 0, 9.0]})
    texts = ["我在北京工作。", "北京。", "我在北京工作。" * 20]
    ours = opened(model, texts, tokenizer=chinese_tokenizer())

    def run(rows):
        ours.rows = rows
        return ours.outputs()

    found = ours.task.predict(Windows(ours.encoder).answer(ours.rows, ours.task, run))
    assert [[entity["text"] for entity in row] for row in found] == [["北京"], ["北京"], ["北京"] * 20]
    theirs = transformers.pipeline("ner", model, tokenizer=chinese_tokenizer(), aggregation_strategy="simple")(texts[0])
    assert [(found[0][0]["start"], found[0][0]["end"])] == [(entity["start"], entity["end"]) for entity in theirs]


def test_an_answerer_abstains_where_it_points_at_the_first_token():
    model = by_token(small("BertForQuestionAnswering"), {None: [0.0, 0.0], 2: [5.0, 5.0], 4: [9.0, 9.0]})
    long = " ".join(models.FILLER[:100])
    ours = opened(
        model, ["word1"] * 4, ["bad1 good0", "bad1 bad2", f"{long} good0", long], tokenizer=models.tokenizer()
    )

    def run(rows):
        ours.rows = rows
        return ours.outputs()

    found = ours.task.predict(Windows(ours.encoder).answer(ours.rows, ours.task, run))
    assert [row["answer"] for row in found] == ["good0", "", "good0", ""]
