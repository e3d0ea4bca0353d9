import io
import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from scipy.special import softmax

import paring
from paring import InputError
from paring.tabular.examples import Examples
from paring.tabular.export import write_onnx
from paring.tabular.kernel import fit_kernel
from paring.tabular.members import fit_boosting, fit_forest, fit_linear
from paring.tabular.model import Model
from paring.tabular.pretraining import untrained
from paring.tabular.settings import Settings

QUICK = ("--pretrain-steps", 3, "--no-blend")


@pytest.fixture
def file(customers, tmp_path, few_rounds):
    """A third of its rows have targets. Fits on it use one round in two folds."""
    rows, outcome, worth = customers(300, 2)
    known = rows.index < 100
    rows.assign(Outcome=outcome.where(known), Worth=worth.where(known)).to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path / "rows.csv"


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_every_member_gives_the_same_scores_in_plain_onnx_runtime(classes, tmp_path):
    generator = np.random.default_rng(0)
    features = generator.normal(size=(400, 4)).round(1).astype(np.float32)  # so that new rows land on thresholds
    amounts = features[:60, 0] * features[:60, 1]
    values = amounts.argsort().argsort() * classes // 60 if classes else amounts
    known = Examples(features[:60], values, classes, np.arange(60) // 2)
    members = (
        fit_kernel(known, features, np.arange(400) // 2, np.arange(4), generator),
        fit_linear(known, generator),
        fit_forest(known, generator, final=False),
        fit_boosting(known, generator),
    )
    network = untrained(4, Settings(width=8)).with_head([classes or 1])
    model = Model(network, 0.7, tuple(zip((0.3, 1.1, 0.9, 0.6), members, strict=True)))
    session = onnxruntime.InferenceSession(write_onnx(model, "scores", tmp_path / "model.onnx"))
    np.testing.assert_allclose(session.run(["scores"], {"features": features})[0], model.outputs(features), atol=1e-3)
    assert torch.cdist(members[0].centres / members[0].scale, torch.tensor(features).double()).min() > 1e-3


def test_the_folder_answers_as_the_estimator_does(classifier, regressor, table_folder, customers, tmp_path):
    rows, _, worth = customers(200, 1)
    served = paring.load(table_folder)
    np.testing.assert_allclose(softmax(served.outputs(rows), 1), classifier.predict_proba(rows), atol=1e-4)
    assert served.predict(rows.iloc[0].to_dict()) == classifier.predict(rows[:1])
    folder = regressor.save(tmp_path / "model")
    np.testing.assert_allclose(paring.load(folder).predict(rows), regressor.predict(rows), rtol=1e-5)
    evaluation = paring.evaluate(folder, rows.assign(Worth=worth))
    assert evaluation.score == pytest.approx(np.sqrt(np.mean((regressor.predict(rows) - worth) ** 2)), rel=1e-3)
    assert {path.suffix for path in folder.iterdir()} == {".onnx", ".json", ".safetensors", ".html"}


def test_fit_predict_and_evaluate_from_a_file_and_serving_needs_no_torch(command, file, customers, tmp_path):
    hostile = pd.read_csv(file).rename(columns={"Plan": "<script>x</script>"}).replace({"stays": "=STAY()"})
    hostile.to_csv(file, index=False)
    out = tmp_path / "out"
    status, text, _ = command("table", "fit", file, "--target", "outcome", "--ignore", "Worth", "-o", out, *QUICK)
    assert status == 0
    for said in ("100 labelled and 200 unlabelled", "than from scratch", "boosted trees", "id: left out: an ID"):
        assert said in " ".join(text.split())
    page = (out / "report.html").read_text()
    assert "than from scratch" in page and "&lt;script&gt;" in page and "<script>" not in page
    script = (
        "import sys; from paring.cli.app import app\n"
        "for name in (['predict'], ['evaluate', '--json']):\n"
        "    app([*name, sys.argv[1], '--data', sys.argv[2]], standalone_mode=False)\n"
        "assert not {'torch', 'transformers', 'sklearn'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", script, out, file], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows, brace, rest = done.stdout.partition("{")
    right = pd.read_csv(io.StringIO(rows)).label.replace({"'=STAY()": "stays"}) == customers(300, 2)[1]
    assert right.mean() > 0.8
    assert json.loads(brace + rest)["score"] == pytest.approx(100 * right[:100].mean())


def test_pretrain_then_embed_then_tune_a_target_from_the_encoder(command, file, tmp_path):
    encoder, out = tmp_path / "encoder", tmp_path / "out"
    assert command("table", "pretrain", file, "--ignore", "Worth", "--pretrain-steps", 3, "-o", encoder)[0] == 0
    vectors = pd.read_csv(io.StringIO(command("table", "embed", encoder, "--data", file)[1]))
    np.testing.assert_allclose(vectors, paring.ScarfEncoder.load(encoder).transform(file), atol=1e-5)
    fit = ("table", "fit", file, "--encoder", encoder, "-o", out, "--no-blend", "--json", "--target")
    status, _, message = command(*fit, "Outcome")
    assert (status, "--ignore Outcome" in message) == (2, True)
    report = json.loads(command(*fit, "Worth", "--tune", "--max-trials", 2)[1])
    assert (report["task"], report["notes"][0][:19]) == ("regression", "Tuning ran 2 trials")
    assert command("table", "embed", out, "--data", file)[0] == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,x\n2,y\n", "no column 'y'; it has 'a', 'b'. Choose one with --target"),
        ("a,y\n1,\n2,\n", "missing in every row"),
        ("a,y\n1,x\n2,X\n3,\n", "only one class, 'x'"),
        ("y\nx\nz\n", "no column left"),
        ("a,y\n" + "".join(f"1,name{n}\n" for n in range(201)), "201 classes, and the limit is 200"),
    ],
)
def test_a_file_that_cant_be_learned_is_refused_in_one_line(command, tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    status, _, said = command("table", "fit", tmp_path / "a.csv", "--target", "y", "-o", tmp_path / "out")
    assert (status, message in said, said.count("\n"), (tmp_path / "out").exists()) == (2, True, 1, False)


@pytest.mark.parametrize("method", ["quantize", "compress"])
def test_the_network_is_compressed_into_a_folder_that_takes_raw_rows(method, classifier, table_folder, file, tmp_path):
    options = {"weight_bits": 8, "effort": "none"} if method == "quantize" else {"max_drop": 5}
    result = getattr(paring, method)(table_folder, file, time="2s", **options)
    assert "without its blend" in result.report.source
    served = paring.load(result.save(tmp_path / "small"))
    (feed,) = served.encoder.feeds(file)
    features, outputs = torch.from_numpy(feed["features"]), served.outputs(file)
    with torch.no_grad():
        expected = classifier.fitted_.model.network(features).numpy()
        reopened = paring.load_torch(tmp_path / "small")(features).numpy()
    assert np.abs(outputs - expected).mean() < 0.05 * expected.std()
    assert np.abs(outputs - reopened).mean() < 0.01 * expected.std()


def test_a_damaged_folder_is_refused(table_folder, tmp_path):
    folder = shutil.copytree(table_folder, tmp_path / "model")
    with pytest.raises(InputError, match="no table encoder"):
        paring.ScarfEncoder.load(folder)
    (folder / "network.safetensors").write_bytes(b"nonsense")
    with pytest.raises(InputError, match="damaged"):
        paring.load_torch(folder)
