"""A model that could be shipped."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from paring.data.rows import Rows
from paring.ir.cascade import Cascade
from paring.ir.network import Network
from paring.passes.job import Job
from paring.report.measurements import Mixture, Module
from paring.serve.recipe import Recipe
from paring.tasks.task import Array


class Routed(NamedTuple):
    """A cascade's outputs for some rows, and the number of the stage that answered each."""

    outputs: Array
    stages: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Candidate:
    """Its file is written when it is first needed. For a cascade, `network` is the last stage."""

    name: str
    network: Network
    export: Callable[[], Path]
    steps: list[str] = field(default_factory=list)  # what was done, a sentence each
    recipe: Recipe | None = None
    cascade: Cascade | None = None
    # A cascade's stages, each in a file of its own, and how to put its outputs together from those of the files.
    # That tries its thresholds without exporting it. The function gets the rows, and any candidate's outputs on them.
    parts: dict[str, Path] = field(default_factory=dict)
    route: Callable[[Rows, Callable[["Candidate"], Array]], Routed] | None = None
    # A student that isn't cut out of the original has a job of its own, and a network that it started as.
    job: Job | None = None
    uncut: Network | None = None
    modules: list[Module] = field(default_factory=list)
    mixtures: list[Mixture] = field(default_factory=list)

    @cached_property
    def file(self) -> Path:
        return self.export()
