"""Adds this release's formats to tests/stored: small outputs, and what they answer. Never redo an earlier format's.

python scripts/make_stored.py format-2
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
import transformers

import paring
from paring.cascade import first_stage

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS))
import models  # noqa: E402


def cascade(folder: Path, sizes: dict[str, int]) -> None:
    """Of a classifier that has learned the tests' reviews, and a first stage that is small enough to store."""
    model, tokenizer = (
        transformers.BertForSequenceClassification(transformers.BertConfig(**models.BERT_SIZES | sizes)),
        models.tokenizer(),
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for step in range(200):
        texts, labels = models.reviews(32, seed=step)
        targets = torch.tensor([label == "sweet" for label in labels]).long()
        model(**tokenizer(texts, padding=True, return_tensors="pt"), labels=targets).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with mock.patch.object(first_stage, "CONFIG", first_stage.FirstStageConfig(width=8, rate=1e-2)):
        result = paring.compress(model.eval(), models.reviews(1500)[0], tokenizer=tokenizer, time="30s", batch_size=32)
    assert result.report.stages, "No cascade was faster here."
    result.save(folder)


def main(folder: Path, scratch: Path) -> None:
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    texts, generator = models.reviews(400)[0], np.random.default_rng(0)
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 1}
    student = paring.distill(models.bert(**sizes), texts, keep=0.6, time="10s", tokenizer=models.tokenizer())
    with_integers = paring.quantize(student.save(scratch / "student"), texts, effort="none")
    with_integers.save(folder / "classifier")
    cascade(folder / "cascade", sizes | {"hidden_size": 64, "intermediate_size": 2048})
    settings = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True, "eos_token_id": 3}
    llama = models.stirred(transformers.LlamaForCausalLM(transformers.LlamaConfig(**models.SIZES | sizes | settings)))
    paring.quantize(llama, texts, effort="none", tokenizer=models.language_tokenizer()).save(folder / "language")
    rows = pd.DataFrame({"spend": generator.lognormal(size=40).round(2), "plan": generator.choice(["a", "b"], 40)})
    rows["joined"] = (pd.Timestamp("2020-01-01") + pd.to_timedelta(generator.integers(900, size=40), "D")).astype(str)
    small = {"width": 16, "depth": 1, "random_state": 0}
    paring.ScarfEncoder(**small).fit(rows).save(folder / "encoder")
    paring.ScarfClassifier(**small).fit(rows, rows.spend + (rows.plan == "a") > 1.5).save(folder / "table")
    study = paring.tune(lambda trial: trial.suggest_float("x", -1, 1) ** 2, 6, output=folder / "study")
    inputs = dict.fromkeys(("classifier", "cascade", "language"), texts[:3]) | dict.fromkeys(
        ("encoder", "table"), rows[:3].to_dict("records")
    )
    answers = {
        name: {"inputs": given, "outputs": paring.load(folder / name).outputs(given)[:, :8].tolist()}
        for name, given in inputs.items()
    }
    trials = [[trial.params["x"], trial.value] for trial in study.study.trials]
    (folder / "answers.json").write_text(json.dumps(answers | {"study": trials}) + "\n")
    for run_folder in folder.glob("*.paring-run"):
        shutil.rmtree(run_folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(TESTS / "stored" / sys.argv[1], Path(temporary))
