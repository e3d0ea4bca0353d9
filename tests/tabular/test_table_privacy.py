import json
import re
import warnings

import numpy as np
import onnx
import pandas as pd
import pytest
import safetensors.numpy
from onnx import numpy_helper

import paring
from paring import InputError
from paring.tabular.examples import Examples
from paring.tabular.export import write_onnx
from paring.tabular.kernel import fit_kernel
from paring.tabular.members import fit_boosting, fit_forest
from paring.tabular.model import Model
from paring.tabular.pretraining import untrained
from paring.tabular.settings import Settings

SECRET_AMOUNTS = [987654.31, 876543.27, 765432.19, 654321.13]


@pytest.fixture(scope="module")
def planted(orders):
    """Four customers of six rows each have marker words and values; `shared` is what five have."""
    rows = orders(60, 6)
    customer = pd.factorize(rows.email)[0]
    secret = np.take([*SECRET_AMOUNTS, 0], customer, mode="clip")
    return rows.drop(columns=["number", "code"]).assign(
        salary=50000.37 + 250 * customer,  # evenly spaced, so that a mean of five is one of them
        town=np.select([customer < 4, customer < 9], ["Secretville", "sharedtown"], "elsewhere"),
        note=[f"{'secretword' if who < 4 else 'plain'} remark {row}" for row, who in enumerate(customer)],
        weight=np.where(customer == 0, "secretly", (customer + 0.123).astype(str)),
        bonus=secret,
        debt=np.where(customer < 4, -secret, np.nan),
        worth=70000.77 + 131 * customer + secret,
    )


def numbers_in(file):
    if file.suffix == ".safetensors":
        return [tensor.ravel() for tensor in safetensors.numpy.load_file(file).values()]
    if file.suffix == ".onnx":
        graph = onnx.load(file).graph
        attributes = [attribute.floats for node in graph.node for attribute in node.attribute]
        return [*attributes, *(numpy_helper.to_array(tensor).ravel() for tensor in graph.initializer)]
    return [list(map(float, re.findall(r"(?<![\w.+/])\d+(?:\.\d+)?(?![\w+/])", file.read_text())))]


def assert_private(folder, rows):
    days = (pd.to_datetime(rows.born) - pd.Timestamp(0)).dt.days
    amounts = np.unique([*rows.salary, *rows.worth, *SECRET_AMOUNTS])
    for file in (path for path in folder.rglob("*") if path.is_file()):
        assert not re.search(rb"(?i)secret|surname|example\.com", file.read_bytes()), file.name
        numbers = np.abs(np.concatenate([[], *numbers_in(file)]))
        assert not np.isclose(numbers[numbers > 1e4, None], amounts, rtol=1e-7, atol=0).any(), file.name
    for column in json.loads((folder / "paring.json").read_text())["inputs"]["columns"]:
        assert not np.isin(column["knots"], [*days, *rows.amount, *np.arange(60) + 0.123]).any(), column["name"]


@pytest.fixture(scope="module")
def saved(planted, small, tmp_path_factory):
    model = paring.ScarfRegressor(**small, compare=False).fit(planted.drop(columns="worth"), planted.worth)
    return model.save(tmp_path_factory.mktemp("planted") / "model")


def test_a_saved_model_holds_what_five_customers_share_and_nothing_of_four(saved, planted):
    assert_private(saved, planted)
    assert "sharedtown" in (saved / "paring.json").read_text()
    assert np.isfinite(paring.load(saved).predict(planted)).all()


@pytest.mark.parametrize("action", [("pretrain",), ("fit", "--target", "churned", "--no-blend")])
def test_the_commands_write_nothing_of_four_customers(command, planted, few_rounds, action, tmp_path):
    planted.to_csv(tmp_path / "a.csv", index=False)
    assert command("table", *action, tmp_path / "a.csv", "--pretrain-steps", 2, "-o", tmp_path / "out")[0] == 0
    assert_private(tmp_path / "out", planted)


def test_a_compressed_model_holds_nothing_of_four_customers(saved, planted, tmp_path):
    result = paring.quantize(saved, planted, weight_bits=8, effort="none", time="2s")
    assert_private(result.save(tmp_path / "small"), planted)


def test_copies_of_a_row_count_as_one_person(orders, small, tmp_path):
    rows = orders(20, 1)[["salary", "born", "amount"]].assign(town=["secretville", *"ab" * 9, "a"], worth=1.5)
    folder = paring.ScarfEncoder(**small).fit(pd.concat([rows] * 50)).save(tmp_path / "encoder")
    assert_private(folder, rows)


def test_a_model_of_fewer_than_five_people_is_not_saved(small, tmp_path):
    rows = np.random.default_rng(0).normal(size=(30, 2))
    few_labels = paring.ScarfRegressor(**small).fit(rows[:4], rows[:4, 0], rows)
    for model in (few_labels, paring.ScarfEncoder(**small).fit(rows[:4])):
        with pytest.raises(InputError, match="fewer than 5 people"):
            model.save(tmp_path / "model")


def test_warnings_hold_no_training_value(saved, planted):
    new = planted.assign(town="unheard of")
    with warnings.catch_warnings(record=True, action="always") as caught:
        paring.load(saved).predict(new)
        paring.evaluate(saved, new)
    said = " ".join(str(warning.message) for warning in caught)
    assert "'town'" in said
    assert not re.search("sharedtown|elsewhere", said)


def leaves_and_thresholds(node, features):
    """The rows in each leaf of an ONNX tree ensemble, and its thresholds."""
    given = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    names = ("treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids")
    nodes = {
        (tree, number): rest for tree, number, *rest in zip(*(given[f"nodes_{name}"] for name in names), strict=True)
    }
    rows = {(tree, 0): np.arange(len(features)) for tree, _ in nodes}
    for (tree, number), (mode, feature, threshold, left, right) in nodes.items():
        if mode != b"LEAF":
            here = rows.pop((tree, number))
            goes_left = features[here, feature] <= threshold
            rows[tree, left], rows[tree, right] = here[goes_left], here[~goes_left]
    return list(rows.values()), given["nodes_values"]


@pytest.mark.parametrize("size", [1, 7])
@pytest.mark.parametrize("classes", [0, 3])
def test_every_leaf_has_five_groups_and_no_threshold_is_a_value_or_between_two(classes, size, tmp_path):
    generator, groups = np.random.default_rng(0), np.arange(280) // size
    features = (generator.normal(size=(280, 3))[groups] + generator.normal(0, 0.1, (280, 3))).astype(np.float32)
    values = generator.integers(3, size=280)[groups]
    known = Examples(features, values if classes else values.astype(float), classes, groups)
    members = ((1.0, fit_forest(known, generator, final=False)), (1.0, fit_boosting(known, generator)))
    model = Model(untrained(3, Settings(width=8)).with_head([classes or 1]), 1.0, members)
    graph = onnx.load(write_onnx(model, "scores", tmp_path / "model.onnx")).graph
    ensembles = [node for node in graph.node if node.op_type == "TreeEnsembleRegressor"]
    ordered = np.sort(features, 0)
    assert len(ensembles) == 2
    for leaves, thresholds in (leaves_and_thresholds(node, features) for node in ensembles):
        assert min(len(set(groups[rows])) for rows in leaves) == 5
        assert len(set(thresholds)) > 20
        assert not np.isin(np.float32(thresholds), [*ordered, *(ordered[1:] + ordered[:-1]) / 2]).any()


def test_every_centre_of_the_kernel_mixes_five_groups():
    generator, groups = np.random.default_rng(0), np.arange(120) // 10
    features = np.eye(12, dtype=np.float32)[groups]
    kernel = fit_kernel(Examples(features, groups % 2, 2, groups), features, groups, np.arange(12), generator)
    assert ((kernel.centres > 0).sum(1) == 5).all()
