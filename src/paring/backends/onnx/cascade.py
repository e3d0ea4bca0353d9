"""A cascade as one ONNX graph. Each later stage lies in an `If`, and runs only on the rows that reach it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from paring.backends.onnx.builder import Builder
from paring.ir.cascade import CERTAIN, NO_CHOICE, Cascade, Gate

Inputs = dict[str, ir.Value]


def cascade_model(cascade: Cascade, stage_files: Sequence[Path]) -> ir.Model:
    """It has the inputs and outputs of its last stage's file."""
    models = [ir.load(file) for file in stage_files]
    last = models[-1].graph
    inputs, outputs = (
        [ir.Value(name=v.name, type=v.type, shape=v.shape) for v in side] for side in (last.inputs, last.outputs)
    )
    opsets = {domain: version for model in models for domain, version in model.opset_imports.items()}
    graph = ir.Graph(inputs, [], nodes=[], opset_imports=opsets, name="cascade")

    def from_stage(number: int, build: Builder, given: Inputs, before: ir.Value | None) -> ir.Value:
        """As `Cascade.logits`."""
        exit = cascade.exits[number]
        logits = _inline(build, models[number].graph, given, f"stage {number + 1}", graph)
        if exit.scale != 1:
            logits = build.op("Mul", logits, np.float32(exit.scale))
        if before is not None and exit.carry:
            logits = build.op("Add", logits, build.op("Mul", before, np.float32(exit.carry)))
        if number == len(models) - 1:
            return logits
        is_unsure = build.op("Less", _margins(build, cascade.gate, logits, given), np.float32(exit.threshold))
        unsure = build.op("Reshape", build.op("NonZero", is_unsure), [-1])
        onward, done = (
            Builder(ir.Graph([], [], nodes=[], name=name), name)
            for name in (f"to stage {number + 2}", f"done at stage {number + 1}")
        )
        passed_on = {name: onward.op("Gather", value, unsure) for name, value in given.items()}
        later = from_stage(number + 1, onward, passed_on, onward.op("Gather", logits, unsure))
        _finish(onward, onward.op("ScatterND", logits, onward.op("Unsqueeze", unsure, [1]), later))
        _finish(done, done.op("Identity", logits))
        any_unsure = build.op("Greater", build.op("Size", unsure), 0)
        return build.op("If", any_unsure, then_branch=onward.graph, else_branch=done.graph)

    build = Builder(graph, "cascade")
    logits = from_stage(0, build, {str(value.name): value for value in inputs}, None)
    results = [logits]
    if len(outputs) > 1:
        results = list(build.node("Split", logits, outputs=len(outputs), axis=1, num_outputs=len(outputs)).outputs)
    for result, output in zip(results, outputs, strict=True):
        result.name, result.type, result.shape = output.name, output.type, output.shape
    graph.outputs.extend(results)
    model = ir.Model(graph, ir_version=models[-1].ir_version, producer_name="paring")
    passes.DeduplicateHashedInitializersPass()(model)  # stages can have the same embedding table
    passes.RemoveUnusedNodesPass()(model)
    return model


def _finish(branch: Builder, result: ir.Value) -> None:
    result.dtype = ir.DataType.FLOAT
    branch.graph.outputs.append(result)


def _inline(build: Builder, stage: ir.Graph, given: Inputs, name: str, outermost: ir.Graph) -> ir.Value:
    """Move a stage's nodes here and its weights to the `outermost` graph. Returns its outputs, joined."""
    nodes, weights, results = list(stage), list(stage.initializers.values()), list(stage.outputs)
    stage.outputs.clear()
    stage.initializers.clear()
    for value in stage.inputs:
        value.replace_all_uses_with(given[str(value.name)])
    for node in ir.traversal.RecursiveGraphIterator(stage):
        node.name = f"{name}/{node.name}"
        for value in node.outputs:
            # Fewer rows reach it than the batch has, so its recorded shapes would mislead the runtime.
            value.name, value.shape = f"{name}/{value.name}", None
    for weight in weights:
        weight.name = f"{name}/{weight.name}"
        outermost.register_initializer(weight)
    stage.remove(nodes)
    build.graph.extend(nodes)
    return results[0] if len(results) == 1 else build.op("Concat", *results, axis=1)


def _margins(build: Builder, gate: Gate, logits: ir.Value, given: Inputs) -> ir.Value:
    """As `Gate.margins`."""
    op = build.op
    if gate.kind == "labels":
        return op("ReduceMin", op("Abs", logits), [1], keepdims=0)
    if gate.kind == "span":
        real = op("Unsqueeze", op("Cast", given["attention_mask"], to=ir.DataType.BOOL), [1])
        logits = op("Where", real, op("Reshape", logits, [0, 2, -1]), np.float32(NO_CHOICE))
    best = build.node("TopK", logits, [2], outputs=2).outputs[0]
    margins = op("MatMul", best, np.array([1, -1], np.float32))
    if gate.kind == "class":
        return margins
    if gate.kind == "tags":
        real = op("Cast", given["attention_mask"], to=ir.DataType.BOOL)
        counted = op("And", real, op("Gather", gate.deciding_tokens, given["input_ids"]))
        margins = op("Where", counted, margins, np.float32(CERTAIN))
    return op("ReduceMin", margins, [1], keepdims=0)
