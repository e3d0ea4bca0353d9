"""Any program as an objective: values go in as arguments, and metrics come back on standard output."""

import json
import os
import re
import shlex
import shutil
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np

from paring.errors import InputError
from paring.tuning.goal import NoScoreError
from paring.tuning.metric_lines import read_metrics
from paring.tuning.parent_watch import watching_parent
from paring.tuning.space_file import Parameter, suggest
from paring.tuning.trial import Trial

_PLACE = re.compile(r"\{([^{}]+)\}")
_OPTION = re.compile(r"--?[\w.-]+")
_KEPT_PIECES = 4096  # of the output's end, in which metrics are looked for
_PIECE_BYTES = 16_384


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    parameters: Sequence[Parameter]
    wanted: Sequence[str]  # the names of the metrics
    directory: Path

    def check(self, runs_here: bool) -> None:
        conditional = {parameter.name for parameter in self.parameters if parameter.when}
        for before, argument in pairwise(self.arguments):
            is_part = conditional.intersection(_PLACE.findall(argument)) and not _PLACE.fullmatch(argument)
            if is_part and _OPTION.fullmatch(before) and not argument.startswith("-"):
                raise InputError(
                    f"{argument!r} is sometimes left out, and it isn't clear whether {before} goes with it. "
                    f"Join the two as {before}={argument}, or move it."
                )
        if runs_here and not shutil.which(self.arguments[0]) and not _PLACE.search(self.arguments[0]):
            raise InputError(f"The command {self.arguments[0]!r} isn't found, or isn't executable.")

    def identity(self) -> dict[str, Any]:
        return {"command": list(self.arguments), "space": [asdict(parameter) for parameter in self.parameters]}

    def __call__(self, trial: Trial) -> dict[str, float]:
        arguments = self.filled(suggest(self.parameters, trial), trial.number)
        with trial.log.open("ab", buffering=0) as log:
            log.write(f"$ {shlex.join(arguments)}\n".encode())
            status, printed = self._run(arguments, log)
        if status:
            last = trial.log.read_bytes()[-2000:].decode(errors="replace").strip().splitlines()[-1]
            ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise ChildProcessError(f"The command {ending}; its last line was {last[:200]!r}.")
        return read_metrics(printed, self.wanted)

    def filled(self, values: Mapping[str, Any], number: int) -> list[str]:
        """Values replace their `{name}`. Those that have no place are added as `--name value`."""
        texts = {"trial": str(number)} | {name: _text(value) for name, value in values.items()}
        unused = {parameter.name for parameter in self.parameters} - values.keys()
        filled: list[str] = []
        for before, argument in pairwise(["", *self.arguments]):
            if not unused.intersection(_PLACE.findall(argument)):
                filled.append(_PLACE.sub(lambda place: texts.get(place[1], place[0]), argument))
            elif _PLACE.fullmatch(argument) and _OPTION.fullmatch(before):
                filled.pop()  # the option whose value it would have been
        placed = {name for argument in self.arguments for name in _PLACE.findall(argument)}
        return filled + [part for name in values if name not in placed for part in (f"--{name}", texts[name])]

    def _run(self, arguments: list[str], log: IO[bytes]) -> tuple[int, str]:
        """The exit status and the end of standard output. Both streams go to the log as they come."""
        pieces: deque[bytes] = deque(maxlen=_KEPT_PIECES)
        reading, writing = os.pipe()

        def copy() -> None:
            with os.fdopen(reading, "rb") as stream:
                while piece := stream.readline(_PIECE_BYTES):
                    pieces.append(piece)
                    log.write(piece)

        copier = threading.Thread(target=copy, daemon=True)
        copier.start()
        directory = self.directory if self.directory.is_dir() else None  # another machine may lack it
        try:
            with (
                os.fdopen(writing, "wb") as output,
                watching_parent(arguments, stdout=output, stderr=log, cwd=directory) as child,
            ):
                status = child.wait()
        except OSError as error:
            raise NoScoreError(f"The command can't be started: {error}.") from error
        copier.join(5)  # a daemon that it left may hold the pipe open
        return status, b"".join(pieces.copy()).decode(errors="replace")


def _text(value: Any) -> str:
    if isinstance(value, float):
        return np.format_float_positional(value, trim="0")  # argparse takes -1e-05 for an option
    return value if isinstance(value, str) else json.dumps(value)
