from itertools import pairwise
from types import SimpleNamespace

import pytest

from paring.pruning.floor_guide import CONFIG, FloorGuide, Snapshot, with_snapshot


@pytest.mark.parametrize("progress", [0.0, 1.0])
def test_it_cuts_while_there_is_room(progress):
    student = SimpleNamespace(cost=1.0)
    guide = FloorGuide(lambda: 0.1 / student.cost, lambda: student.cost, aim=2.0)
    for _ in range(40):
        student.cost *= max(0.8, guide.keep(progress))
    allowance = 2.0 if progress else 2.0 * CONFIG.first_allowance
    assert allowance <= 0.1 / student.cost <= allowance / CONFIG.smallest_cut


def test_it_cuts_no_farther_than_a_budget_needs():
    student = SimpleNamespace(cost=1.0)
    budget = SimpleNamespace(limits=[], keep=lambda _: min(1.0, 0.5 / student.cost))
    guide = FloorGuide(lambda: 0.0, lambda: student.cost, 1.0, budget)
    while guide.must_cut():
        student.cost *= max(0.8, guide.keep(0.0))
    assert student.cost == pytest.approx(0.5)


def test_snapshots_stay_few_and_spread_out_and_a_smaller_better_one_replaces_others():
    snapshots = []
    for number in range(1, 21):
        snapshots = with_snapshot(snapshots, Snapshot(None, 0.85**number, number))
    costs = [1.0, *(snapshot.cost for snapshot in snapshots)]
    assert len(snapshots) == CONFIG.most_snapshots
    assert costs[-1] == 0.85**20
    assert max(larger / smaller for larger, smaller in pairwise(costs)) < 3
    assert len(with_snapshot(snapshots, Snapshot(None, 0.01, 0.5))) == 1


def test_a_mild_start_leaves_a_snapshot_between_the_whole_model_and_the_floor():
    student = SimpleNamespace(cost=1.0)
    guide = FloorGuide(lambda: 0.1, lambda: student.cost, 1.0, starts_mildly=True)
    student.cost = guide.keep(0.0)
    assert student.cost == CONFIG.mild_cut
    assert guide.keep(0.0) < 0.5
