"""Checking a path of candidates, so that the verdict's error rates hold for whichever one is chosen."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from paring.report.measurements import Quality

Candidate = TypeVar("Candidate")


def check_in_order(
    candidates: Iterable[Candidate], quality_of: Callable[[Candidate], Quality], *, strict: bool = False
) -> tuple[list[Quality], Quality | None]:
    """The qualities of the first candidates, as far as they hold the floor, and that of the first that doesn't.

    This is fixed-sequence testing: the order must be set without the test rows, from the mildest on, and no
    candidate after a miss is looked at. A wrong verdict anywhere then needs a wrong one on the first bad
    candidate, so the path can be as long and fine as is useful. For the same reason, a candidate is proven
    only if all before it are. With `strict`, only proven ones hold.
    """
    held: list[Quality] = []
    for candidate in candidates:
        quality = quality_of(candidate)
        if quality.verdict == "proven" and held and held[-1].verdict == "likely":
            quality = replace(quality, verdict="likely", bound=held[-1].bound, rows_to_prove=held[-1].rows_to_prove)
        if not quality.holds or (strict and quality.verdict != "proven"):
            return held, quality
        held.append(quality)
    return held, None
