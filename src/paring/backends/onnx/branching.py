"""An encoder-decoder model in one file, whose encoder runs only for the first token of an answer."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from paring.backends.onnx.builder import Builder
from paring.serve.prompts import TEXT_SIDE
from paring.serve.session import PAST, PRESENT


def encode_once(model: ir.Model) -> None:
    """Give each output of the text's keys and values an input. If those aren't empty, they are used instead."""
    graph = model.graph
    stored = [value for value in graph.outputs if TEXT_SIDE in (value.name or "")]
    if not stored:
        return
    others = [value for value in graph.outputs if value not in stored]
    needed = _ancestors(others, lambda value: value not in stored)
    encoder = _ancestors(stored, lambda _: True) - needed
    moved, build = [node for node in graph if node in encoder], Builder(graph, "first token")
    given = [ir.val((value.name or "").replace(PRESENT, PAST), ir.DataType.FLOAT, _shape(value)) for value in stored]
    graph.inputs.extend(given)
    first = build.op("Equal", build.op("Shape", given[0], start=2, end=3), [0])
    copies = [ir.node("Identity", [value]) for value in given]
    branches = [ir.Graph([], [], nodes=nodes, name=name) for name, nodes in (("encoder", []), ("cached", copies))]
    choice = build.node("If", first, outputs=len(stored), then_branch=branches[0], else_branch=branches[1])
    for old, new, copy in zip(stored, choice.outputs, copies, strict=True):
        name, new.type, new.shape, copy.outputs[0].type = old.name, old.type, _shape(old), old.type
        old.name, copy.outputs[0].name = f"encoded {name}", f"cached {name}"
        new.name = name
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(moved)
    branches[0].extend(moved)
    branches[0].outputs.extend(stored)
    branches[1].outputs.extend(copy.outputs[0] for copy in copies)
    graph.sort()


def _shape(stored: ir.Value) -> ir.Shape:
    assert stored.shape is not None
    return ir.Shape(["batch", stored.shape[1], "cached_length", stored.shape[3]])


def _ancestors(values: Iterable[ir.Value], follows: Callable[[ir.Value], bool]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        if (node := pending.pop().producer()) is not None and node not in found:
            found.add(node)
            pending += [value for value in node.inputs if value is not None and follows(value)]
    return found
