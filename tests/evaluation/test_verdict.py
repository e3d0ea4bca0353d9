import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics, neighbors

from paring import InputError
from paring.evaluation.verdict import Judge
from paring.report.wording import explain
from paring.tasks import Classification, Embedding, MultiLabel, Scoring

TASK = Classification(("NEGATIVE", "POSITIVE", "NEUTRAL"))
GENERATOR = np.random.default_rng(0)


def judge(labels, before, after, floor=1.0):
    logits = np.eye(3)
    return Judge(TASK, TASK.metrics()[0], floor, logits[before], labels)(logits[after])


def with_changes(rows, lost, gained):
    labels = np.arange(rows) % 2
    before, after = labels.copy(), labels.copy()
    after[:lost] ^= 1
    before[lost : lost + gained] ^= 1
    return labels, before, after


@pytest.mark.parametrize(
    ("rows", "lost", "gained", "verdict"),
    [
        (5000, 30, 25, "proven"),
        (872, 23, 21, "likely"),
        (872, 27, 20, "inconclusive"),
        (872, 27, 17, "missed"),
        (200, 0, 0, "likely"),
        (100, 0, 0, "inconclusive"),
    ],
)
def test_verdicts(rows, lost, gained, verdict):
    quality = judge(*with_changes(rows, lost, gained))
    assert quality.verdict == verdict
    assert quality.drop == pytest.approx(100 * (lost - gained) / rows)


def test_likely_says_how_many_rows_would_prove_it():
    needed = judge(*with_changes(872, 23, 21)).rows_to_prove
    enough, too_few = -(-needed // 872), needed // 872 - 1
    assert judge(*with_changes(872 * enough, 23 * enough, 21 * enough)).verdict == "proven"
    assert judge(*with_changes(872 * too_few, 23 * too_few, 21 * too_few)).verdict == "likely"


@pytest.mark.parametrize("lost", [0, 1, 3, 10])
def test_the_bound_on_disagreement_is_the_exact_binomial_one(lost):
    _, before, after = with_changes(400, lost, 0)
    exact = stats.binomtest(lost, 400, alternative="less").proportion_ci(0.95).high
    assert Judge(TASK, TASK.agreement(), 3.0, np.eye(3)[before], None)(np.eye(3)[after]).bound == pytest.approx(
        100 * exact
    )


def test_a_rare_class_cannot_vanish_behind_a_good_average():
    labels = np.array([2] * 6 + [0, 1] * 1000)
    quality = judge(labels, labels, labels % 2)
    assert quality.drop < 0.5
    assert (quality.verdict, quality.harmed_classes) == ("missed", ["NEUTRAL"])


def test_nan_outputs_are_a_miss():
    original = np.eye(3)[np.zeros(50, int)]
    assert Judge(TASK, TASK.agreement(), 4.0, original, None)(original * np.nan).verdict == "missed"


def test_labels_are_matched_by_name_whatever_their_order_or_case():
    assert list(TASK.read_labels(np.array(["neutral", " Negative", "POSITIVE"]), "f")) == [2, 0, 1]
    assert list(TASK.read_labels(np.array(["2", "0", 1.0], object), "f")) == [2, 0, 1]
    assert list(Classification(("5", "1")).read_labels(np.array(["1", "5"]), "f")) == [1, 0]
    with pytest.raises(InputError, match=r"'bad', 'good'.*NEGATIVE, POSITIVE"):
        TASK.read_labels(np.array(["good", "bad"]), "f")


def test_several_labels_in_a_cell():
    typed = np.array(["b|a", "['c']", None, "[0, 1, 1]"], object)
    task = MultiLabel(("a", "b", "c"))
    assert task.read_labels(typed[:3], "f").tolist() == [[1, 1, 0], [0, 0, 1], [0, 0, 0]]
    assert task.read_labels(typed[3:], "f").tolist() == [[0, 1, 1]]


def score(task, name, outputs, truth):
    return task.choose_metric(name, labelled=True).scorer(outputs, truth)(np.arange(len(outputs)))


def test_metrics_equal_independent_references():
    labels = GENERATOR.integers(3, size=700)
    logits = GENERATOR.normal(size=(700, 3)) + np.eye(3)[labels]
    guesses, probabilities = logits.argmax(1), np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    marks = np.eye(3, dtype=bool)[labels]
    nearest = neighbors.NearestNeighbors(n_neighbors=1, metric="cosine").fit(logits).kneighbors()[1][:, 0]
    for task, name, outputs, truth, expected in [
        (TASK, "macro-f1", logits, labels, metrics.f1_score(labels, guesses, average="macro")),
        (TASK, "recall", logits, labels, metrics.recall_score(labels, guesses, average="macro")),
        (TASK, "auc", logits, labels, metrics.roc_auc_score(labels, probabilities, multi_class="ovr")),
        (TASK, metrics.cohen_kappa_score, logits, labels, metrics.cohen_kappa_score(labels, guesses)),
        (MultiLabel(), "f1", logits, marks, metrics.f1_score(marks, logits > 0, average="micro")),
        (Scoring(), None, logits[:, :1], labels, stats.spearmanr(logits[:, 0], labels).statistic),
        (Embedding(), None, logits, labels, np.mean(labels[nearest] == labels)),
    ]:
        assert score(task, name, outputs, truth) == pytest.approx(expected), name


def test_scorers_take_subsets_and_ties():
    labels = GENERATOR.integers(2, size=300)
    logits = np.round(GENERATOR.normal(size=(300, 2)) + np.eye(2)[labels])
    logits[:, 0] = 0
    rows = GENERATOR.integers(300, size=200)
    auc, f1 = (
        Classification(("a", "b")).choose_metric(name, True).scorer(logits, labels) for name in ("auc", "macro-f1")
    )
    assert auc(rows) == pytest.approx(metrics.roc_auc_score(labels[rows], logits[rows, 1]))
    assert f1(rows) == pytest.approx(metrics.f1_score(labels[rows], logits[rows].argmax(1), average="macro"))


def test_two_outputs_with_one_name_are_one_class():
    task = Classification(("crane", "cat", "crane"))
    logits = 9 * np.eye(3)[[0, 1, 2, 0]]
    labels = task.read_labels(np.array(["crane", "cat", "crane", "Crane"]), "f")
    assert [score(task, name, logits, labels) for name in ("accuracy", "macro-f1", "recall", "auc")] == [1, 1, 1, 1]
    assert task.label_loss(torch.tensor(logits), torch.tensor(labels)) < 0.001


def test_letter_case_counts_where_it_tells_classes_apart():
    assert list(Classification(("A", "a", "B")).read_labels(np.array(["a", "A", "b"]), "f")) == [1, 0, 2]


@pytest.mark.parametrize(("changed", "verdict"), [(250, "proven"), (500, "missed")])
def test_agreement_is_bounded_though_accuracy_matches(changed, verdict):
    labels = np.arange(5000) % 2
    before = labels.copy()
    before[:500] ^= 1
    after = before.copy()
    after[500 - changed : 500 + changed] ^= 1
    quality = judge(labels, before, after)
    assert (quality.drop, quality.verdict) == (0, verdict)
    assert quality.agreement.value == pytest.approx(100 - changed / 25)
    assert ("faithful copy" in explain(quality)) == (verdict == "missed")


@pytest.mark.parametrize("labelled", [False, True])
def test_scores_must_keep_their_scale(labelled):
    original = GENERATOR.normal(3, 1, size=(1000, 1))
    labels = original.ravel() + GENERATOR.normal(0, 0.5, size=1000) if labelled else None
    judge = Judge(Scoring(), Scoring().choose_metric(None, labelled), 2.0, original, labels)
    assert judge(0.3 * original + 4).verdict == "missed"
    assert judge(original + GENERATOR.normal(0, 0.05, size=(1000, 1))).verdict == "proven"
