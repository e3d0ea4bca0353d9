"""scikit-learn's trees as plain arrays, and pruning them so that no leaf or threshold is about a few people."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paring.serve.tables import Features
from paring.tabular.sharing import FEWEST_GROUPS, Groups

_CELLS_PER_UNIT = 64  # a power of two, so that float32 holds the edges of the cells exactly


@dataclass(frozen=True)
class Tree:
    """An entry for each node, with children after their parent. A row goes left where it is at most the threshold."""

    is_leaf: NDArray[np.bool_]
    feature: NDArray[Any]
    threshold: NDArray[np.float64]
    left: NDArray[Any]
    right: NDArray[Any]
    values: NDArray[np.float64]  # (nodes, outputs)


def grid_cells(features: Features) -> Features:
    """What trees are fitted on: each feature's cell in a fixed grid, so that no threshold is drawn from a value."""
    return np.ceil(features * _CELLS_PER_UNIT)


def feature_thresholds(tree: Tree) -> Features:
    """The edges of the grid that split features as the tree's thresholds split cells."""
    return (np.floor(tree.threshold) / _CELLS_PER_UNIT).astype(np.float32)


def forest_tree(fitted: Any) -> Tree:
    """All but `is_leaf` are views, so that pruning changes the `fitted` tree."""
    left, right = fitted.children_left, fitted.children_right
    return Tree(left < 0, fitted.feature, fitted.threshold, left, right, fitted.value[:, 0])


def boosted_tree(nodes: NDArray[Any]) -> Tree:
    """All are views."""
    is_leaf, values = nodes["is_leaf"].view(bool), nodes["value"][:, None]
    return Tree(is_leaf, nodes["feature_idx"], nodes["num_threshold"], nodes["left"], nodes["right"], values)


def prune(tree: Tree, leaves: NDArray[Any], groups: Groups) -> None:
    """Take out, in place, each split that has fewer than `FEWEST_GROUPS` groups on a side.

    `leaves` and `groups` are those of the training rows.
    """
    rows = np.bincount(leaves, minlength=len(tree.is_leaf))
    in_small_leaf = rows[leaves] < FEWEST_GROUPS * np.bincount(groups).max()
    members: dict[int, set[int]] = {}
    for leaf, group in zip(leaves[in_small_leaf].tolist(), groups[in_small_leaf].tolist(), strict=True):
        members.setdefault(leaf, set()).add(group)
    rare = {leaf: found for leaf, found in members.items() if len(found) < FEWEST_GROUPS}
    for node in np.flatnonzero(~tree.is_leaf)[::-1].tolist():
        left, right = int(tree.left[node]), int(tree.right[node])
        if left in rare and right in rare:
            tree.is_leaf[node], rows[node] = True, rows[left] + rows[right]
            tree.values[node] = np.average(tree.values[[left, right]], 0, rows[[left, right]])
            if len(together := rare[left] | rare[right]) < FEWEST_GROUPS:
                rare[node] = together
        elif left in rare or right in rare:
            # The other child takes the node's place, and with it the rare side's rows.
            for array in (getattr(tree, field.name) for field in fields(tree)):
                array[node] = array[right if left in rare else left]


def reachable(tree: Tree) -> Tree:
    """A copy without the nodes that pruning cut off."""
    kept, level = np.zeros(len(tree.is_leaf), bool), np.zeros(1, np.intp)
    while len(level):
        kept[level] = True
        branches = level[~tree.is_leaf[level]]
        level = np.concatenate([tree.left[branches], tree.right[branches]])
    numbers = kept.cumsum() - 1
    left, right = numbers[tree.left[kept]], numbers[tree.right[kept]]
    return Tree(tree.is_leaf[kept], tree.feature[kept], tree.threshold[kept], left, right, tree.values[kept])
