from collections import Counter

import numpy as np
import pytest
from scipy import stats

from paring.evaluation.counts import PairedCounts, most_lost
from paring.evaluation.sequence import check_in_order
from paring.evaluation.verdict import Judge
from paring.tasks import Classification, MultiLabel

TASK = Classification(("a", "b"))


def chance_of_passing(rows, floor, confidence, loss, gain_rate):
    limits = most_lost(rows, floor, confidence)
    gained = np.arange(len(limits))
    passing = stats.binom.cdf(limits, rows - gained, min(1, (gain_rate + loss) / (1 - gain_rate)))
    return stats.binom.pmf(gained, rows, gain_rate) @ passing


@pytest.mark.parametrize("confidence", [0.8, 0.95])
@pytest.mark.parametrize(("rows", "floor"), [(20, 0.01), (30, 0.2), (158, 0.01), (872, 0.01), (5000, 0.002)])
def test_a_loss_at_the_floor_or_over_passes_no_more_often_than_promised(rows, floor, confidence):
    for loss in (floor, 1.1 * floor):
        for gain_rate in np.linspace(0, min(0.35, 250 / rows) ** 0.5, 37) ** 2:
            assert chance_of_passing(rows, floor, confidence, loss, gain_rate) <= 1 - confidence + 1e-4


@pytest.mark.parametrize("confidence", [0.8, 0.95])
def test_the_exact_test_uses_nearly_all_of_its_error_rate(confidence):
    for gain_rate in (0.005, 0.01, 0.02):
        assert chance_of_passing(872, 0.01, confidence, 0.01, gain_rate) > 0.9 * (1 - confidence)


@pytest.mark.parametrize("rows", [299, 375, 387, 600, 20_000])
def test_a_perfect_copy_is_proven_from_299_rows_on(rows):
    assert PairedCounts(0, 0, rows, 0.01).bound(0.95) <= 0.01


def test_the_bound_is_within_the_floor_just_where_the_exact_test_passes():
    limits = most_lost(872, 0.01, 0.95)
    for gained in range(40):
        within = [PairedCounts(lost, gained, 872, 0.01).bound(0.95) <= 0.01 for lost in range(50)]
        assert within == [lost <= limits[gained] for lost in range(50)]


@pytest.mark.parametrize(("task", "metric", "rare"), [(TASK, "recall", 0.1), (MultiLabel(("a", "b")), "f1", 0.1)])
def test_a_loss_that_few_rows_carry_is_seldom_passed(task, metric, rare):
    generator, verdicts = np.random.default_rng(0), Counter()
    for _ in range(100):
        positive = generator.random(300) < rare
        # Either metric loses just over 3 points when this share of the positive rows is missed.
        found = positive & (generator.random(300) > 0.061)
        labels = positive.astype(int) if task is TASK else np.stack([positive, positive], 1)
        other = 0 if task is TASK else 1
        before, after = (np.where(hits, 1.0, -1.0)[:, None] * [other, 1] for hits in (positive, found))
        verdicts[Judge(task, task.choose_metric(metric, True), 3.0, before, labels)(after).verdict] += 1
    assert verdicts["proven"] <= 5
    assert verdicts["proven"] + verdicts["likely"] <= 25


def quality_with(counts):
    lost, gained = counts
    labels = np.arange(872) % 2
    before, after = labels.copy(), labels.copy()
    after[:lost] ^= 1
    before[lost : lost + gained] ^= 1
    return Judge(TASK, TASK.metrics()[0], 1.0, np.eye(2)[before], labels)(np.eye(2)[after])


def test_checking_stops_at_the_first_miss_and_proof_at_the_first_doubt():
    path = iter([(0, 0), (12, 9), (12, 20), (40, 20), (0, 0)])
    held, miss = check_in_order(path, quality_with)
    assert quality_with((12, 20)).verdict == "proven"
    assert [quality.verdict for quality in [*held, miss]] == ["proven", "likely", "likely", "missed"]
    assert list(path) == [(0, 0)]


def test_strict_checking_holds_only_what_is_proven():
    held, miss = check_in_order([(0, 0), (12, 9), (0, 0)], quality_with, strict=True)
    assert (len(held), miss.verdict) == (1, "likely")
    assert check_in_order([(0, 0)], quality_with, strict=True)[1] is None
