"""Judging a file against the user's budgets. Every command does it here, by measuring."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from paring.ir.counting import count_weights
from paring.ir.network import Network
from paring.options import flag_of
from paring.passes.job import Job, typical_feed
from paring.passes.original import Original
from paring.serve.session import file_megabytes
from paring.serve.timing import Speed

TIMED = ("latency", "latency_p95", "speedup")
_TIMING_SECONDS = 1.5
_WORDS: dict[str, Callable[[float], str]] = {
    "parameters": "has {:,.0f}".format,
    "size": "is {:.6g} MB".format,
    "memory": "takes {:.3g} MB".format,
    "latency": "takes {:.3g} ms".format,
    "latency_p95": "takes {:.3g} ms at the 95th percentile".format,
    "speedup": "gives {:.2f}x".format,
}


def in_words(name: str, value: float) -> str:
    """What a model with this value is or does, to follow its name."""
    return _WORDS[name](value)


@dataclass
class Budgets:
    """`slowdown` is a network's time on the target machine, as a multiple of its time here.

    A `student` that isn't cut out of the original has a job and a slowdown of its own.
    """

    job: Job
    original: Original
    slowdown: Callable[[Network], float]
    student: tuple[Job, Callable[[Network], float]] | None = None
    _memories: dict[Path, float] = field(default_factory=dict)

    @property
    def limits(self) -> dict[str, float]:
        return self.job.options.limits

    def asked(self, name: str) -> str:
        """As it is typed."""
        return f"{flag_of(name)} {self.limits[name]:.10g}"

    def excess(self, name: str, value: float) -> float:
        """How many times over that budget a model with this value is."""
        return self.limits[name] / value if name == "speedup" else value / self.limits[name]

    def worst_excess(self, values: Mapping[str, float]) -> float:
        """At most 1 if all are met."""
        return max((self.excess(name, value) for name, value in values.items()), default=0.0)

    def unmet(self, values: Mapping[str, float]) -> tuple[str, str] | None:
        """The budgets that these values miss, and what the model does instead."""
        missed = [name for name, value in values.items() if self.excess(name, value) > 1]
        if not missed:
            return None
        return " and ".join(map(self.asked, missed)), " and ".join(in_words(name, values[name]) for name in missed)

    def measure(
        self,
        network: Network,
        file: Path,
        names: Collection[str] | None = None,
        speeds: tuple[Speed, Speed] | None = None,
    ) -> dict[str, float]:
        """Its value for each budget, or for those `names`. `speeds` are its own and the original's, if known."""
        job, slowdown = self.student or (self.job, self.slowdown)
        names = list(self.limits if names is None else names)
        values = {"size": file_megabytes(file)}
        if "parameters" in names:
            values["parameters"] = count_weights(network, tables=True)
        if "memory" in names:
            if file not in self._memories:
                self._memories[file] = job.backend.megabytes_in_memory(file, typical_feed(job))
            values["memory"] = self._memories[file]
        if any(name in TIMED for name in names):
            own, originals = speeds or self._time(file, job)
            factor = slowdown(network)
            values["latency"], values["latency_p95"] = own.mean_ms * factor, own.p95_ms * factor
            values["speedup"] = originals.mean_ms * self.slowdown(self.original.network) / values["latency"]
        return {name: values[name] for name in names}

    def _time(self, file: Path, job: Job) -> tuple[Speed, Speed]:
        """The original is only timed if a speed-up needs it."""
        files = [self.original.file, file] if "speedup" in self.limits else [file]
        encoder, sizes = self.job.encoder, [job.options.batch_size]
        speeds = job.backend.time({path: path for path in files}, encoder, job.validation, sizes, _TIMING_SECONDS)
        return speeds[file][0], speeds[files[0]][0]
