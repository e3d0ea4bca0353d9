import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import paring
from paring import InputError
from paring.tabular import examples, finetuning, problem
from paring.tabular.model import Model


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [paring.ScarfClassifier, paring.ScarfRegressor, paring.ScarfEncoder])
def test_scikit_learns_checks_pass(kind, quick, monkeypatch):
    monkeypatch.setattr(finetuning, "FEWEST_STEPS", 15)
    monkeypatch.setattr(examples, "ENOUGH_HELD_OUT", 1)
    options = {name: value for name, value in quick.items() if name in kind().get_params()}
    results = check_estimator(kind(**options | {"pretrain_steps": 1, "depth": 1, "learning_rate": 0.02}), on_fail=None)
    assert [(it["check_name"], it["exception"]) for it in results if it["status"] == "failed"] == []
    assert sum(it["status"] == "passed" for it in results) > 40


def test_new_rows_are_predicted_with_calibrated_probabilities(classifier, regressor, customers):
    rows, outcome, worth = customers(3000, 1)
    right, confidence = classifier.predict(rows) == outcome, classifier.predict_proba(rows).max(1)
    assert right.mean() > 0.9
    assert confidence.mean() == pytest.approx(right.mean(), abs=0.03)
    assert regressor.score(rows, worth) > 0.93
    assert (regressor.report_.labelled, regressor.report_.unlabelled) == (150, 250)


def test_the_report_compares_on_labels_that_no_model_saw(classifier, small):
    validation = classifier.report_.validation
    errors = {score.name: score.error for score in validation.scores}
    assert [gain.over for gain in validation.gains] == ["Network, from scratch", "Boosted trees"]
    for gain in validation.gains:
        assert gain.percent == pytest.approx(100 * (1 - errors[gain.of] / errors[gain.over]))
        assert gain.low <= gain.percent <= gain.high
    generator = np.random.default_rng(0)
    rows, labels = generator.normal(size=(50, 8)), generator.integers(2, size=50)
    guesser = paring.ScarfClassifier(**small).fit(np.tile(rows, (2, 1)), np.tile(labels, 2))
    assert min(score.error for score in guesser.report_.validation.scores) > 25


def test_the_blends_network_is_the_one_trained_alone(regressor, customers, small):
    rows, _, worth = customers(400, 0)
    state = torch.get_rng_state()
    alone = paring.ScarfRegressor(**small, blend=False, compare=False).fit(rows[:150], worth[:150], rows[150:])
    assert torch.equal(state, torch.get_rng_state())
    expected = alone.predict(rows)
    alone.fitted_ = replace(alone.fitted_, model=Model(regressor.fitted_.model.network))
    np.testing.assert_array_equal(alone.predict(rows), expected)


def test_one_saved_encoder_serves_several_targets_and_stays_as_it_is(customers, small, quick, tmp_path):
    rows, outcome, worth = customers(200, 0)
    encoder = paring.ScarfEncoder(**small).fit(rows)
    vectors, folder = encoder.transform(rows), encoder.save(tmp_path / "encoder")
    np.testing.assert_array_equal(paring.ScarfEncoder.load(folder).transform(rows), vectors)
    np.testing.assert_allclose(paring.load(folder).predict(rows), vectors, atol=1e-5)
    first = clone(paring.ScarfClassifier(encoder=encoder, **quick)).fit(rows, outcome)
    second = paring.ScarfRegressor(encoder=folder, **quick).fit(rows, worth)
    assert min(first.score(rows, outcome), second.score(rows, worth)) > 0.75
    np.testing.assert_array_equal(encoder.transform(rows), vectors)
    inline = paring.ScarfClassifier(**quick).fit(rows, outcome)
    np.testing.assert_array_equal(first.predict_proba(rows), inline.predict_proba(rows))


def test_grid_search_and_pipelines_work(small, quick):
    rows = np.random.default_rng(0).normal(size=(80, 3))
    labels = rows[:, 0] > 0
    pipeline = make_pipeline(StandardScaler(), paring.ScarfClassifier(**quick))
    search = GridSearchCV(pipeline, {"scarfclassifier__depth": np.arange(1, 3)}, cv=2, error_score="raise")
    assert search.fit(rows, labels).best_score_ > 0.8
    probe = make_pipeline(paring.ScarfEncoder(**small), StandardScaler(), LogisticRegression())
    assert probe.fit(rows, labels).score(rows, labels) > 0.8


def test_polars_frames_and_arrays_are_read_as_pandas_frames_are(classifier, customers, quick):
    rows, outcome, _ = customers(60, 1)
    frame = pl.DataFrame({name: rows[name].tolist() for name in rows}).with_columns(
        pl.col("Plan").cast(pl.Categorical), pl.col("Joined").cast(pl.Date), pl.col("Visits").fill_nan(None)
    )
    for given in (frame, rows.to_numpy(), rows.convert_dtypes(), rows[rows.columns[::-1]].rename(columns=str.upper)):
        np.testing.assert_allclose(classifier.predict_proba(given), classifier.predict_proba(rows))
    labels = [*outcome[:40], *[None] * 20]
    fits = (paring.ScarfClassifier(**quick).fit(*it) for it in ((frame, pl.Series(labels)), (rows, labels)))
    np.testing.assert_allclose(*(model.predict_proba(rows) for model in fits))


def test_a_missing_column_is_named_unless_it_was_left_out(classifier, customers):
    rows = customers(5, 1)[0]
    np.testing.assert_array_equal(classifier.predict_proba(rows.drop(columns="id")), classifier.predict_proba(rows))
    with pytest.raises(InputError, match="lacks: 'Plan'"):
        classifier.predict(rows.drop(columns="Plan"))


@pytest.mark.parametrize("cell", [np.nan, pd.NA, None, np.inf, -np.inf])
def test_unseen_categories_gaps_and_infinity_in_any_column_are_predicted(classifier, customers, cell):
    rows = customers(6, 1)[0].astype(object)
    for position in range(5):
        rows.iloc[position, position] = cell
    rows.loc[5, "Plan"] = "platinum"
    np.testing.assert_allclose(classifier.predict_proba(rows).sum(1), 1)


def test_each_kind_of_column_is_fitted_and_explained(quick):
    numbers = np.arange(60)
    labels = numbers % 2
    columns = {
        "amount": (labels + numbers / 100, "number"),
        "colour": (np.array(["red", "blue"])[labels], "category of 2 values"),
        "remark": ([f"{['bad', 'good'][n % 2]} thing {n}" for n in numbers], "text: its 2 commonest words"),
        "day": ([f"{2001 + 20 * (n % 2)}-03-{n // 3 + 1:02}" for n in numbers], "date: trend, weekday, season"),
        "same": (7, "left out: constant"),
        "nothing": (None, "left out: empty"),
        "CustomerID": (numbers * 3, "left out: an ID"),
        "code": ([f"X{n}" for n in numbers], "left out: an ID"),
    }
    rows = pd.DataFrame({name: cells for name, (cells, _) in columns.items()})
    assert paring.ScarfClassifier(**quick).fit(rows, labels).report_.columns == {k: v[1] for k, v in columns.items()}
    for names in (["amount"], ["colour", "remark"], ["remark"], ["day"]):
        assert paring.ScarfClassifier(**quick).fit(rows[names], labels).score(rows[names], labels) == 1
    with pytest.raises(InputError, match=r"anything to learn from: 'same' is left out: constant"):
        paring.ScarfClassifier(**quick).fit(rows[["same", "code"]], labels)
    coded = paring.ScarfEncoder(categorical=[1], pretrain_steps=1).fit(np.stack([numbers, labels], 1))
    assert coded.report_.columns["x1"] == "category of 2 values"


def test_a_class_of_one_row_survives_sampling_and_two_labels_are_enough(small, quick, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(129, 3))
    labels = np.where(np.arange(129) == 77, 2, rows[:, 0] > 0)
    monkeypatch.setattr(problem, "MOST_ROWS", 40)
    model = paring.ScarfClassifier(**small, batch_size=128).fit(rows, labels)
    assert (model.predict_proba(rows).shape, model.report_.labelled) == ((129, 3), 40)
    assert model.score(rows, labels) > 0.8
    two = paring.ScarfClassifier(**small).fit(rows[:2], ["a", "b"], rows)
    assert (list(two.predict(rows[:2])), two.report_.validation) == (["a", "b"], None)


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({}, [None] * 4, "missing in every row"),
        ({}, ["a", "a", None, "a"], "only one class, 'a'"),
        ({}, [0, 1, 0], "got 3 for 4 rows"),
        ({"corruption_rate": 1}, [0, 1, 0, 1], "above 0 and below 1"),
        ({"threshold": 3}, [0, 1, 0, 1], "needs the replacement 'uniform'"),
        ({"preset": "best"}, [0, 1, 0, 1], "one of default, paper"),
        ({"categorical": ["town"]}, [0, 1, 0, 1], "no column 'town'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, labels, message):
    with pytest.raises(InputError, match=message):
        paring.ScarfClassifier(**options).fit(np.eye(4), labels)


def test_memory_follows_the_batch_when_predicting_a_million_rows(quick, tmp_path):
    rows = np.random.default_rng(0).standard_normal((1_000_000, 12), np.float32)
    model = paring.ScarfRegressor(**quick | {"width": 16, "depth": 1}).fit(rows[:50], rows[:50, 0])
    served = paring.load(model.save(tmp_path / "model"))
    for predict in (model.predict, served.predict):
        tracemalloc.start()
        predictions = predict(rows)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(predictions) == len(rows)
        assert peak < 2 * predictions.nbytes + rows.nbytes / 10
