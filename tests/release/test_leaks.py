"""Nothing of the user's rows or machine is in an output folder."""

from pathlib import Path

import leaks
import models
import pandas as pd
import pytest
import torch
from torch import nn

import paring

FOUR_BITS = {"weight_bits": 4, "effort": "none", "time": "1s"}


@pytest.fixture
def reviews(tmp_path):
    texts = leaks.marked(models.reviews(400)[0])
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "reviews.csv", index=False)
    return tmp_path / "reviews.csv"


@pytest.mark.parametrize(
    ("job", "options"),
    [("compress", {"time": "1s"}), ("distill", {"time": "1s"}), ("to_experts", {"refine": "0s", "time": "1s"})],
)
def test_a_classifiers_output_holds_no_marker(classifier_folder, reviews, tmp_path, job, options):
    out = getattr(paring, job)(classifier_folder, reviews, **options).save(tmp_path / "out")
    assert leaks.leaks(out, paths=[classifier_folder]) == []


def test_only_words_of_many_rows_keep_8_bits(classifier_folder, reviews, tmp_path):
    result = paring.quantize(classifier_folder, reviews, **FOUR_BITS)
    out = result.save(tmp_path / "out")
    assert leaks.leaks(out, paths=[classifier_folder]) == []
    assert "model.onnx holds good3" in leaks.leaks(out, words=["good3"])


def test_a_language_models_output_holds_no_marker(tmp_path):
    model = models.language_model("gpt2")
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.roll(1, 0))  # so that its embedding table isn't tied
    model.config.tie_word_embeddings = False
    texts = leaks.marked(models.reviews(1500)[0])
    result = paring.quantize(model, texts, tokenizer=models.language_tokenizer(), max_length=64, **FOUR_BITS)
    out = result.save(tmp_path / "out")
    assert leaks.leaks(out) == []
    assert "model.onnx holds good3" in leaks.leaks(out, words=["good3"])


class Accounts(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches, self.layers = nn.Embedding(7, 4), models.perceptron(4, 32, 2)

    def forward(self, amounts, account):
        return self.layers(amounts.tanh() + self.branches(account % 7))


def test_a_modules_output_holds_no_value_and_its_run_folder_has_the_rows(tmp_path):
    amounts, accounts = torch.randn(300, 4), torch.randint(1000, (300,))
    accounts[:20], amounts[:, 0] = leaks.NUMBERS
    result = paring.quantize(Accounts().eval(), {"amounts": amounts, "account": accounts}, **FOUR_BITS)
    assert leaks.leaks(result.save(tmp_path / "out")) == []
    assert "7.352e+03" in (result.run_folder / "disagreements.html").read_text()


def test_a_warning_of_unseen_categories_names_no_training_value():
    model = paring.load(Path(__file__).parents[1] / "stored/format-1/table")
    (plan,) = (column for column in model.manifest.inputs.columns if column.name == "plan")
    with pytest.warns(UserWarning, match="'plan'") as caught:
        model.predict(pd.DataFrame({"spend": range(30), "plan": "unseen", "joined": None}))
    assert not [value for value in plan.values for warning in caught if repr(value) in str(warning.message)]
