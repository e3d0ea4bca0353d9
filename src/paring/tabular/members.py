"""The scikit-learn models that the network is blended with. Each is sized by the number of labels."""

import copy
import itertools
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import ensemble, linear_model
from sklearn.exceptions import ConvergenceWarning

from paring.serve.tables import Features
from paring.tabular.examples import Examples, Scores
from paring.tabular.sharing import FEWEST_GROUPS, count_groups
from paring.tabular.trees import boosted_tree, forest_tree, grid_cells, prune

VOTE_FLOOR = 0.02  # added to a forest's share of votes, so that its logarithm is finite
_MOST_ROWS = 20_000
_MOST_BOOSTED_CELLS = 20_000_000
_MOST_LEAVES = 1024
_SPLIT_CANDIDATES = 14  # with fewer, a branch often ends early because each would leave too small a leaf


@dataclass(frozen=True)
class LinearModel:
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
            return np.log(self.model.predict_proba(grid_cells(features)) + VOTE_FLOOR)
        return self.model.predict(grid_cells(features))[:, None]


@dataclass(frozen=True)
class Boosting:
    model: Any
    classes: int

    def scores(self, features: Features) -> Scores:
        if not self.classes:
            return self.model.predict(grid_cells(features))[:, None]
        logits = self.model.decision_function(grid_cells(features))
        return np.stack([np.zeros_like(logits), logits], 1) if logits.ndim == 1 else logits


def fit_linear(examples: Examples, generator: np.random.Generator) -> LinearModel:
    examples = examples.sample(_MOST_ROWS, generator)
    model = linear_model.LogisticRegression(max_iter=60) if examples.classes else linear_model.Ridge()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # stopping short only regularises
        model.fit(examples.features.astype(np.float64), examples.values)
    weights, bias = np.atleast_2d(model.coef_).T, np.atleast_1d(model.intercept_)
    return (
        LinearModel(np.pad(weights, ((0, 0), (1, 0))), np.pad(bias, (1, 0)))
        if examples.classes == 2
        else LinearModel(weights, bias)
    )


def fit_forest(examples: Examples, generator: np.random.Generator, final: bool) -> Forest:
    """Extremely randomised trees. A fold needs fewer of them than the `final` model."""
    examples = examples.sample(_MOST_ROWS, generator)
    least_share = 0.25 if examples.classes else 0.5
    kind = ensemble.ExtraTreesClassifier if examples.classes else ensemble.ExtraTreesRegressor
    model = kind(
        (150 if len(examples) <= 2000 else 75) // (1 if final else 3),
        max_features=float(np.clip(_SPLIT_CANDIDATES / examples.features.shape[1], least_share, 1)),
        max_leaf_nodes=_MOST_LEAVES,
        min_samples_leaf=FEWEST_GROUPS,
        random_state=generator.integers(2**31),
    )
    cells = grid_cells(examples.features)
    model.fit(cells, examples.values)
    for fitted in (estimator.tree_ for estimator in model.estimators_) if examples.is_grouped else ():
        tree = forest_tree(fitted)
        prune(tree, fitted.apply(cells), examples.groups)
        tree.left[tree.is_leaf] = tree.right[tree.is_leaf] = -1
    return Forest(model, examples.classes)


def fit_boosting(examples: Examples, generator: np.random.Generator) -> Boosting:
    features = examples.features.shape[1]
    examples = examples.sample(_MOST_BOOSTED_CELLS // features, generator)
    growth = max(1, len(examples) / 200) ** 0.25
    rounds = int(np.clip(200 * growth / max(examples.classes, 1), 20, 80 * growth))
    # Pruning is blind to the rounds that follow, so a leaf starts with about enough rows for its groups.
    rows_in_group = min(len(examples) / count_groups(examples.groups), 4)
    kind = ensemble.HistGradientBoostingClassifier if examples.classes else ensemble.HistGradientBoostingRegressor
    model = kind(
        max_iter=rounds,
        learning_rate=min(0.3, 6 * growth / rounds),
        max_depth=round(4 * growth),
        max_leaf_nodes=round(14 * growth),
        min_samples_leaf=round(max(4 * growth, FEWEST_GROUPS * rows_in_group)),
        l2_regularization=1.0,
        max_features=min(1.0, max(0.3, 3 / features)),
        max_bins=63 if len(examples) < 1000 else 255,
        early_stopping=False,
        random_state=generator.integers(2**31),
    )
    cells = grid_cells(examples.features).astype(np.float64)
    model.fit(cells, examples.values)
    for predictor in itertools.chain(*model._predictors) if examples.is_grouped else ():
        prune(boosted_tree(predictor.nodes), _boosted_leaves(model, predictor, cells), examples.groups)
    return Boosting(model, examples.classes)


def _boosted_leaves(model: Any, predictor: Any, cells: NDArray[np.float64]) -> NDArray[np.intp]:
    """Each row's leaf. scikit-learn has no way to ask, so a copy of the tree predicts its nodes' numbers."""
    numbering = copy.deepcopy(predictor)
    numbering.nodes["value"] = np.arange(len(numbering.nodes))
    return numbering.predict(cells, *model._bin_mapper.make_known_categories_bitsets(), 1).astype(np.intp)
