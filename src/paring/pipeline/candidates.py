"""Planning, making and exporting the candidates of `compress`, from the mildest to the deepest."""

import math
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

from pydantic import TypeAdapter

from paring.distillation.budget import cost_of
from paring.distillation.run import distill, stages_for
from paring.graph.network import Network
from paring.options import CompressOptions
from paring.pipeline import describe
from paring.pipeline.budgets import Budget, Plan, budgets_of
from paring.pipeline.checking import Candidate
from paring.pipeline.finishing import Finisher
from paring.pipeline.forecast import outlook_for, why_not_pruned
from paring.pipeline.formats import WIDE_GROUPS
from paring.pipeline.job import sample_batches
from paring.pipeline.ladder import AIMS_WITH_LABELS, AIMS_WITHOUT_LABELS, Ladder, Rung
from paring.pipeline.outlook import FEWEST_BATCHES, Outlook
from paring.pipeline.pricing import Latency, count_weights, weight_prices
from paring.pipeline.search import search
from paring.pipeline.start import Run
from paring.pipeline.steering import Steering
from paring.runtime.manifest import MODEL_FILE
from paring.runtime.recipe import INT8, Recipe
from paring.train.journal import Journal
from paring.train.lessons import Lessons
from paring.train.loop import Period
from paring.train.rates import thawed
from paring.train.teacher import Teacher

# Shares of the time.
_STEERING_SHARE = 0.005  # for one pass of the teacher over the steering rows
_SEARCH_SHARE = 0.05
_RETRAINING_SHARE, _NARROW_RETRAINING_SHARE = 0.03, 0.3
_LEAST_STEERING_SECONDS = 2
_RISKY_LOAD = 0.5  # of int8 alone: a finer format is then made too, to fall back on
_STRAIN_FOR_A_BUDGET = 1.4  # so far past the floor the last rung goes, if that meets it
_RECIPE = TypeAdapter(Recipe)


class Workshop:
    """`recipe` is one to repeat, in place of the search."""

    def __init__(self, run: Run, options: CompressOptions, recipe: Recipe | None) -> None:
        self._run, self._job, self._options, self._given = run, run.job, options, recipe
        self._float, job = run.original.network.to(run.device), run.job
        self.notes: list[str] = []
        self._prices: dict[bool, Latency] = {}
        self._sample = sample_batches(job, run.device)
        self._teacher = Teacher(self._float, job.task, self._sample)
        self._steering = Steering(job, self._teacher, max(_LEAST_STEERING_SECONDS, options.seconds * _STEERING_SHARE))
        self._finisher = Finisher(run, self._sample, self._steering)
        self._weights = count_weights(self._float, tables=False)
        self._finishing = 0.0  # the seconds that rounding and exporting the whole model take

    def exact(self) -> Candidate:
        """Only the savings that change no answer."""
        return self._finisher.export(self._float, Recipe(precision=None))

    def plain(self) -> Candidate:
        """The whole model with 8-bit weights, which no result may be worse than."""
        self._run.progress("Quantizing the whole model")
        started = time.monotonic()
        self._run.original.exporter.prepare(self._float)
        converting = time.monotonic() - started
        recipe = Recipe(precision=WIDE_GROUPS if self._float.caches and not self._options.portable else INT8)
        made = self._finisher.export(self._finisher.rounded(self._float, recipe), recipe)
        # Each cut of channels needs a conversion of its own.
        cuts_channels = self._float.bundles() and (not self._float.caches or self._options.limits)
        self._finishing = time.monotonic() - started + converting * (2 if cuts_channels else -1)
        return made

    def candidates(self, plain: Candidate, milliseconds: float, period: Period) -> list[Candidate]:
        """`milliseconds` are the original's."""
        assert plain.recipe
        job, journal, made = self._job, self._run.journal, [plain]
        batches = (period.left() - self._finishing) / self._teacher.seconds_per_batch
        outlook = outlook_for(self._float, job, self._options, milliseconds, batches, next(self._run.folders))
        load = self._steering.load(plain.network)
        outlook = replace(outlook, tried={plain.recipe.precision: load})
        if load > _RISKY_LOAD and plain.recipe.precision == INT8 and WIDE_GROUPS in outlook.costs.times:
            finer = Recipe(precision=WIDE_GROUPS)
            made.insert(0, self._finisher.export(self._finisher.rounded(self._float, finer), finer))
        stored = journal.fact("recipe")
        recipe = _RECIPE.validate_python(stored) if stored else self._given or self._planned(outlook)
        journal.keep({}, recipe=_RECIPE.dump_python(recipe))
        narrow = recipe.is_narrow
        retraining = self._options.seconds * (_NARROW_RETRAINING_SHARE if narrow else _RETRAINING_SHARE)
        # A resumed run mustn't repeat the batches that it has had.
        with closing(Lessons(self._teacher, job.train, job.encoder, job.options.seed + int(journal.spent))) as lessons:
            # The pruned candidates together are about as much work to finish as the whole model was.
            training = Period.lasting(period.left() - self._finishing - retraining)
            rungs = self._distill(lessons, recipe, outlook, training) if recipe.cost < 1 else []
            for index, rung in enumerate(rungs):
                self._run.progress("Quantizing the pruned models")
                share = min(retraining, period.left() - self._finishing * rung.cost) / (len(rungs) - index)
                own = replace(recipe, cost=rung.cost, keep=count_weights(rung.network, tables=False) / self._weights)
                made += self._finisher.finished(rung.network, own, lessons, Period.lasting(share), Journal(None))
            left = period.left() - self._finishing * (1 + 2 * narrow)
            whole, rest = replace(recipe, cost=1.0, keep=1.0), Period.lasting(left if narrow else min(retraining, left))
            whole = whole if self._options.size else replace(whole, table_bits=8)
            is_new = all(it.recipe != whole for it in made) or self._finisher.retrains(whole, lessons, rest)
            if not rungs and whole.precision and is_new:
                again = self._finisher.finished(self._float, whole, lessons, rest, journal)
                made = [it for it in made if it.recipe != whole] + again
        return made

    def slowdown(self, candidate: Candidate) -> float:
        """Its time on the target machine, as a multiple of its time here."""
        return self._latency(candidate.recipe).slowdown(candidate.network.to_float()) if self._job.target else 1.0

    def _latency(self, recipe: Recipe | None) -> Latency:
        if (integer := bool(recipe and recipe.precision)) not in self._prices:
            self._prices[integer] = Latency(self._float, self._job, next(self._run.folders), integer)
        return self._prices[integer]

    def _planned(self, outlook: Outlook) -> Recipe:
        self._run.progress("Trying number formats")
        seconds = _SEARCH_SHARE * self._options.seconds * (outlook.batches >= FEWEST_BATCHES)
        outlook = search(outlook, self._float, self._sample, self._steering, seconds)
        limits, is_risky = self._options.limits, max(outlook.tried.values()) > _RISKY_LOAD
        best = next(it for it in outlook.ranked() if it.format or is_risky or not limits)
        # The outlook is rough, so it only says whether to prune. How far is found while training.
        prunes = outlook.can_prune and (bool(limits) or best.cost < 1 or not outlook.generates)
        if reason := why_not_pruned(self._float, math.inf if limits else outlook.batches):
            self.notes.append(reason)
            prunes = False
        recipe = Recipe(cost=min(best.cost, 0.99) if prunes else 1.0, precision=best.format)
        if not recipe.is_plain:
            return recipe
        return replace(recipe, table_bits=4 if "size" in limits else self._finisher.table_bits() if prunes else 8)

    def _distill(self, lessons: Lessons, recipe: Recipe, outlook: Outlook, period: Period) -> list[Rung]:
        job, run, journal = self._job, self._run, self._run.journal
        run.progress("Measuring what each part costs")
        prices = self._latency(recipe)
        student, full_cost = thawed(journal.recall("student") or self._float), cost_of(self._float, prices)
        self._teacher.enrol(student)
        plan = self._plan(student, prices, recipe)
        if plan and not plan.owes() and not journal.fact("distilling"):
            return []
        first, last = AIMS_WITHOUT_LABELS if job.labels is None else AIMS_WITH_LABELS
        last *= 1.0 if job.labels is None else job.task.likeness().reach
        room = max(0.25, 1 - outlook.rounding_load(recipe.precision) * recipe.is_narrow) ** 0.5
        aims = first * room, 1e9 if self._given else max(last, _STRAIN_FOR_A_BUDGET) if plan else last * room
        ladder = Ladder(
            student, lambda: self._steering.strain(student), lambda: cost_of(student, prices) / full_cost, aims, plan
        )
        for index, (cost, strain) in enumerate(journal.fact("rungs") or []):
            ladder.rungs.append(Rung(thawed(journal.recall(f"rung {index}") or student), cost, strain))
        period = journal.resumed("distilling", Period(time.monotonic(), period.end))
        batches = period.length / self._teacher.seconds_per_batch
        for _ in distill(
            student,
            lessons,
            pricing=plan or prices,
            guide=ladder,
            period=period,
            batches=batches,
            stages=stages_for(batches),
            seed=job.options.seed,
            progress=journal.keeping("distilling", {"student": student}, period, run.progress),
            size=lambda: cost_of(student, prices) / full_cost,
        ):
            ladder.add_rung()
            kept = {f"rung {index}": rung.network for index, rung in enumerate(ladder.rungs)} | {"student": student}
            journal.keep(kept, rungs=[(it.cost, it.strain) for it in ladder.rungs], distilling=period.done())
        if job.target and ladder.rungs:
            self.notes.append(describe.on_target(job.target, prices.slowdown(ladder.rungs[-1].network)))
        return ladder.rungs

    def _plan(self, student: Network, prices: Latency, recipe: Recipe) -> Plan | None:
        run, file = self._run, next(self._run.folders) / MODEL_FILE
        budgets = budgets_of(self._job, self._options, run.original, prices, prices, self._job.encoder)
        if self._given:
            budgets = [
                Budget(
                    "--recipe", recipe.keep * self._weights, partial(weight_prices, tables=False), str, binding=False
                )
            ]
        if not budgets:
            return None
        return Plan(
            student,
            budgets,
            prices,
            lambda it: run.original.exporter.write(self._finisher.rounded(it, recipe), file),
            refuses=False,
        )
