"""A short way to write ONNX nodes."""

from typing import Any

import numpy as np
import onnx_ir as ir

from paring.backends.onnx.portable import in_standard_operators

RUNTIME_DOMAIN, TREES_DOMAIN = "com.microsoft", "ai.onnx.ml"
OPSETS = {"": 21, RUNTIME_DOMAIN: 1}
_ALL_OPSETS = OPSETS | {TREES_DOMAIN: 3}


class Builder:
    """Adds nodes to a graph. Inputs may be values, or tensors and arrays, which become initializers."""

    def __init__(self, graph: ir.Graph, prefix: str, before: ir.Node | None = None, portable: bool = False) -> None:
        self.portable = portable  # it writes standard operators only
        self.graph = graph
        self._prefix = prefix
        self._before = before
        self._count = 0

    @classmethod
    def reading(cls, *inputs: ir.Value) -> "Builder":
        """For a graph of its own, which `model` finishes."""
        return cls(ir.Graph(inputs, [], nodes=[], opset_imports={"": OPSETS[""]}, name="paring"), "paring")

    def model(self, *outputs: ir.Value) -> ir.Model:
        """Outputs that have no type are floats."""
        for output in outputs:
            output.dtype = output.dtype or ir.DataType.FLOAT
        self.graph.outputs.extend(outputs)
        self.graph.opset_imports.update({node.domain: _ALL_OPSETS[node.domain] for node in self.graph})
        return ir.Model(self.graph, ir_version=10, producer_name="paring")

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        if self.portable and (attributes.pop("domain", None) or kind == "QLinearConv"):
            return in_standard_operators(self, kind, *inputs, **attributes)
        return self.node(kind, *inputs, **attributes).outputs[0]

    def node(self, kind: str, *inputs: Any, domain: str = "", outputs: int = 1, **attributes: Any) -> ir.Node:
        values = [item if item is None or isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        node = ir.node(kind, values, attributes, domain=domain, num_outputs=outputs, name=self._name(kind))
        for output in node.outputs:
            output.name = self._name(kind.lower())
        if self._before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self._before, node)
        return node

    def constant(self, content: Any) -> ir.Value:
        if hasattr(content, "detach"):  # a tensor: profiling a machine needs no torch
            content = content.detach().cpu().numpy()
        tensor = ir.tensor(np.asarray(content, order="C"), name=self._name("constant"))
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def _name(self, kind: str) -> str:
        self._count += 1
        return f"{self._prefix}/{kind}_{self._count}"
