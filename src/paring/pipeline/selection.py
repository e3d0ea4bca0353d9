"""Which candidate is shipped. The candidates are fixed by now, and only here do they meet the test set."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from paring.evaluation.sequence import check_in_order
from paring.passes.candidate import Candidate
from paring.passes.run import Run
from paring.pipeline.checking import Checker
from paring.serve.recipe import LOSSLESS

_FASTER, _SLOWER = 1.05, 0.95  # between them, a difference could be noise
_SECOND_TIMING = 4.0  # times as long as the first


@dataclass(frozen=True)
class Selection:
    chosen: Candidate
    candidates: list[Candidate]
    unmet: list[str]


@dataclass(frozen=True)
class Selector:
    """The `rivals` are timed beside the candidates, and never chosen."""

    run: Run
    checker: Checker
    rivals: list[Candidate]

    def last(self, candidates: list[Candidate], advice: str) -> Selection:
        """For a method that was told what to make. `advice` says how to lose less."""
        run, checker, chosen = self.run, self.checker, candidates[-1]
        checker.qualities |= {candidate: checker.quality(candidate) for candidate in candidates}
        checker.time([*self.rivals, *candidates])
        unmet = list(run.unmet)
        if missed := run.budgets.unmet(self._values(chosen)):
            unmet.append("{} can't be met: the nearest model {}.".format(*missed))
        max_drop = run.job.options.max_drop
        if max_drop is not None and checker.qualities[chosen].verdict == "missed":
            unmet.append(f"--max-drop {max_drop:g} isn't met. {advice}")
        return Selection(chosen, candidates, unmet)

    def best(self, candidates: list[Candidate], fallback: Callable[[Candidate], Candidate | None]) -> Selection:
        """The fastest that holds the floor; with budgets, the mildest that meets them. They go from the mildest on."""
        run, checker = self.run, self.checker
        held, miss = check_in_order(candidates, checker.quality_from_parts, strict=run.job.options.is_strict)
        checker.qualities |= dict(zip(candidates, [*held, *filter(None, [miss])], strict=False))
        holding = candidates[: len(held)]
        # The savings that change no answer are the last resort, or the mildest way to meet a budget.
        exact = run.candidate(run.network, LOSSLESS)
        first_miss = candidates[len(held) : len(held) + 1]
        if not holding and (guarded := fallback(exact)):
            candidates = [guarded, *candidates]
            holding = [guarded] if self._is_confirmed(guarded) else []
        if run.budgets.limits:
            chosen = self._mildest_within_budgets([exact, *holding])
        else:
            chosen = self._fastest(holding) or self._fastest([exact])
        listed = [exact, *candidates] if exact in checker.qualities else candidates
        chosen = chosen or checker.original
        return Selection(chosen, listed, self._unmet(chosen, first_miss))

    def _fastest(self, holding: list[Candidate]) -> Candidate | None:
        """None if there is no gain in any."""
        deepest = next((candidate for candidate in reversed(holding) if self._is_confirmed(candidate)), None)
        if deepest is None:
            return None
        singles = [candidate for candidate in holding if candidate.cascade is None]
        usable = self._timed([*singles[:1], *singles[-2:], deepest], _FASTER)
        return max(usable, key=self.checker.speedup, default=None)

    def _mildest_within_budgets(self, holding: list[Candidate]) -> Candidate | None:
        """Or else the nearest. Each is cheaper than the one before, so few need to be measured."""
        budgets = self.run.budgets

        def meets_budgets(candidate: Candidate) -> bool:
            return budgets.worst_excess(budgets.measure(candidate.network, candidate.file)) <= 1

        first = bisect_left(holding, True, key=meets_budgets)
        # The last timing is the one that is reported, and it may differ by chance.
        usable = self._timed([*holding[first : first + 3], holding[-1]], _SLOWER)
        if not usable:
            usable = self._timed([candidate for candidate in holding if candidate.cascade is None], _SLOWER)
        return min(usable, key=lambda item: max(1.0, budgets.worst_excess(self._values(item))), default=None)

    def _timed(self, finalists: list[Candidate], least_speedup: float) -> list[Candidate]:
        """Those that hold the floor and are fast enough."""
        checker = self.checker
        finalists = list(filter(self._is_confirmed, dict.fromkeys(finalists)))
        checker.time([*self.rivals, *finalists])
        if any(map(self._has_slow_rows, finalists)):  # a percentile of few runs may be chance
            checker.time([*self.rivals, *finalists], _SECOND_TIMING)
        fast = [candidate for candidate in finalists if checker.speedup(candidate) >= least_speedup]
        return [candidate for candidate in fast if not self._has_slow_rows(candidate)]

    def _has_slow_rows(self, candidate: Candidate) -> bool:
        """A cascade's hardest rows take longer than its last stage alone would."""
        own, originals = (self.checker.speeds[model][0].p95_ms for model in (candidate, self.checker.original))
        return candidate.cascade is not None and own > originals

    def _is_confirmed(self, candidate: Candidate) -> bool:
        """Whether its own file holds the floor. The verdict is no stronger than its place in the sequence allows."""
        quality, in_sequence = self.checker.quality(candidate), self.checker.qualities.get(candidate)
        if quality.verdict == "proven" and in_sequence and in_sequence.verdict == "likely":
            quality = replace(
                quality, verdict="likely", bound=in_sequence.bound, rows_to_prove=in_sequence.rows_to_prove
            )
        self.checker.qualities[candidate] = quality
        return quality.verdict == "proven" if self.run.job.options.is_strict else quality.holds

    def _values(self, candidate: Candidate) -> dict[str, float]:
        checker = self.checker
        speeds = checker.speeds[candidate][0], checker.speeds[checker.original][0]
        return self.run.budgets.measure(candidate.network, candidate.file, speeds=speeds)

    def _unmet(self, chosen: Candidate, first_miss: list[Candidate]) -> list[str]:
        budgets = self.run.budgets
        if not (missed := budgets.unmet(self._values(chosen))):
            return []
        said = "{} can't be met: the nearest model above the floor {}.".format(*missed)
        for candidate in first_miss:
            if budgets.worst_excess(budgets.measure(candidate.network, candidate.file)) <= 1:
                quality = self.checker.qualities[candidate]
                loss = f"{quality.drop:.2f} {quality.unit}"
                return [f"{said} One that meets it loses {loss}: raise --max-drop, or allow more --time."]
        return [f"{said} Loosen that, raise --max-drop, or allow more --time."]
