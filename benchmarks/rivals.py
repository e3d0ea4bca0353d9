"""The rival tools, each as a function from a batch of arrays to the model's output."""

import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["NNCF_CI"] = "1"  # NNCF's own switch for its telemetry

import nncf
import numpy as np
import onnx
import openvino
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static

from paring.ir.capture.calling import Flat
from paring.ir.network import to_batch
from paring.serve.session import Feed, Session, file_megabytes
from paring.sources.source import Source
from paring.tasks.task import model_inputs

INT8_RIVAL = "ORT dynamic int8, per channel, `reduce_range`"
Runner = tuple[Callable[[Feed], np.ndarray], float]  # and its size in MB


def machine() -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "openvino", "nncf", "torch"))
    return f"{os.cpu_count()} cores of {torch.cpu.get_capabilities()['cpu_name']}; {libraries}"


def onnx_runner(file: Path, threads: int | None = None) -> Runner:
    return Session(file, threads, takes_turns=True), file_megabytes(file)


def rivals(source: Source, float_file: Path, calibration: list[Feed]) -> dict[str, Runner]:
    return {
        "PyTorch float": _pytorch(source),
        "ORT float": onnx_runner(float_file),
        "ORT dynamic int8, defaults": dynamic_int8(float_file, "defaults"),
        "ORT dynamic int8, per channel": dynamic_int8(float_file, "channel", per_channel=True),
        INT8_RIVAL: dynamic_int8(float_file, "reduced", per_channel=True, reduce_range=True),
        "NNCF int8 on OpenVINO": _nncf(float_file, calibration, nncf.ModelType.TRANSFORMER),
    }


def static_rivals(float_file: Path, calibration: list[Feed], threads: int | None = None) -> dict[str, Runner]:
    return {
        "ORT float": onnx_runner(float_file, threads),
        "ORT static int8, per channel, `reduce_range`": static_int8(float_file, calibration, threads),
        "NNCF int8 on OpenVINO": _nncf(float_file, calibration, None, threads),
    }


def _pytorch(source: Source) -> Runner:
    @torch.inference_mode()
    def run(feed: Feed) -> np.ndarray:
        return Flat(source.module, list(model_inputs(feed))).first(to_batch(feed)).numpy()

    return run, sum(parameter.nbytes for parameter in source.module.parameters()) / 1e6


def _without_shapes(float_file: Path) -> onnx.ModelProto:
    model = onnx.load(float_file)
    del model.graph.value_info[:]  # the quantizer transposes weights, then trips over their recorded shapes
    return model


def dynamic_int8(float_file: Path, name: str, threads: int | None = None, **options: bool) -> Runner:
    file = float_file.with_name(f"{name}.onnx")
    quantize_dynamic(_without_shapes(float_file), file, **options)
    return onnx_runner(file, threads)


def static_int8(float_file: Path, calibration: list[Feed], threads: int | None) -> Runner:
    feeds, file = iter(calibration), float_file.with_name("static.onnx")

    class Reader(CalibrationDataReader):
        def get_next(self) -> Feed | None:
            return next(feeds, None)

    options = {"per_channel": True, "reduce_range": True, "activation_type": QuantType.QUInt8}
    quantize_static(_without_shapes(float_file), file, Reader(), **options)
    return onnx_runner(file, threads)


def _nncf(float_file: Path, calibration: list[Feed], kind: nncf.ModelType | None, threads: int | None = None) -> Runner:
    core = openvino.Core()
    model = nncf.quantize(
        core.read_model(float_file),
        nncf.Dataset(calibration, model_inputs),
        model_type=kind,
        subset_size=len(calibration),
    )
    file = float_file.with_name("nncf.xml")
    openvino.save_model(model, file)
    compiled = core.compile_model(
        model,
        "CPU",
        {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False, "INFERENCE_NUM_THREADS": threads or 0},
    )
    return lambda feed: compiled(model_inputs(feed))[0], file.with_suffix(".bin").stat().st_size / 1e6
