import numpy as np
import pytest

from paring import InputError
from paring.data.rows import text_rows
from paring.evaluation.preflight import make_judge
from paring.options import CompressOptions, DistillOptions, Options
from paring.report.wording import explain
from paring.tasks import Classification, Embedding, MultiLabel, Scoring, Tokens
from paring.tasks.task import objects
from paring.tasks.tokens import Tagged

TASK = Classification(("sour", "sweet"))


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def answers(generator, rows=400, classes=2):
    """Labels, and the logits of a model that gets most of them right."""
    labels = generator.integers(classes, size=rows)
    return generator.normal(size=(rows, classes)) + 2 * np.eye(classes)[labels], labels


def judge_of(original, labels, options=None, task=TASK, texts=None):
    options = options or Options()
    metric = task.choose_metric(options.metric, labels is not None)
    rows = text_rows(texts or [f"some words on item {number}" for number in range(len(original))])
    floor = metric.floor if options.max_drop is None else options.max_drop
    return make_judge(task, metric, floor, original, labels, rows, options)


def assert_no_verdict(cause, original, labels, **keywords):
    quality = judge_of(original, labels, **keywords)(original.copy())
    assert quality.verdict == "inconclusive"
    assert cause in explain(quality)
    with pytest.raises(InputError, match=f"No verdict.*{cause}"):
        judge_of(original, labels, CompressOptions(), **keywords)


@pytest.mark.parametrize(("rows", "classes"), [(200, 2), (872, 2), (400, 10), (1000, 300)])
def test_sound_rows_pass(generator, rows, classes):
    task = Classification(tuple(f"class{number}" for number in range(classes)))
    for _ in range(5):
        original, labels = answers(generator, rows, classes)
        assert judge_of(original, labels, CompressOptions(), task)(original.copy()).holds
        assert judge_of(original, None, CompressOptions(), task)(original.copy()).holds


def test_swapped_labels_are_refused_with_the_order_that_fits(generator):
    original, labels = answers(generator)
    with pytest.raises(InputError, match="in the order sweet, sour, and not sour, sweet"):
        judge_of(original, 1 - labels)


def test_a_few_swapped_classes_are_found_though_the_rest_beat_chance(generator):
    original, labels = answers(generator, classes=6)
    with pytest.raises(InputError, match="in the order a, c, d, b, e, f"):
        judge_of(original, np.array([0, 3, 1, 2, 4, 5])[labels], task=Classification(tuple("abcdef")))


def test_a_class_that_the_model_mistakes_for_another_is_no_swap(generator):
    original, labels = answers(generator, classes=4)
    labels[:100], original[:100] = 0, [0, 9, 0, 0]
    assert judge_of(original, labels, task=Classification(tuple("abcd"))).doubt is None


def test_swapped_tags_and_columns_are_refused(generator):
    tags = generator.choice(4, size=(400, 5), p=[0.7, 0.1, 0.1, 0.1])
    spans = np.arange(5)[:, None] * 2 + [0, 1]
    tagged = objects(Tagged("a b c d e", spans, row, np.ones(5)) for row in tags)
    tagger = Tokens(("O", "B-PER", "B-ORG", "B-LOC"))
    assert judge_of(tagged, objects(tags.tolist()), task=tagger).doubt is None
    with pytest.raises(InputError, match="in the order O, B-ORG, B-PER, B-LOC"):
        judge_of(tagged, objects(np.array([0, 2, 1, 3])[tags].tolist()), task=tagger)
    logits = generator.normal(size=(400, 3))
    with pytest.raises(InputError, match="in the order c, b, a"):
        judge_of(logits, logits[:, ::-1] > 0, task=MultiLabel(("a", "b", "c")))


@pytest.mark.parametrize(("task", "width"), [(TASK, 2), (Scoring(), 1), (Embedding(), 2)])
def test_shuffled_labels_are_refused(generator, task, width):
    original, labels = answers(generator)
    with pytest.raises(InputError, match="clearly beat chance"):
        judge_of(original[:, :width], generator.permutation(labels), task=task)


def test_a_model_that_is_yet_to_be_fine_tuned_may_be_at_chance(generator):
    original, labels = answers(generator)
    assert "beat chance" in judge_of(original, generator.permutation(labels), DistillOptions(fine_tune="1m")).doubt


def test_rows_of_one_class_give_no_verdict(generator):
    original, labels = answers(generator, 800)
    assert_no_verdict("one class", original[labels == 1], labels[labels == 1])
    assert_no_verdict("one answer", original + np.array([0, 50]), None)


@pytest.mark.parametrize("pattern", ["{}", "ID-{:06}", "{:08x}-77ab-4c1e"])
def test_identifiers_as_the_text_give_no_verdict(generator, pattern):
    original, labels = answers(generator)
    texts = [pattern.format(number) for number in range(len(labels))]
    assert_no_verdict("are IDs", original, None, texts=texts)
    with pytest.raises(InputError, match="are IDs"):
        judge_of(original, generator.permutation(labels), texts=texts)
    assert judge_of(original, labels, texts=texts).doubt is None


@pytest.mark.parametrize("labelled", [True, False])
def test_twenty_rows_are_too_few_to_say(generator, labelled):
    original, labels = answers(generator, 20)
    assert_no_verdict("Too few rows to say", original, labels if labelled else None)


def test_the_rows_asked_for_are_enough(generator):
    original, labels = answers(generator, 600)
    for strict in (False, True):
        with pytest.raises(InputError, match="needs about") as refusal:
            judge_of(original[:100], labels[:100], CompressOptions(strict=strict))
        needed = int(str(refusal.value).split("needs about ")[1].split()[0])
        assert needed < 400
        assert judge_of(original[:needed], labels[:needed], CompressOptions(strict=strict)).doubt is None


def test_a_regression_is_judged_by_its_error_and_a_ranker_by_its_ranks(generator):
    original = generator.normal(3, 1, size=(400, 1))
    labels = original.ravel() + generator.normal(0, 0.5, size=400)
    quality = judge_of(original, labels, task=Scoring())(0.3 * original + 4)
    assert (quality.metric, quality.verdict) == ("r2", "missed")
    assert judge_of(original, (labels > 3).astype(float), task=Scoring()).metric.name == "rank-correlation"


def test_a_floor_of_zero_is_held_only_by_a_lossless_candidate(generator):
    original, labels = answers(generator)
    judge = judge_of(original, labels, CompressOptions(max_drop=0))
    assert judge(original + 1e-7, lossless=True).verdict == "proven"
    assert judge(original + 1e-7).verdict == "inconclusive"
    assert judge(-original, lossless=True).verdict == "missed"
