"""What a user asked for, from Python or the command line."""

import time
from collections.abc import Mapping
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
    tokenizer: Any = None
    image_processor: Any = None


def request_of(kind: type[_Options], arguments: Mapping[str, Any]) -> Request[_Options]:
    """From all the arguments of `compress` or one of its kin."""
    folder = arguments["checkpoint"]
    return Request(
        arguments["model"],
        arguments["data"],
        arguments["eval_data"],
        kind.among(arguments),
        arguments["progress"] or (lambda _: None),
        Checkpoint(folder and Path(folder)),
        tokenizer=arguments["tokenizer"],
        image_processor=arguments["image_processor"],
    )
