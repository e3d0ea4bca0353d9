"""The main job as a list of passes: quantize, label, train a first stage, prune, quantize again, and cascade."""

import math
from dataclasses import dataclass

from paring.cascade.passes import Cascades
from paring.ir.blocks import split_into_blocks
from paring.options import CompressOptions
from paring.passes.candidate import Candidate
from paring.passes.labelling import Labelling
from paring.passes.run import Pass, Run
from paring.pipeline.formats import choose_format
from paring.pipeline.plan import Plan
from paring.pruning.to_the_floor import NO_TIME, Pruning
from paring.quantization.passes import CONFIG as QUANTIZING
from paring.quantization.passes import Quantization
from paring.report.measurements import Report
from paring.serve.precision import Precision
from paring.serve.recipe import Recipe
from paring.train.schedule import Deadline


@dataclass(frozen=True)
class CompressConfig:
    # Each pass's weight in sharing out the time.
    quantizing: float = 4
    retraining: float = 30  # narrow weights, or the whole model if nothing else needs the time
    labelling: float = 18
    labelling_beside_labels: float = 7  # when only the first stage learns, and the rows have labels too
    first_stage: float = 12
    pruning: float = 60
    cascade: float = 3
    # The teacher's batches that the time must allow for pruning to pay: in a single model, and in a cascade.
    fewest_batches: tuple[int, int] = (70, 250)
    # Shares of the floor without labels, on the validation set, at which pruning stops. The test set decides how
    # far a single model may really go, so its last snapshot lies past the floor.
    aim_without_labels: float = 1.0
    aim_with_labels: float = 1.2
    aim_for_a_budget: float = 1.4
    aims_of_a_stage: tuple[float, float] = (1.3, 2.5)
    # Shares of the floor that rounding the whole model uses.
    worth_retraining: float = 0.1
    worth_a_finer_format: float = 0.5
    within_a_budget: float = 0.9  # from there on, noise in a later timing won't miss it
    slower_than_float: float = 1.1  # where times are level, integers win: they are smaller, and faster on other CPUs
    timing_share: float = 0.003
    most_timing_seconds: float = 3.0
    idle_share: float = 0.2  # of the time; if more is left, the report says why


CONFIG = CompressConfig()


class Compression:
    """A `given` recipe without a schedule fixes the number format, and the share of the weights that is kept."""

    def __init__(self, run: Run, options: CompressOptions, given: Recipe | None) -> None:
        self._run, self._options = run, options
        self._given = None if run.schedule.given else given
        self._labelling, self._quantization = Labelling(run), Quantization(run)
        allowed = not options.no_cascade and (self._given is None or self._given.cascade)
        self._cascades = Cascades(run, self._labelling, allowed)
        self._pruning = Pruning(run, self._labelling, lambda network: self._quantization.preview(network, self._format))
        self._formats = run.job.backend.number_formats(run.network, run.job.task)
        self._format = Recipe(precision=self._formats.widest)  # that pruned models get
        self._rounding_used, self._time_share = 0.0, 1.0  # of the floor and of the original's time, by the whole model
        self._is_done = False
        self._snapshots: list[Candidate] = []

    def plan(self) -> Plan:
        passes = [
            Pass(self._quantize_whole, lambda: CONFIG.quantizing),
            Pass(self._label, self._labelling_weight),
            Pass(self._cascades.train_first_stage, lambda: CONFIG.first_stage * self._trains_first_stage()),
            Pass(self._prune, lambda: CONFIG.pruning * self._prunes()),
            Pass(self._quantize_further, self._quantizing_weight),
            Pass(self._cascades.path, lambda: CONFIG.cascade * (self._cascades.applies and not self._is_done)),
        ]
        return Plan(passes, test_passes=self._test_passes, remarks=self._remarks, fallback=self._cascades.fallback)

    def _quantize_whole(self, _: list[Candidate], deadline: Deadline) -> list[Candidate]:
        """The candidate that no result may be worse than. What it measures decides the format of all later ones."""
        run = self._run
        run.progress("Quantizing the whole model")
        if not split_into_blocks(run.network):
            self._format = Recipe(precision=None)
            return []
        made = [self._quantization.quantized(run.network, self._format, deadline, retrains=False)]
        widest = made[0]
        self._rounding_used = self._floor_used(widest)
        self._time_share = run.schedule.number("time of the whole model", lambda: self._share_of_the_time(widest))
        self._labelling.offer(widest, self._rounding_used)
        if self._rounding_used > CONFIG.worth_a_finer_format and self._formats.finer:
            finer = Recipe(precision=self._formats.finer)
            made.insert(0, run.candidate(self._quantization.rounded(run.network, finer), finer))
        if run.budgets.limits and self._rounding_used <= CONFIG.worth_a_finer_format:
            self._is_done = run.schedule.number("excess", lambda: self._excess(widest)) <= CONFIG.within_a_budget
        if self._given:
            self._format = Recipe(precision=self._given.precision, table_bits=self._given.table_bits)
        elif not self._is_done:
            bits, group = map(int, run.schedule.numbers("format", lambda: self._choose_format(made)))
            precision = Precision(bits, 8, group or None) if bits else None
            self._format = Recipe(precision=precision, table_bits=4 if self._options.size else 8)
        return made

    def _choose_format(self, made: list[Candidate]) -> list[int]:
        """The weights' bits and their group; zeros for float."""
        precision: Precision | None = choose_format(self._run, self._options, self._formats, made[-1])
        if precision == self._format.precision and not (self._options.size or self._options.memory):
            if self._rounding_used > 1:
                precision = self._formats.finer if len(made) > 1 and self._floor_used(made[0]) <= 1 else None
            elif self._time_share > CONFIG.slower_than_float:
                precision = None
        return [precision.weight_bits, precision.group or 0] if precision else [0, 0]

    def _label(self, candidates: list[Candidate], deadline: Deadline) -> list[Candidate]:
        if self._prunes():
            self._pruning.start()
        return self._labelling.label(candidates, deadline)

    def _prune(self, candidates: list[Candidate], deadline: Deadline) -> list[Candidate]:
        keep = self._given.keep if self._given else None
        aim = math.inf if keep else self._aim()
        self._snapshots = self._pruning.prune(
            deadline,
            integer=self._format.precision is not None,
            aim=aim,
            keep=keep,
            for_a_cascade=self._cascades.applies,
        )
        return candidates

    def _quantize_further(self, candidates: list[Candidate], deadline: Deadline) -> list[Candidate]:
        """The snapshots; or, if there are none, the whole model in a narrower format or with more effort."""
        run, recipe = self._run, self._format
        if self._snapshots:
            return candidates + self._quantization.snapshots(self._snapshots, recipe, deadline)
        is_new = all(candidate.recipe != recipe for candidate in candidates)
        if recipe.precision is None or not (is_new or self._retrains_whole()):
            return candidates
        whole = self._quantization.quantized(run.network, recipe, deadline, retrains=True, checkpoint=run.checkpoint)
        if recipe.is_low_bit and self._shares_its_groups(candidates[-1]):
            return [*candidates, *self._quantization.between(candidates[-1], whole), whole]
        if is_new:
            return [*candidates, whole]
        return [whole if candidate.recipe == recipe else candidate for candidate in candidates]

    def _prunes(self) -> bool:
        return self._why_not_pruned() is None

    def _why_not_pruned(self) -> str | None:
        if self._is_done:
            return "the budgets are met without that"
        if self._given:
            return "the recipe keeps all weights" if self._given.keep >= 1 else self._pruning.obstacle(None)
        if self._run.budgets.limits:
            return self._pruning.obstacle(None)
        if self._run.job.task.generates:
            return "a language model is only cut for a budget, as its floor leaves next to no room"
        return self._pruning.obstacle(CONFIG.fewest_batches[self._cascades.can_have_first_stage])

    def _trains_first_stage(self) -> bool:
        return self._cascades.can_have_first_stage and self._cascades.first_stage is None and not self._is_done

    def _retrains_whole(self) -> bool:
        idle = not self._prunes() and not self._cascades.can_have_first_stage and not self._is_done
        return idle and self._rounding_used > CONFIG.worth_retraining

    def _labelling_weight(self) -> float:
        """A pruned student alone gets its batches as it goes."""
        if not self._trains_first_stage():
            return 0.0
        has_labels = self._run.job.trains_on_labels
        return CONFIG.labelling_beside_labels if has_labels and not self._prunes() else CONFIG.labelling

    def _quantizing_weight(self) -> float:
        if self._format.is_low_bit or self._retrains_whole():
            return CONFIG.retraining
        return CONFIG.quantizing * (self._prunes() or bool(self._options.size or self._given))

    def _aim(self) -> float:
        job = self._run.job
        if self._cascades.applies:
            # A middle stage does most good halfway between the first stage and the floor.
            least, most = CONFIG.aims_of_a_stage
            aim = min(max(least, math.sqrt(self._cascades.first_stage_floor_used())), most)
        else:
            with_labels = CONFIG.aim_with_labels * job.task.agreement().reach
            aim = CONFIG.aim_without_labels if job.labels is None else with_labels
            # Independent errors add up in their squares.
            aim *= math.sqrt(max(0.25, 1 - self._rounding_used**2)) if self._format.precision else 1.0
        return max(aim, CONFIG.aim_for_a_budget) if self._run.budgets.limits else aim

    def _excess(self, candidate: Candidate) -> float:
        budgets = self._run.budgets
        return budgets.worst_excess(budgets.measure(candidate.network, candidate.file))

    def _floor_used(self, candidate: Candidate) -> float:
        """Less what a few rows could do by chance."""
        validation = self._run.validation
        return max(0.0, validation.floor_used_by(self._run.job.backend.open(candidate.file)) - validation.noise)

    def _share_of_the_time(self, candidate: Candidate) -> float:
        seconds = min(CONFIG.timing_share * self._options.seconds, CONFIG.most_timing_seconds)
        original_ms, own_ms = self._run.mean_milliseconds([candidate.file], seconds)
        return own_ms / original_ms

    def _shares_its_groups(self, wide: Candidate) -> bool:
        assert wide.recipe and wide.recipe.precision and self._format.precision
        return wide.recipe.precision.group == self._format.precision.group

    def _test_passes(self) -> float:
        """The whole model, and then the smaller ones: all snapshots, or a cascade's early stages and its file."""
        if self._format.is_low_bit:
            return self._time_share * (2 + len(QUANTIZING.wide_shares))
        return self._time_share * (2.3 if self._prunes() else 1.6)

    def _remarks(self, report: Report) -> list[str]:
        reason = self._why_not_pruned()
        remarks = [f"Nothing was pruned: {reason}."] if reason else []
        if report.seconds >= (1 - CONFIG.idle_share) * self._options.seconds or reason == NO_TIME:
            return remarks
        if self._run.schedule.given:
            cause = "it repeated the steps of the recipe"
        elif self._run.budgets.limits and not report.unmet:
            cause = "the budgets are met"
        else:
            cause = "each model that could be trained has had all the steps that it can use"
        remarks.append(f"The run ended early, and more time can't help: {cause}.")
        return remarks
