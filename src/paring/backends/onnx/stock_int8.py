"""ONNX Runtime's own int8, which is what a user gets without Paring."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static

from paring.serve.session import Feed
from paring.tasks.task import model_inputs


class _Feeds(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = map(model_inputs, feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def write_stock_int8(float_file: Path, file: Path, calibration: Sequence[Feed] | None) -> Path:
    """With fixed ranges if there are feeds for `calibration`, as convolutions need, and else with dynamic ones.

    It has a scale for each channel, and 7-bit weights so that no CPU saturates.
    """
    model = onnx.load(float_file)
    del model.graph.value_info[:]  # the quantizer transposes weights, then trips over their recorded shapes
    file.parent.mkdir(parents=True, exist_ok=True)
    with _quiet():
        if calibration:
            options = {"per_channel": True, "reduce_range": True, "activation_type": QuantType.QUInt8}
            quantize_static(model, file, _Feeds(calibration), **options)
        else:
            quantize_dynamic(model, file, per_channel=True, reduce_range=True)
    return file


@contextmanager
def _quiet() -> Iterator[None]:
    """The quantizer gives advice through the root logger, which would set that up and print."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
