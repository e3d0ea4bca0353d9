"""The user's alternative to Paring, to show beside the result."""

from pathlib import Path

from paring.backends.onnx.stock_int8 import write_stock_int8
from paring.ir.layers import Convolution
from paring.ir.network import Network
from paring.passes.candidate import Candidate
from paring.passes.run import Run
from paring.serve.session import Session
from paring.serve.timing import serving_feeds

NAME = "ONNX Runtime's int8"
_CALIBRATION_ROWS = 16


def stock_int8(run: Run, file: Path) -> list[Candidate]:
    """None for a source that Paring has made, which that quantizer can't read."""
    job, network = run.job, run.original.network
    if isinstance(job.source.module, Network):
        return []
    convolves = network.find(Convolution) and not any(network.sublayers()) and not network.caches
    feeds = serving_feeds(job.encoder, job.validation, 1, _CALIBRATION_ROWS)
    try:
        write_stock_int8(run.original.file, file, feeds if convolves else None)
        Session(file, 1)(feeds[0])
    except Exception as error:  # its errors have no common base, and the run doesn't need it
        run.notes.append(f"{NAME} isn't shown, as its quantizer fails on this model: {type(error).__name__}.")
        return []
    return [Candidate(name=NAME, network=network, export=lambda: file)]
