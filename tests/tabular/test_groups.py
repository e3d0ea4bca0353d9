import json

import numpy as np
import pandas as pd
import pytest

import paring
from paring import InputError
from paring.data.split import split_rows
from paring.data.tables import Table
from paring.report.tables import BLEND, BOOSTING, NETWORK
from paring.serve.tables import TableEncoder
from paring.tabular import problem
from paring.tabular.examples import Examples, folds, held_out_groups
from paring.tabular.problem import Reading, read_problem
from paring.tabular.targets import read_targets
from paring.tabular.validation import validate


def found(rows, **reading):
    table = Table.of(rows)
    return read_problem(table, read_targets(table, "churned", None), None, Reading(**reading), 0)


def test_coin_flips_of_customers_are_reported_as_a_guess(command, orders, few_rounds, tmp_path):
    orders(150, 3).to_csv(tmp_path / "a.csv", index=False)
    fit = ("table", "fit", tmp_path / "a.csv", "--target", "churned", "--pretrain-steps", 0, "--json", "-o")
    grouped = json.loads(command(*fit, tmp_path / "grouped")[1])
    assert grouped["validation"]["groups"] == 150
    assert grouped["validation"]["interval"][0] < 50 < grouped["validation"]["interval"][1]
    assert "Rows with the same 'email' belong together" in grouped["notes"][0]
    assert json.loads(command(*fit, tmp_path / "loose", "--no-group")[1])["validation"]["scores"][0]["error"] < 35
    status, _, message = command(*fit, tmp_path / "none", "--group", "client")
    assert (status, "no column 'client'" in message) == (2, True)


@pytest.mark.parametrize(
    ("kept", "size", "coin_for_each_row", "expected"),
    [
        ({"email": "contact"}, 30, True, "contact"),
        ({"name": "name"}, 30, True, "name"),
        ({"number": "PatientNo"}, 30, True, "PatientNo"),
        ({"number": "ref_id"}, 30, False, "ref_id"),
        ({"code": "a"}, 3, False, "a"),
        ({"code": "a", "born": "b"}, 8, True, "a"),
        ({"code": "a", "salary": "b"}, 30, False, "a"),
        ({"salary": "a", "born": "b"}, 3, True, "a"),
        ({"salary": "a"}, 3, False, "a"),
    ],
)
def test_groups_are_found_by_name_by_cells_or_by_what_their_rows_share(orders, kept, size, coin_for_each_row, expected):
    rows = orders(60, size).sample(frac=1, random_state=0)
    if coin_for_each_row:
        rows["churned"] = np.random.default_rng(1).permutation(rows.churned)
    read = found(rows[[*kept, "amount", "churned"]].rename(columns=kept))
    assert read.inputs.group == expected
    np.testing.assert_array_equal(pd.factorize(read.groups)[0], pd.factorize(rows.email)[0])


def test_groups_are_found_in_an_ignored_column_and_in_a_sample_of_a_long_table(orders, monkeypatch):
    rows = orders(2000, 3)
    monkeypatch.setattr(problem, "MOST_DESCRIBED_CELLS", 0)
    monkeypatch.setattr(problem, "FEWEST_DESCRIBED_ROWS", 600)
    assert len(set(found(rows[["email", "amount", "churned"]], ignore=["email"]).groups)) == 2000
    assert found(rows[["salary", "born", "amount", "churned"]]).inputs.group in ("salary", "born")


def test_of_several_columns_of_people_one_is_the_group_and_none_is_stored(orders):
    rows = orders(60, 6)[["number", "amount", "churned"]].rename(columns={"number": "customer_id"})
    read = found(rows.assign(session_id=rows.index // 2, employee=[f"e{row % 12}" for row in rows.index]))
    assert read.inputs.group == "customer_id"
    assert [column.name for column in read.inputs.columns] == ["amount"]


@pytest.mark.parametrize("noise", [0, 1])
def test_ordinary_categories_and_derived_columns_make_no_groups(noise):
    generator = np.random.default_rng(0)
    city, age = np.arange(600) % 40, generator.integers(18, 220, size=600)
    rows = pd.DataFrame(
        {
            "city": [f"town {number}" for number in city],
            "region": [f"region {number % 6}" for number in city],
            "store_id": generator.integers(30, size=600),
            "subject": generator.choice(list("abcdefghijklmnopqrstuvwxyz"), 600),
            "customer_type": generator.integers(12, size=600),
            "age": age,
            "birth_year": 2024 - age,
            "amount": generator.normal(size=600),
        }
    )
    for effect in (generator.normal(0, 2, 40)[city], age - 100):
        read = found(rows.assign(churned=effect + noise * generator.normal(size=600) > 0))
        assert (read.inputs.group, len(set(read.groups))) == (None, 600)
        assert read.columns["city"] == "category of 40 values"


def test_groups_are_given_as_a_column_or_as_values(orders, quick):
    rows = orders(20, 6)
    labels = rows.churned
    rows = rows[["number", "amount"]].rename(columns={"number": "batch"})
    by_column = paring.ScarfClassifier(group="batch", **quick).fit(rows, labels)
    by_values = paring.ScarfClassifier(**quick).fit(rows[["amount"]], labels, groups=rows.batch)
    assert by_column.report_.validation.groups == by_values.report_.validation.groups == 20
    np.testing.assert_array_equal(by_column.predict_proba(rows[["amount"]]), by_values.predict_proba(rows[["amount"]]))
    assert len(set(read_problem(Table.of(rows), None, Table.of(rows[["amount"]]), Reading(group=0), 0).groups)) == 21
    for groups, message in ((rows.batch[:7], "one value for each of the 120 rows"), (labels, "at least 5 of them")):
        with pytest.raises(InputError, match=message):
            paring.ScarfClassifier(**quick).fit(rows, labels, groups=groups)


@pytest.mark.parametrize("seed", range(5))
def test_every_split_keeps_groups_whole_and_every_class_in_training(seed):
    generator = np.random.default_rng(seed)
    groups, labels = generator.integers(12, size=200) * 7, generator.integers(2, size=200)
    for label, holders in ((2, [0]), (3, [7, 14]), (4, [14, 21]), (5, [21, 28])):
        labels[[generator.choice(np.flatnonzero((groups == group) & (labels < 2))) for group in holders]] = label
    examples = Examples(generator.normal(size=(200, 2)).astype(np.float32), labels, 6, groups)
    parts = [*folds(examples, generator), np.flatnonzero(held_out_groups(groups, 1 / 8, generator))]
    assert len(parts) == 6
    for rows in parts:
        assert not set(groups[rows]) & set(examples.without(rows).groups)
    assert all(set(examples.without(rows).values) == set(range(6)) for rows in parts[:-1])


def test_compressing_holds_out_whole_groups(orders):
    rows = orders(120, 3)
    rows = rows.assign(churned=rows.churned.where(rows.index % 3 == 1))
    split = split_rows(TableEncoder(found(rows).inputs).read(rows), None, np.random.default_rng(0))
    train, validation, test = (set(part.groups) for part in (split.train, split.validation, split.test))
    assert len(train) + len(validation) + len(test) == len(train | validation | test) == 120
    assert len(split.test) == len(test) >= 30
    assert None not in split.test.labels.tolist()


def intervals(wrong, groups):
    """Of a model and of boosted trees that are wrong on the first so many of 120 rows."""
    held = Examples(np.zeros((120, 1), np.float32), np.arange(120) % 2, 2, groups)
    logits = (np.eye(2)[held.values ^ (np.arange(120) < count)] for count in wrong)
    validation = validate(dict(zip((NETWORK, BOOSTING), logits, strict=True)), {NETWORK: 1.0}, held, 5)
    assert validation.gains[0].of == BLEND
    return validation.interval, validation.gains[0]


@pytest.mark.parametrize("wrong", [(0, 1), (0, 40), (1, 20), (3, 2), (20, 1), (2, 0)])
def test_no_interval_has_an_error_fall_by_more_than_all_of_it(wrong):
    (low, high), gain = intervals(wrong, np.arange(120))
    assert 0 <= low <= wrong[0] / 1.2 < high < 100
    assert -np.inf < gain.low <= gain.percent <= gain.high <= 100
    assert gain.low < 99


def test_intervals_count_groups_and_not_their_rows():
    widths = [np.ptp(intervals((24, 48), np.arange(120) // size)[0]) for size in (1, 4)]
    assert widths == pytest.approx([2 * 1.645 * 40 / np.sqrt(count / 2) for count in (120, 30)], rel=0.15)
