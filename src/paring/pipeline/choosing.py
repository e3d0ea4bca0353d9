"""Choosing among the candidates that hold the floor: the fastest, or the mildest that meets the budgets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from paring.hardware.memory import megabytes_in_memory
from paring.options import CompressOptions
from paring.pipeline.budgets import WORDS
from paring.pipeline.checking import Candidate, Checker
from paring.pipeline.job import Job
from paring.pipeline.pricing import typical_feed

_LEAST_SPEEDUP, _SLOWER = 1.05, 0.95  # between them, a difference could be noise


@dataclass(frozen=True)
class Chooser:
    """For candidates that were timed. `slowdown` is the target machine's."""

    job: Job
    options: CompressOptions
    checker: Checker
    slowdown: Callable[[Candidate], float]
    _memories: dict[Path, float] = field(default_factory=dict)

    def best(self, holding: list[Candidate]) -> Candidate | None:
        """None if there is no gain in any."""
        if not self.options.limits:
            best = max(holding, key=self.checker.speedup, default=None)
            return best if best and self.checker.speedup(best) >= _LEAST_SPEEDUP else None
        # They come from the mildest on. The checked rows are too few to rank close ones by quality.
        usable = [it for it in holding if self.checker.speedup(it) >= _SLOWER]
        return min(usable, key=lambda it: max(1.0, self.shortfall(it)), default=None)

    def shortfall(self, candidate: Candidate) -> float:
        """How many times over the farthest budget it is."""
        return max(self.options.excess(*it) for it in self._values(candidate).items())

    def unmet(self, chosen: Candidate, candidates: list[Candidate]) -> str | None:
        values, limits = self._values(chosen), self.options.limits
        if not (missed := [name for name, value in values.items() if self.options.excess(name, value) > 1]):
            return None
        asked = " and ".join(f"--{name} {limits[name]:g}" for name in missed)
        reached = " and ".join(WORDS[name](values[name]) for name in missed)
        said = f"{asked} can't be met: the nearest model above the floor {reached}."
        for candidate in candidates:
            if self.checker.measured(candidate).speeds and self.shortfall(candidate) <= 1:
                quality = self.checker.quality(candidate)
                loss = f"{quality.drop:.2f} {quality.unit}"
                return f"{said} One that meets it loses {loss}: raise --max-drop, or allow more --time."
        return f"{said} Loosen that, raise --max-drop, or allow more --time."

    def _values(self, candidate: Candidate) -> dict[str, float]:
        measured, limits = self.checker.measured(candidate), self.options.limits
        if "memory" in limits and candidate.file not in self._memories:
            threads = self.options.serve_threads
            self._memories[candidate.file] = megabytes_in_memory(candidate.file, typical_feed(self.job), threads)
        own, originals = map(self.slowdown, (candidate, self.checker.original))
        values = {
            "speedup": self.checker.speedup(candidate) * originals / own,
            "latency": measured.speeds[0].median_ms * own,
            "size": measured.megabytes,
            "memory": self._memories.get(candidate.file, 0.0),
        }
        return {name: values[name] for name in limits}
