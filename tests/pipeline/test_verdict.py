import numpy as np
import pytest
from scipy import stats
from sklearn import metrics, neighbors

from paring import InputError
from paring.evaluation.verdict import Judge
from paring.pipeline.ladder import Ladder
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
    [(5000, 30, 25, "proven"), (872, 23, 21, "likely"), (872, 27, 17, "missed"), (100, 0, 0, "likely")],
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
def test_the_bound_is_close_to_the_exact_binomial_one(lost):
    exact = 100 * stats.beta.ppf(0.95, lost + 1, 400 - lost)
    assert judge(*with_changes(400, lost, 0)).bound == pytest.approx(exact, rel=0.06)


def test_a_rare_class_cannot_vanish_behind_a_good_average():
    labels = np.array([2] * 6 + [0, 1] * 1000)
    quality = judge(labels, labels, labels % 2)
    assert quality.drop < 0.5
    assert (quality.verdict, quality.harmed_classes) == ("missed", ["NEUTRAL"])


def test_nan_outputs_are_a_miss():
    original = np.eye(3)[np.zeros(50, int)]
    assert Judge(TASK, TASK.likeness(), 4.0, original, None)(original * np.nan).verdict == "missed"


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
    guesses, chances = logits.argmax(1), np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    marks = np.eye(3, dtype=bool)[labels]
    nearest = neighbors.NearestNeighbors(n_neighbors=1, metric="cosine").fit(logits).kneighbors()[1][:, 0]
    for task, name, outputs, truth, expected in [
        (TASK, "macro-f1", logits, labels, metrics.f1_score(labels, guesses, average="macro")),
        (TASK, "recall", logits, labels, metrics.recall_score(labels, guesses, average="macro")),
        (TASK, "auc", logits, labels, metrics.roc_auc_score(labels, chances, multi_class="ovr")),
        (TASK, metrics.cohen_kappa_score, logits, labels, metrics.cohen_kappa_score(labels, guesses)),
        (MultiLabel(), "f1", logits, marks, metrics.f1_score(marks, logits > 0, average="micro")),
        (Scoring(), None, logits[:, :1], labels, stats.spearmanr(logits[:, 0], labels).statistic),
        (Embedding(), None, logits, labels, np.mean(labels[nearest] == labels)),
    ]:
        assert score(task, name, outputs, truth) == pytest.approx(expected), name


def test_the_ladder_cuts_while_there_is_room_and_keeps_milder_rungs():
    class Student:
        cost = 1.0

        def copy(self):
            return self.cost

    student = Student()
    ladder = Ladder(student, lambda: 0.1 / student.cost, lambda: student.cost, aims=(0.5, 1.0))

    for height in (0.0, 0.0, 0.5, 1.0):
        for _ in range(20):
            student.cost *= max(0.8, ladder.keep(height, 0.0))
        ladder.add_rung()
    rungs = ladder.rungs
    assert [rung.strain for rung in rungs] == pytest.approx([0.5, 0.75, 1.0], rel=0.08)
    assert [rung.network for rung in rungs] == [rung.cost for rung in rungs]
