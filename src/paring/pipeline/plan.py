"""What a command asks of the run: its passes, and how a candidate is chosen."""

from collections.abc import Callable
from dataclasses import dataclass

from paring.passes.candidate import Candidate
from paring.passes.run import Pass
from paring.report.measurements import Report


@dataclass(frozen=True)
class Plan:
    passes: list[Pass]
    # How to lose less, for a method that ships its last candidate. With None, the test set chooses among them.
    advice: str | None = None
    keeps_cascade: bool = False  # the early stages of a source that is one stay in front of the result
    test_passes: Callable[[], float] = lambda: 1.0  # what testing the candidates costs, in runs of the original
    # From the float model with exact savings, something faster to try if no candidate holds the floor.
    fallback: Callable[[Candidate], Candidate | None] = lambda exact: None
    remarks: Callable[[Report], list[str]] = lambda report: []
