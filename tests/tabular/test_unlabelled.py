import numpy as np
import pytest
import sklearn
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import paring
from paring import InputError

ROWS = np.random.default_rng(0).normal(size=(300, 3))
SIDES = (ROWS[:, 0] > 0).astype(int)


def masked(labels, mark, known=50):
    return np.where(np.arange(300) < known, labels, mark)


@pytest.mark.parametrize(
    ("labels", "options", "classes"),
    [
        (masked(SIDES, -1), {}, [0, 1]),
        (masked(SIDES + (ROWS[:, 0] > 1), -1, 200), {}, [0, 1, 2]),
        (masked(np.array(["a", "b"], object)[SIDES], -1, 200), {}, ["a", "b"]),
        (masked(SIDES, -1, 200), {"minus_one": "unlabeled"}, [0, 1]),
        (masked(SIDES, -1), {"minus_one": "label"}, [-1, 0, 1]),
        (2 * SIDES - 1, {}, [-1, 1]),
        (ROWS[:, 0].round().clip(-2, 1), {}, [-2, -1, 0, 1]),
        (masked(ROWS[:, 0].round().clip(-1, 1), np.nan), {}, [-1, 0, 1]),
    ],
)
def test_minus_one_marks_unlabelled_rows_unless_it_is_plainly_a_class(quick, labels, options, classes):
    model = paring.ScarfClassifier(**quick, **options).fit(ROWS, labels)
    assert model.classes_.tolist() == classes
    assert model.report_.labelled == sum(label in classes for label in labels)


def test_minus_one_is_refused_where_it_could_be_either(command, tmp_path):
    with pytest.raises(InputError, match=r"-1 in 33% of the rows, which could be a class.*minus_one="):
        paring.ScarfClassifier().fit(ROWS, masked(SIDES, -1, 200))
    with pytest.raises(InputError, match="could be an amount"):
        paring.ScarfRegressor().fit(ROWS, masked(ROWS[:, 0] + 10, -1, 100))
    np.savetxt(tmp_path / "a.csv", np.c_[ROWS, masked(SIDES, -1)], "%g", ",", header="a,b,c,y", comments="")
    status, _, message = command("table", "fit", tmp_path / "a.csv", "--target", "y", "-o", tmp_path / "out")
    assert (status, "-1 in most rows" in message) == (2, True)


@pytest.mark.parametrize(
    ("kind", "labels", "folds"),
    [
        (paring.ScarfClassifier, masked(SIDES, -1), 2),
        (paring.ScarfClassifier, masked(SIDES, np.nan), KFold(2, shuffle=True, random_state=0)),
        (paring.ScarfClassifier, masked(np.array(["a", "b"])[SIDES], None), KFold(2, shuffle=True, random_state=0)),
        (paring.ScarfRegressor, masked(ROWS[:, 0], np.nan), KFold(2, shuffle=True, random_state=0)),
    ],
)
def test_a_grid_search_scores_the_rows_that_have_labels(quick, kind, labels, folds):
    search = GridSearchCV(kind(**quick), {"depth": [1]}, cv=folds, error_score="raise", refit=False)
    assert search.fit(ROWS, labels).best_score_ > 0.7


def test_unlabelled_rows_never_skip_the_earlier_steps_of_a_pipeline(small, quick):
    rows, others = 1000 + ROWS[:50], 1000 + ROWS[50:]
    classifier, encoder = paring.ScarfClassifier(**quick), paring.ScarfEncoder(**small)
    for pipeline, step in (
        (make_pipeline(StandardScaler(), classifier), "scarfclassifier"),
        (make_pipeline(StandardScaler(), encoder, LogisticRegression()), "scarfencoder"),
        (make_pipeline(StandardScaler(), make_pipeline(classifier)), "pipeline__scarfclassifier"),
    ):
        with pytest.raises(InputError, match="would skip the Pipeline's earlier steps"):
            pipeline.fit(rows, SIDES[:50], **{f"{step}__X_unlabeled": others})
    make_pipeline("passthrough", classifier).fit(rows, SIDES[:50], scarfclassifier__X_unlabeled=others)
    assert classifier.report_.unlabelled == 250
    with sklearn.config_context(enable_metadata_routing=True):
        steps = [("scale", StandardScaler()), ("model", classifier.set_fit_request(X_unlabeled=True))]
        routed = Pipeline(steps, transform_input=["X_unlabeled"]).fit(rows, SIDES[:50], X_unlabeled=others)
        assert routed.score(others, SIDES[50:]) > 0.85
    assert np.abs(classifier.fitted_.inputs.columns[0].knots).max() < 10
