"""A table model as one ONNX graph: the network, the models beside it and their weighted sum."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from torch import Tensor, nn

from paring.backends.onnx.builder import TREES_DOMAIN, Builder
from paring.backends.onnx.exporter import save
from paring.serve.tables import FEATURES
from paring.sources.table import TableNetwork
from paring.tabular.kernel import Kernel
from paring.tabular.members import VOTE_FLOOR, Boosting, Forest, LinearModel
from paring.tabular.model import Member, Model
from paring.tabular.trees import Tree, boosted_tree, feature_thresholds, forest_tree, reachable


def write_onnx(model: Model, output_name: str, path: Path) -> Path:
    shape = model.network.shape
    features = ir.val(FEATURES, ir.DataType.FLOAT, ir.Shape(["batch", shape.features]))
    build = Builder.reading(features)
    terms = [(model.weight, _network(build, model.network, features))]
    terms += [(weight, _member(build, member, features)) for weight, member in model.members]
    result = build.op("Sum", *(build.op("Mul", scores, _floats(weight)) for weight, scores in terms))
    result.name, result.dtype = output_name, ir.DataType.FLOAT
    result.shape = ir.Shape(["batch", (shape.head or shape.encoder)[-1]])
    return save(build.model(result), path)


def _floats(values: Any) -> NDArray[np.float32]:
    return np.asarray(values.detach().numpy() if isinstance(values, Tensor) else values, np.float32)


def _network(build: Builder, network: TableNetwork, features: ir.Value) -> ir.Value:
    value = build.op("Mul", features, network.scale)
    for layer in (*network.encoder, *network.head):
        is_product = isinstance(layer, nn.Linear)
        value = build.op("Gemm", value, layer.weight, layer.bias, transB=1) if is_product else build.op("Relu", value)
    return build.op("Add", build.op("Mul", value, network.gain), network.shift)


def _member(build: Builder, member: Member, features: ir.Value) -> ir.Value:
    match member:
        case Kernel():
            return _kernel(build, member, features)
        case LinearModel():
            return build.op("Gemm", features, _floats(member.weights), _floats(member.bias))
        case Forest():
            votes = _trees(build, list(_forest_trees(member)), features)
            return build.op("Log", build.op("Add", votes, _floats(VOTE_FLOOR))) if member.classes else votes
        case Boosting():
            baseline = np.zeros(member.classes or 1)
            start = member.model._baseline_prediction.ravel()
            baseline[-len(start) :] = start
            return build.op("Add", _trees(build, list(_boosted_trees(member)), features), _floats(baseline))


def _kernel(build: Builder, kernel: Kernel, features: ir.Value) -> ir.Value:
    rows = build.op("Mul", features, _floats(kernel.scale))
    across = build.op("Gemm", rows, _floats(-2 * kernel.centres.T), _floats(kernel.centres.square().sum(1)))
    squares = build.op("Relu", build.op("Add", across, build.op("ReduceSumSquare", rows, np.array([1]))))
    distances = build.op("Sqrt", build.op("Mul", squares, _floats(3)))
    closeness = build.op("Mul", build.op("Add", distances, _floats(1)), build.op("Exp", build.op("Neg", distances)))
    straight = build.op("Gemm", rows, _floats(kernel.slopes), _floats(kernel.bias))
    return build.op("Gemm", closeness, _floats(kernel.weights), straight)


def _forest_trees(forest: Forest) -> Iterator[Tree]:
    for estimator in forest.model.estimators_:
        tree = reachable(forest_tree(estimator.tree_))
        yield replace(tree, values=tree.values / len(forest.model.estimators_))


def _boosted_trees(boosting: Boosting) -> Iterator[Tree]:
    """scikit-learn has no public way to these. Two classes have one tree a round, for the second."""
    for predictors in boosting.model._predictors:
        for output, predictor in zip(np.eye(boosting.classes or 1)[-len(predictors) :], predictors, strict=True):
            tree = reachable(boosted_tree(predictor.nodes))
            yield replace(tree, values=tree.values * output)


def _trees(build: Builder, trees: list[Tree], features: ir.Value) -> ir.Value:
    """The sum of the trees' leaves."""
    leaf = np.concatenate([tree.is_leaf for tree in trees])
    owner = np.repeat(np.arange(len(trees)), [len(tree.is_leaf) for tree in trees])
    number = np.concatenate([np.arange(len(tree.is_leaf)) for tree in trees])

    def of_branches(field: str) -> NDArray[Any]:
        return np.where(leaf, 0, np.concatenate([getattr(tree, field) for tree in trees]))

    thresholds = np.where(leaf, 0.0, np.concatenate([feature_thresholds(tree) for tree in trees]))
    values = np.concatenate([tree.values[tree.is_leaf] for tree in trees])
    stored = values != 0
    stored[~stored.any(1), 0] = True  # every leaf needs an entry
    entry, output = np.nonzero(stored)
    node = build.node(
        "TreeEnsembleRegressor",
        features,
        domain=TREES_DOMAIN,
        n_targets=values.shape[1],
        nodes_treeids=owner.tolist(),
        nodes_nodeids=number.tolist(),
        nodes_modes=np.where(leaf, "LEAF", "BRANCH_LEQ").tolist(),
        nodes_featureids=of_branches("feature").tolist(),
        nodes_values=thresholds.tolist(),
        nodes_truenodeids=of_branches("left").tolist(),
        nodes_falsenodeids=of_branches("right").tolist(),
        target_treeids=owner[leaf][entry].tolist(),
        target_nodeids=number[leaf][entry].tolist(),
        target_ids=output.tolist(),
        target_weights=values[entry, output].tolist(),
    )
    return node.outputs[0]
