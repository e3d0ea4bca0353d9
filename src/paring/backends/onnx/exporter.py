"""Writing ONNX files.

torch's exporter takes seconds, so it runs once, on a skeleton with a stand-in for each of Paring's
modules. Every candidate with the same channels then only fills the stand-ins in.
"""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch.export import ExportedProgram

from paring.backends.onnx.branching import encode_once
from paring.backends.onnx.builder import OPSETS, Builder
from paring.backends.onnx.cascade import cascade_model
from paring.backends.onnx.first_stage import first_stage_model
from paring.backends.onnx.kernels import emit, emit_stack
from paring.backends.onnx.layers import multiply_by_table
from paring.backends.onnx.stand_ins import STAND_IN_DOMAIN, StandIn, set_cache_heads
from paring.errors import InputError, first_line
from paring.ir.capture.program import export_program
from paring.ir.cascade import Cascade, Stage
from paring.ir.embeddings import Embeddings
from paring.ir.experts import Experts
from paring.ir.first_stage import FirstStage
from paring.ir.layers import Linear
from paring.ir.network import Batch, Network
from paring.ir.quantized import TiedEmbedding
from paring.ir.stack import Stack
from paring.serve.prompts import cache_inputs, text_caches
from paring.serve.session import PAST, PRESENT
from paring.tasks.outputs import Outputs
from paring.tasks.sequences import ANSWER_IDS

# A protocol buffer holds at most 2 GB. Past this, the weights go in a file beside the model.
EXTERNAL_DATA_BYTES = 1_900_000_000


class OnnxExporter:
    """Writes any pruned or quantized descendant of one float network."""

    def __init__(self, network: Network, example: Batch, output_name: str, portable: bool = False) -> None:
        self._network, self.example, self._output_name = network.copy(sharing=network), example, output_name
        self.portable = portable
        self._skeletons: dict[tuple[int, ...], Any] = {}

    def write_original(self, program: ExportedProgram, path: Path) -> Path:
        return save(convert(program, list(self.example), self._output_name, self._network.outputs), path, apart=True)

    def write_cascade(self, cascade: Cascade, stage_files: Sequence[Path], path: Path) -> Path:
        return save(cascade_model(cascade, stage_files), path)

    def prepare(self, network: Network) -> Any:
        """The skeleton for a network with these channels. It holds sizes and constants, so each cut needs its own."""
        constants = {name: getattr(network.body, name).cpu() for name in network.coupling.constants}
        key = (*network.channels.values(), *(hash(constant.numpy().tobytes()) for constant in constants.values()))
        if key not in self._skeletons:
            resized = self._network.copy(sharing=self._network)
            resized.resize_channel_groups(network.channels)
            skeleton, example = resized.body, self.example
            for name, constant in constants.items():
                setattr(skeleton, name, constant)
            for name in {node.target for node in skeleton.graph.find_nodes(op="call_module")}:
                setattr(skeleton, name, StandIn(name, skeleton.get_submodule(name)))
            resized.cpu()  # only now, when it shares no weights
            model = convert(export_program(skeleton, example), list(example), self._output_name, network.outputs)
            self._skeletons[key] = ir.to_proto(model)
        return self._skeletons[key]

    def write(self, model: Stage, path: Path) -> Path:
        return save(
            first_stage_model(model, list(self.example)) if isinstance(model, FirstStage) else self._filled(model), path
        )

    def _filled(self, network: Network) -> ir.Model:
        model = ir.serde.deserialize_model(self.prepare(network))
        tied = [network.get_submodule(path) for path in network.ties().values()]
        for index, node in enumerate(list(model.graph)):
            if node.domain == STAND_IN_DOMAIN:
                name = node.attributes["name"].as_string()
                build = Builder(model.graph, str(index), before=node, portable=self.portable)
                inputs = [value for value in node.inputs if value is not None]
                part = network.body.get_submodule(name)
                if isinstance(part, Stack):
                    results = emit_stack(build, part, inputs)
                elif isinstance(part, Linear) and part in tied:
                    results = [multiply_by_table(build, part, inputs[0])]
                else:
                    results = [emit(build, part, inputs)]
                for old, result in zip(node.outputs, results, strict=True):
                    result.name, result.type = old.name, old.type
                    result.shape = None if isinstance(part, Embeddings) else old.shape  # folding narrows them
                    old.replace_all_uses_with(result, replace_graph_outputs=True)
                if isinstance(part, Stack):
                    set_cache_heads(part, inputs, results[1:])
                model.graph.remove(node, safe=True)
        model.opset_imports.pop(STAND_IN_DOMAIN, None)
        model.opset_imports.update({"": OPSETS[""]} if self.portable else OPSETS)
        passes.RemoveUnusedNodesPass()(model)
        parts = [node.target for node in network.body.graph.find_nodes(op="call_module")]
        # A weight that is read twice is stored once.
        if (
            len(set(parts)) < len(parts)
            or tied
            or any(isinstance(module, TiedEmbedding | Experts) for module in network.modules())
        ):
            passes.DeduplicateHashedInitializersPass()(model)
        return model


def convert(program: ExportedProgram, input_names: list[str], output_name: str, outputs: Outputs | None) -> ir.Model:
    """A captured program in standard ONNX operators, as torch exports it."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns of every optional package it lacks
    caches = cache_inputs(input_names)
    names = list(outputs.names) if outputs else [output_name]
    joined = ["all joined"] * (len(names) > 1)
    try:
        with warnings.catch_warnings(action="ignore"):
            converted = torch.onnx.export(
                program,
                input_names=input_names,
                output_names=[
                    *joined,
                    *names,
                    *(name.replace(PAST, PRESENT) for name in (*caches, *text_caches(caches))),
                ],
                opset_version=OPSETS[""],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise InputError(f"The model has no ONNX form: {cause} Replace that operation.") from error
    assert converted is not None
    model = converted.model
    if joined:
        model.graph.outputs.pop(0)
        passes.RemoveUnusedNodesPass()(model)
    passes.ClearMetadataAndDocStringPass()(model)  # it holds paths of this machine
    for value in model.graph.inputs:
        assert value.shape is not None
        length = "past_length" if value.name in caches else "length"
        masks = [name for name in input_names if name.endswith("attention_mask")]
        length = "total_length" if caches and value.name == masks[-1] else length
        length = "answer_length" if caches and value.name == ANSWER_IDS else length
        sizes = [size if isinstance(size, int) else length for size in value.shape]
        value.shape = ir.Shape(["batch", *sizes[1:]])
    return model


def save(model: ir.Model, path: Path, *, apart: bool = False) -> Path:
    """With `apart`, the weights go in a file beside it whatever their size, which is several times as quick."""
    encode_once(model)
    return _write(model, path, apart)


def _write(model: ir.Model, path: Path, apart: bool) -> Path:
    weights = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    path.parent.mkdir(parents=True, exist_ok=True)
    ir.save(model, path, external_data=f"{path.name}.data" if apart or weights > EXTERNAL_DATA_BYTES else None)
    return path


def in_one_file(file: Path, path: Path) -> Path:
    """A copy that holds its weights itself, if they fit."""
    model = ir.external_data.load_to_model(ir.load(file))
    return _write(model, path, apart=False)
