import copy
import json
import subprocess
import sys

import leaks
import models
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import paring
from paring.backends.latency_table import KINDS, LatencyTable, Timing, profiled_sizes
from paring.ir.layers import Linear
from paring.passes import pricing
from paring.passes.job import prepare
from paring.passes.original import captured
from paring.pruning import as_asked as distilling
from paring.train.learning_rates import FRESH_RATE, PRETRAINED_RATE, rate_for
from paring.train.schedule import Schedule


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(distilling, "FEWEST_STEPS", 150)


def trained(model, inputs, labels, steps=80):
    optimizer = torch.optim.Adam(model.train().parameters(), 3e-3)
    for step in range(steps):
        some = slice(step % 8, None, 8)
        functional.cross_entropy(model(inputs[some]), labels[some]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@pytest.fixture(scope="module")
def points():
    torch.manual_seed(0)
    inputs = torch.randn(2000, 16)
    labels = inputs[:, :3].argmax(1)
    return trained(models.perceptron(16, 256, 256, 4, 64, 3), inputs, labels, 200), inputs, labels


@pytest.fixture(scope="module")
def pictures():
    """The class is the brightest channel."""
    torch.manual_seed(0)
    labels = torch.arange(800) % 3
    inputs = torch.randn(800, 3, 12, 12) + functional.one_hot(labels)[..., None, None]
    layers = [nn.Conv2d(3, 64, 3, 2, 1), nn.ReLU(), nn.Conv2d(64, 256, 3, 2, 1), nn.BatchNorm2d(256), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 3))
    return trained(model, inputs, labels, 30), inputs, labels


def test_keeping_a_tenth_shrinks_the_file_to_match_in_one_epoch_and_changes_no_original(points, tmp_path):
    model, inputs, _ = points
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = paring.distill(model, inputs, keep=0.1)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(state, torch.get_rng_state())
    report, count = result.report, sum(it.numel() for it in result.model.parameters())
    assert 0.05 < count / sum(it.numel() for it in model.parameters()) <= 0.1
    assert report.compressed.megabytes < 0.12 * report.original.megabytes
    assert (report.quality.metric, report.unmet) == ("agreement", None)
    assert report.quality.compressed > 90
    folder = result.save(tmp_path / "o")
    assert "Channels" in (folder / "report.html").read_text()
    np.testing.assert_allclose(
        paring.load(folder).outputs(inputs), paring.load_torch(folder, model)(inputs).detach(), atol=1e-3
    )


def test_a_share_too_small_to_reach_is_approached_and_leaves_no_empty_layer(points):
    result = paring.distill(*points[:2], keep=0.001)
    assert [len(it.weight) for it in result.model.find(Linear).values()] == [4, 4, 4, 4, 3]
    assert "--keep 0.001 isn't met" in result.report.unmet


@pytest.mark.parametrize(("sparsity", "smaller"), [(0.9, 5), ("2:4", 1.8)])
def test_sparse_weights_are_gone_from_the_files_and_come_back_on_loading(points, sparsity, smaller, tmp_path):
    model, inputs, labels = points
    result = paring.distill(model, (inputs, labels), sparsity=sparsity)
    report, folder = result.report, result.save(tmp_path / "o")
    assert report.compressed.megabytes < report.original.megabytes / smaller
    assert (folder / "paring.safetensors").stat().st_size < 1e6 * report.original.megabytes / smaller
    assert report.quality.compressed > 85
    reopened = paring.load_torch(folder, model)
    (logits,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"input": inputs.numpy()})
    np.testing.assert_allclose(logits, reopened(inputs).detach(), atol=1e-3)
    weights = torch.cat([it.weight.flatten() for it in list(reopened.find(Linear).values())[:3]])
    if sparsity == "2:4":
        assert ((weights.view(-1, 4) != 0).sum(1) <= 2).all()
    assert float((weights == 0).float().mean()) == pytest.approx(0.9 if sparsity == 0.9 else 0.5, abs=0.02)


def test_several_budgets_hold_on_the_file(points):
    result = paring.distill(*points[:2], size=0.06, parameters=30_000, memory=500, latency=1000)
    assert result.report.unmet is None
    assert 0.03 < result.report.compressed.megabytes <= 0.06


@pytest.mark.parametrize(
    "budget", [{"size": 1e-4}, {"parameters": 50}, {"latency": 1e-6}, {"memory": 0.01}, {"speedup": 1e4}]
)
def test_a_budget_that_no_model_meets_is_refused_before_training(points, budget, monkeypatch):
    monkeypatch.setattr(distilling, "Teacher", None)
    with pytest.raises(paring.InputError, match=f"--{next(iter(budget))} .* can't be met: the smallest model"):
        paring.distill(*points[:2], **budget)


def test_a_self_attention_student_learns_from_a_convolutional_teacher_and_is_pruned(pictures, tmp_path):
    model, inputs, _ = pictures
    result = paring.distill(model, inputs, student="attention", keep=0.2)
    assert result.report.quality.compressed > 95
    assert sum(it.numel() for it in result.model.parameters()) <= 0.2 * sum(it.numel() for it in model.parameters())
    assert any(it.after < it.before for it in result.report.layers)
    assert any(it.unit == "heads" and it.after for it in result.report.layers)
    folder = result.save(tmp_path / "o")
    np.testing.assert_allclose(
        paring.load(folder).outputs(inputs), paring.load_torch(folder)(inputs).detach(), atol=1e-3
    )
    assert paring.quantize(folder, inputs, weight_bits=8, effort="none").report.quality.compressed > 95


def test_a_fresh_student_of_the_users_own_learns_beside_an_online_teacher(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(distilling, "FEWEST_STEPS", 600)

    class Student(nn.Module):
        def __init__(self):
            super().__init__()
            self.look, self.norm, self.head = nn.Conv2d(3, 8, 3, 3), nn.BatchNorm2d(8), nn.Linear(8, 3)

        def forward(self, pixels):
            return self.head(self.norm(self.look(pixels)).relu().mean((2, 3)))

    model, inputs, labels = pictures
    student, shifted = Student(), (labels + 1) % 3
    before = copy.deepcopy(student.state_dict())
    loader = DataLoader(TensorDataset(inputs, shifted), batch_size=50)
    result = paring.distill(model, loader, student=student, online=True, alpha=0)
    assert result.report.quality.original < 5  # so all that the student knows, the teacher has learned on the way
    assert result.report.quality.compressed > 90
    torch.testing.assert_close(student.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(paring.load_torch(result.save(tmp_path / "o"), Student())(inputs), result.model(inputs))


def test_a_teacher_that_is_trained_first_is_the_one_that_is_cut(points):
    model, inputs, labels = points
    swapped = torch.tensor([0, 0, 2])[labels]
    report = paring.distill(model, (inputs, swapped), fine_tune="3s", alpha=0, keep=0.5).report
    assert "fine-tuned" in report.steps[0]
    assert report.quality.compressed > report.quality.original + 5


def test_a_text_student_without_a_head_gets_one_through_the_command_line(
    classifier_folder, review_files, tmp_path, command
):
    config = transformers.DistilBertConfig(**models.SIZES, dim=32, n_layers=1, n_heads=2, hidden_dim=64)
    transformers.DistilBertModel(config).save_pretrained(tmp_path / "student")
    files = "--data", review_files[0], "--eval", review_files[1], "-o", tmp_path / "o"
    status, printed, _ = command("distill", classifier_folder, *files, "--student", tmp_path / "student", "--json")
    assert status == 0
    assert json.loads(printed)["quality"]["compressed"] > 95
    assert list(paring.load(tmp_path / "o").predict(["word1 good2 good3"])) == ["sweet"]
    inputs = models.tokenizer()(["word1 bad2 bad3"], return_tensors="pt")
    assert paring.load_torch(tmp_path / "o")(**inputs).argmax() == 0


def test_students_that_do_not_fit_are_refused_before_any_export(
    points, classifier_folder, review_files, tmp_path, monkeypatch
):
    monkeypatch.setattr("paring.pipeline.run.export_original", None)
    for student, cause in (
        (nn.Linear(16, 4), r"gives \(4,\), and the teacher \(3,\)"),
        (nn.Linear(17, 3), "doesn't fit the teacher's inputs"),
        ("attention", "takes one image"),
    ):
        with pytest.raises(paring.InputError, match=cause):
            paring.distill(*points[:2], student=student)
    tokenizer = models.tokenizer()
    tokenizer.add_tokens(["another"])
    tokenizer.save_pretrained(tmp_path)
    models.bert().save_pretrained(tmp_path)
    with pytest.raises(paring.InputError, match="another vocabulary"):
        paring.distill(classifier_folder, review_files[0], student=tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keep": 0}, "--keep is a share"),
        ({"sparsity": "4:2"}, "N:M"),
        ({"sparsity": 90}, "between 0 and 1"),
        ({"sparsity": 0.5, "keep": 0.5}, "can't go with --keep"),
        ({"alpha": 2}, "--alpha"),
        ({"online": True}, "--online needs labels"),
        ({"target": __file__}, "not a latency table"),
    ],
)
def test_bad_options_are_named(points, options, cause):
    with pytest.raises(paring.InputError, match=cause):
        paring.distill(*points[:2], **options)


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.sizes, self.grid = (
            nn.Linear(4, 128),
            nn.Linear(2, 128),
            nn.Linear(128, 1),
            nn.Linear(128, 6),
        )

    def forward(self, left, right):
        hidden = (self.a(left) + self.b(right)).relu()
        return 1000 * self.sizes(hidden)[:, 0], self.grid(hidden).view(-1, 2, 3)


class InDicts(TwoWays):
    def forward(self, batch):
        return dict(zip(("size", "grid"), super().forward(batch["left"], batch["right"]), strict=True))


@pytest.mark.parametrize("kind", [TwoWays, InDicts])
def test_tuples_and_dicts_go_in_and_all_outputs_come_out_under_the_users_divergence_and_metric(kind, tmp_path):
    model, data = kind(), {"left": torch.randn(1000, 4), "right": torch.randn(1000, 2)}
    arguments, keys = ([data], ("size", "grid")) if kind is InDicts else (list(data.values()), (0, 1))
    seen = []

    def divergence(given, wanted):
        seen.append(given[keys[1]].shape[1:])
        return functional.mse_loss(given[keys[0]], wanted[keys[0]]) / 1e6 + functional.mse_loss(
            given[keys[1]], wanted[keys[1]]
        )

    def signs(wanted, given):
        return np.mean(np.sign(wanted[keys[1]]) == np.sign(given[keys[1]]))

    own = {"divergence": divergence, "metric": signs} if kind is InDicts else {}
    result = paring.distill(model, data if kind is InDicts else tuple(data.values()), keep=0.5, **own)
    assert (result.report.task, result.report.quality.metric) == ("tensors", "signs" if own else "explained-variance")
    assert result.report.quality.compressed > 90
    assert set(seen) == ({(2, 3)} if own else set())
    folder, expected = result.save(tmp_path / "o"), model(*arguments)
    assert len(onnxruntime.InferenceSession(folder / "model.onnx").get_outputs()) == 2
    for outputs in (paring.load(folder).predict(data), paring.load_torch(folder, kind())(*arguments)):
        assert type(outputs) is type(expected)
        for key in keys:
            torch.testing.assert_close(
                torch.as_tensor(outputs[key]), result.model(*arguments)[key], atol=1e-3, rtol=1e-3
            )
            assert (torch.as_tensor(outputs[key]) - expected[key]).std() < 0.3 * expected[key].std()


def test_the_users_loss_trains_on_the_labels(points):
    def lower_the_right_logit(logits, labels):
        return logits.gather(1, labels[:, None]).mean()

    model, inputs, labels = points
    student = paring.distill(model, (inputs, labels), keep=1, alpha=1, loss=lower_the_right_logit).model
    assert lower_the_right_logit(student(inputs), labels) < lower_the_right_logit(model(inputs), labels) - 1


@pytest.mark.parametrize("own", [False, True])
def test_a_language_model_is_cut_or_taught_to_another_and_generates(own, tmp_path, monkeypatch):
    monkeypatch.setattr(distilling, "FEWEST_STEPS", 20)
    options = {"student": models.language_model("gpt2")} if own else {"keep": 0.5}
    teacher, texts = models.language_model("llama"), models.reviews(400)[0]
    result = paring.distill(teacher, texts, tokenizer=models.language_tokenizer(), max_length=32, **options)
    assert result.report.unmet is None
    assert result.report.quality.drop < 30
    stored = onnx.load(result.save(tmp_path / "o") / "model.onnx").graph.initializer
    assert sum(np.prod(it.dims) == len(models.VOCABULARY) * 64 for it in stored) == 1
    folder = tmp_path / "o"
    expected = paring.load_torch(folder)(input_ids=torch.tensor([[20, 21]]), attention_mask=torch.ones(1, 2).long())[
        0, -1
    ]
    assert paring.load(folder).generate("word0 word1", max_new_tokens=1).strip() == models.VOCABULARY[expected.argmax()]


def test_a_machine_is_profiled_without_torch_and_no_other_file_is_overwritten(tmp_path, command):
    script = "import sys, paring.serve.timing as timing; timing.MOST_SECONDS = 0; sys.modules['torch'] = None\n"
    script += "from paring.cli.app import main; main()"
    subprocess.run([sys.executable, "-c", script, "profile", "-o", tmp_path / "t.json"], check=True)
    kernels = {
        (it["work"]["kind"], it["work"]["integer"]) for it in json.loads((tmp_path / "t.json").read_text())["timings"]
    }
    assert len(kernels) == 6
    (tmp_path / "mine.json").write_text("{}")
    assert command("profile", "-o", tmp_path / "mine.json")[0] == 2
    assert (tmp_path / "mine.json").read_text() == "{}"


def test_a_targets_table_sets_the_prices(pictures, tmp_path):
    def prices(slow):
        works = [work for kind in KINDS for integer in (False, True) for work in profiled_sizes(kind, integer)]
        timings = [Timing(it, (1e-6 if it.kind == slow else 1e-9) * it.amounts()[1]) for it in works]
        LatencyTable("another", timings).write(tmp_path / "t.json")
        job = prepare(*pictures[:2], None, paring.options.CompressOptions(target=tmp_path / "t.json"))
        network = captured(job.backend, job.source, job.task, job.encoder, job.train)[0]
        return [it.per_unit for it in pricing.Latency(network, job, False, Schedule())(network).values()]

    first, second = 6 * 6 * 3 * 9 + 3 * 3 * 256 * 9, 3 * 3 * 64 * 9
    assert prices("convolution") == pytest.approx([1e-6 * first, 1e-6 * second + 3e-9], rel=1e-3)
    assert prices("matrix") == pytest.approx([1e-9 * first, 1e-9 * second + 3e-6], rel=1e-3)


def test_a_fresh_student_is_told_from_a_trained_one(points):
    example = {"input": points[1][:3]}
    rates = [rate_for(models.captured(it, example)) for it in (models.perceptron(16, 256, 256, 3), points[0])]
    assert rates == [FRESH_RATE, PRETRAINED_RATE]


def test_a_students_vectors_for_rare_words_stay_as_they_were(classifier_folder):
    student, texts = models.bert(num_hidden_layers=1), leaks.marked(models.reviews(1200)[0])
    result = paring.distill(classifier_folder, texts, student=student)
    changed = (result.model.word_table(len(models.VOCABULARY)) != student.get_input_embeddings().weight).any(1)
    assert changed[models.VOCABULARY.index("good3")]
    assert not changed[[models.VOCABULARY.index(word) for word in leaks.RARE_WORDS]].any()
