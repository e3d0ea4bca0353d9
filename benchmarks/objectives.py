"""Objectives for comparing samplers: look-up tables, and small scikit-learn models that are really trained."""

import warnings
from collections.abc import Callable
from functools import cache, partial

import duckdb
import numpy as np
import pandas as pd
from optuna import Trial
from sklearn import datasets, metrics
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor
from tables import data_folder

Objective = Callable[[Trial], float]


@cache
def _table(name: str) -> pd.DataFrame:
    return duckdb.read_parquet(str(data_folder() / "hpo" / "salinas2020" / f"{name}.parquet")).df()


def _nearest_row(task: str) -> Objective:
    """The table holds 5,000 random settings, so a setting scores as the nearest of them."""
    rows = _table("xgboost").query("task == @task")
    settings, errors = rows.filter(like="hp_"), rows.metric_error.to_numpy(float)
    points = ((settings - settings.min()) / (settings.max() - settings.min())).to_numpy(float)

    def objective(trial: Trial) -> float:
        point = [trial.suggest_float(name, 0, 1) for name in settings]
        return errors[np.square(points - point).sum(1).argmin()]

    return objective


def _architecture(task: str) -> Objective:
    errors = _table("nasbench201").query("task == @task").set_index([f"hp_x{edge}" for edge in range(6)]).metric_error
    known = errors.to_dict()
    return lambda trial: known[tuple(trial.suggest_categorical(f"edge{edge}", range(5)) for edge in range(6))]


def _support_vectors(trial: Trial) -> object:
    options = {"kernel": trial.suggest_categorical("kernel", ["rbf", "poly", "sigmoid"])}
    if options["kernel"] == "poly":
        options["degree"] = trial.suggest_int("degree", 1, 4)
    for name, low, high in (("C", 1e-2, 1e4), ("gamma", 1e-4, 10), ("epsilon", 1e-2, 100)):
        options[name] = trial.suggest_float(name, low, high, log=True)
    return SVR(max_iter=2000, **options)


def _tree(trial: Trial) -> object:
    return DecisionTreeRegressor(
        max_depth=trial.suggest_int("max_depth", 1, 20),
        min_samples_leaf=trial.suggest_int("min_samples_leaf", 1, 60, log=True),
        max_features=trial.suggest_float("max_features", 0.1, 1),
        ccp_alpha=trial.suggest_float("ccp_alpha", 1e-2, 1e3, log=True),
        random_state=0,
    )


def _boosting(trial: Trial) -> object:
    return HistGradientBoostingRegressor(
        learning_rate=trial.suggest_float("learning_rate", 1e-2, 1, log=True),
        max_leaf_nodes=trial.suggest_int("max_leaf_nodes", 2, 8),
        min_samples_leaf=trial.suggest_int("min_samples_leaf", 1, 100, log=True),
        l2_regularization=trial.suggest_float("l2", 1e-3, 100, log=True),
        max_features=trial.suggest_float("max_features", 0.1, 1),
        max_iter=12,
        max_bins=32,
        random_state=0,
    )


def _linear(trial: Trial) -> object:
    return SGDClassifier(
        "log_loss",
        penalty="elasticnet",
        alpha=trial.suggest_float("alpha", 1e-7, 1, log=True),
        l1_ratio=trial.suggest_float("l1_ratio", 0, 1),
        learning_rate=trial.suggest_categorical("schedule", ["constant", "invscaling", "adaptive"]),
        eta0=trial.suggest_float("eta0", 1e-5, 1, log=True),
        max_iter=trial.suggest_int("epochs", 2, 30),
        random_state=0,
    )


def _neighbours(trial: Trial) -> object:
    return make_pipeline(
        PCA(trial.suggest_int("components", 2, 30), whiten=trial.suggest_categorical("whiten", [False, True])),
        KNeighborsClassifier(
            trial.suggest_int("neighbours", 1, 100, log=True),
            weights=trial.suggest_categorical("weights", ["uniform", "distance"]),
            p=trial.suggest_int("p", 1, 2),
        ),
    )


def _trained(build: Callable[[Trial], object], data: str) -> Objective:
    """The squared error on 40% of a data set that comes with scikit-learn; of the probabilities, for classes."""
    rows, targets = getattr(datasets, f"load_{data}")(return_X_y=True)
    train, test, known, wanted = train_test_split(
        StandardScaler().fit_transform(rows), targets, test_size=0.4, random_state=0
    )

    def objective(trial: Trial) -> float:
        with warnings.catch_warnings(action="ignore"):
            model = build(trial).fit(train, known)
        predicted = model.predict_proba(test)[:, 1] if hasattr(model, "predict_proba") else model.predict(test)
        return metrics.mean_squared_error(wanted, predicted)

    return objective


def objectives() -> dict[str, Callable[[], Objective]]:
    return {
        **{f"XGBoost, {task}": partial(_nearest_row, task) for task in sorted(_table("xgboost").task.unique())},
        **{f"NAS-Bench-201, {it}": partial(_architecture, it) for it in sorted(_table("nasbench201").task.unique())},
        "SVR, diabetes": partial(_trained, _support_vectors, "diabetes"),
        "Tree, diabetes": partial(_trained, _tree, "diabetes"),
        "Boosting, diabetes": partial(_trained, _boosting, "diabetes"),
        "SGD, breast cancer": partial(_trained, _linear, "breast_cancer"),
        "Neighbours, breast cancer": partial(_trained, _neighbours, "breast_cancer"),
    }
