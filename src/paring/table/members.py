"""The scikit-learn models that the network is blended with. Each is sized by the number of labels."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import ensemble, linear_model
from sklearn.exceptions import ConvergenceWarning

from paring.runtime.tables import Features
from paring.table.examples import Examples, Scores

VOTE_FLOOR = 0.02  # added to a forest's share of votes, so that its logarithm is finite
_MOST_ROWS = 20_000
_MOST_BOOSTED_CELLS = 20_000_000
_MOST_LEAVES = 1024


@dataclass(frozen=True)
class Linear:
    weights: Scores  # (features, outputs)
    bias: Scores

    def scores(self, features: Features) -> Scores:
        return features @ self.weights + self.bias


@dataclass(frozen=True)
class Forest:
    model: Any
    classes: int

    def scores(self, features: Features) -> Scores:
        if self.classes:
            return np.log(self.model.predict_proba(features) + VOTE_FLOOR)
        return self.model.predict(features)[:, None]


@dataclass(frozen=True)
class Boosting:
    model: Any
    classes: int

    def scores(self, features: Features) -> Scores:
        if not self.classes:
            return self.model.predict(features)[:, None]
        logits = self.model.decision_function(features)
        return np.stack([np.zeros_like(logits), logits], 1) if logits.ndim == 1 else logits


def fit_linear(examples: Examples, generator: np.random.Generator) -> Linear:
    examples = examples.sample(_MOST_ROWS, generator)
    model = linear_model.LogisticRegression(max_iter=60) if examples.classes else linear_model.Ridge()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # stopping short only regularises
        model.fit(examples.features.astype(np.float64), examples.values)
    weights, bias = np.atleast_2d(model.coef_).T, np.atleast_1d(model.intercept_)
    return (
        Linear(np.pad(weights, ((0, 0), (1, 0))), np.pad(bias, (1, 0)))
        if examples.classes == 2
        else Linear(weights, bias)
    )


def fit_forest(examples: Examples, generator: np.random.Generator, final: bool) -> Forest:
    """Extremely randomised trees. A fold needs fewer of them than the `final` model."""
    examples = examples.sample(_MOST_ROWS, generator)
    kind = ensemble.ExtraTreesClassifier if examples.classes else ensemble.ExtraTreesRegressor
    model = kind(
        (150 if len(examples) <= 2000 else 75) // (1 if final else 3),
        max_features=max(0.25 if examples.classes else 0.5, examples.features.shape[1] ** -0.5),
        max_leaf_nodes=_MOST_LEAVES,
        random_state=generator.integers(2**31),
    )
    return Forest(model.fit(examples.features, examples.values), examples.classes)


def fit_boosting(examples: Examples, generator: np.random.Generator) -> Boosting:
    features = examples.features.shape[1]
    examples = examples.sample(_MOST_BOOSTED_CELLS // features, generator)
    growth = max(1, len(examples) / 200) ** 0.25
    rounds = int(np.clip(200 * growth / max(examples.classes, 1), 20, 80 * growth))
    kind = ensemble.HistGradientBoostingClassifier if examples.classes else ensemble.HistGradientBoostingRegressor
    model = kind(
        max_iter=rounds,
        learning_rate=min(0.3, 6 * growth / rounds),
        max_depth=round(4 * growth),
        max_leaf_nodes=round(14 * growth),
        min_samples_leaf=min(round(4 * growth), max(1, len(examples) // 10)),
        l2_regularization=1.0,
        max_features=min(1.0, max(0.3, 3 / features)),
        max_bins=63 if len(examples) < 1000 else 255,
        early_stopping=False,
        random_state=generator.integers(2**31),
    )
    return Boosting(model.fit(examples.features, examples.values), examples.classes)
