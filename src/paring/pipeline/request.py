"""What a user asked for, from Python or the command line."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from paring.options import Options
from paring.sources.opening import Model
from paring.train.checkpoint import Checkpoint
from paring.train.loop import Progress

_Options = TypeVar("_Options", bound=Options, covariant=True)


@dataclass(frozen=True)
class Request(Generic[_Options]):
    model: Model
    data: Any
    eval_data: Any
    options: _Options
    progress: Progress
    checkpoint: Checkpoint
    started: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, model: Model, data: Any, eval_data: Any, options: _Options) -> "Request[_Options]":  # type: ignore[misc]
        folder = Path(options.checkpoint) if options.checkpoint else None
        return cls(model, data, eval_data, options, options.progress or (lambda _: None), Checkpoint(folder))
