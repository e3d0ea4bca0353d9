"""Default `compress` on small pretrained models, with a fixed number of steps.

These fail if it stops pruning, stops building cascades or loses quality. They count weights and operators, and compare
with the model's own library on rows that the run never saw. They time nothing.
"""

import os
from collections import Counter
from pathlib import Path

import models
import numpy as np
import onnx_ir as ir
import pandas as pd
import pytest
import sentence_transformers
import transformers
from scipy import stats

import paring

pytestmark = [pytest.mark.integration, pytest.mark.skipif("PARING_DATA" not in os.environ, reason="needs PARING_DATA")]

MINILM_WEIGHTS = 6 * 12 * 384**2
FIXED = {"calibrates": 0, "rounding batches": 4, "validation rows": 300, "test rows": 600}
PRUNING = FIXED | {"batches to prune": 700, "last steps": 60, "steps": 10}


def read(name):
    return pd.read_csv(Path(os.environ["PARING_DATA"]) / "text" / name).sample(frac=1, random_state=0)


def operators(file):
    return Counter(node.op_type for node in ir.traversal.RecursiveGraphIterator(ir.load(file).graph))


@pytest.fixture
def compressed(fixed_steps, later_is_faster, tmp_path):
    def compress(steps, *arguments):
        with fixed_steps(steps):
            result = paring.compress(*arguments, time="10h")
        assert result.report.quality.holds
        return result.report, result.save(tmp_path / "out")

    return compress


def test_an_embedder_is_pruned_and_keeps_its_vectors(compressed):
    name, unseen = "sentence-transformers/all-MiniLM-L6-v2", list(read("banking77/test.csv.gz").text[:300])
    _, folder = compressed(PRUNING, name, list(read("banking77/train.csv.gz").text[:5000]))
    floats, integers = models.layer_weights(folder / "model.onnx")
    assert floats == 0
    assert integers < 0.9 * MINILM_WEIGHTS
    cosines = (
        paring.load(folder).predict(unseen) * sentence_transformers.SentenceTransformer(name).encode(unseen)
    ).sum(1)
    assert cosines.mean() > 0.93


def test_a_reranker_is_pruned_and_keeps_its_ranking(compressed):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    train, dev = (read(f"stsb/{part}.csv.gz") for part in ("train", "dev"))
    pairs, unseen = (list(zip(table.sentence1, table.sentence2, strict=True)) for table in (train[:4000], dev[:300]))
    _, folder = compressed(PRUNING, name, pairs)
    floats, integers = models.layer_weights(folder / "model.onnx")
    assert floats == 0
    assert integers < 0.6 * MINILM_WEIGHTS
    wanted = sentence_transformers.CrossEncoder(name).predict(unseen)
    assert stats.spearmanr(paring.load(folder).predict(unseen), wanted).statistic > 0.96


def test_a_classifier_in_a_short_run_answers_many_rows_with_a_hundredth_of_its_weights(compressed):
    name, unseen = (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        list(read("sst2/dev.csv.gz").sentence[:400]),
    )
    steps = FIXED | {"batches in the run": 1, "labelling": 10, "first stage": 1200, "cascade rows": 400}
    report, folder = compressed(steps, name, read("sst2/train.csv.gz"))
    found = operators(folder / "model.onnx")
    floats, integers = models.layer_weights(folder / "model.onnx")
    assert (found["If"], found["MatMulIntegerToFloat"] >= 24) == (1, True)
    assert floats < 0.01 * integers
    assert report.stages[0].share > 0.3
    wanted = [answer["label"] for answer in transformers.pipeline("text-classification", name)(unseen)]
    assert np.mean(paring.load(folder).predict(unseen) == wanted) > 0.94
