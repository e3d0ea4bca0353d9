"""The user's alternative to Paring, to show beside the result."""

from pathlib import Path

from paring.ir.network import Network
from paring.passes.candidate import Candidate
from paring.passes.run import Run
from paring.serve.timing import serving_feeds

_CALIBRATION_ROWS = 16


def stock_int8(run: Run, file: Path) -> list[Candidate]:
    """None for a source that Paring has made, which that quantizer can't read."""
    job, network = run.job, run.original.network
    if isinstance(job.source.module, Network):
        return []
    feeds, name = serving_feeds(job.encoder, job.validation, 1, _CALIBRATION_ROWS), job.backend.rival_name
    try:
        job.backend.open(job.backend.write_rival(run.original.file, network, feeds, file))(feeds[0])
    except Exception as error:  # its errors have no common base, and the run doesn't need it
        run.notes.append(f"{name} isn't shown, as its quantizer fails on this model: {type(error).__name__}.")
        return []
    return [Candidate(name=name, network=network, export=lambda: file)]
