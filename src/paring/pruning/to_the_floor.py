"""The pruning pass of `compress`: snapshots of one student, ever smaller."""

from collections.abc import Callable
from pathlib import Path

from paring.ir.counting import count_weights
from paring.ir.experts import Experts
from paring.ir.network import Network
from paring.passes import describe
from paring.passes.candidate import Candidate
from paring.passes.labelling import Labelling
from paring.passes.prices import cost_of
from paring.passes.run import Run
from paring.pruning.budget_guide import BudgetGuide, kept_share, user_budgets
from paring.pruning.floor_guide import FloorGuide, Snapshot, with_snapshot
from paring.pruning.folding import exportable
from paring.pruning.run import Distillation
from paring.serve.recipe import Recipe
from paring.train.learning_rates import unfrozen
from paring.train.schedule import Deadline

NO_TIME = "--time left no room for training it. Allow more"


class Pruning:
    """`preview` writes a float network as it will be shipped, but for its training, to measure budgets on."""

    def __init__(self, run: Run, labelling: Labelling, preview: Callable[[Network], Path]) -> None:
        self._run, self._labelling, self._preview = run, labelling, preview
        self._student: Network | None = None

    def obstacle(self, fewest_batches: int | None) -> str | None:
        """Why nothing can be pruned, if that is so. The time must allow the teacher so many batches."""
        run, network = self._run, self._run.network
        if network.find(Experts):
            return "it is a mixture of experts"
        if not network.channel_groups() and not any(sublayer.units for sublayer, _ in network.sublayers()):
            return "it has no heads, neurons or channels that are free to go"
        if fewest_batches and self._batches(run.schedule.deadline, "batches in the run") < fewest_batches:
            return NO_TIME
        return None

    def start(self) -> Network:
        """The student. From here on, the teacher's batches have hints for it."""
        if self._student is None:
            self._student = unfrozen(self._run.checkpoint.load("student") or self._run.network)
            self._labelling.teacher.attach(self._student)
        return self._student

    def prune(
        self, deadline: Deadline, *, integer: bool, aim: float, keep: float | None, for_a_cascade: bool
    ) -> list[Candidate]:
        """In float, from the mildest on, until `aim` times the floor is used, or the share `keep` is left."""
        run, student, checkpoint = self._run, self.start(), self._run.checkpoint
        run.progress("Measuring what each part costs")
        prices = run.latency(integer)
        full_cost, weights = cost_of(run.network, prices), count_weights(run.network, tables=False)
        budgets = [kept_share(keep, weights)] if keep else user_budgets(run.budgets, prices)
        budget = BudgetGuide(student, budgets, prices, self._write, refuses=False) if budgets else None
        snapshots = [
            Snapshot(checkpoint.load(f"snapshot {index}") or student, cost, used)
            for index, (cost, used) in enumerate(checkpoint.fact("snapshots") or [])
        ]
        measured: dict[tuple[int, float], float] = {}

        def size() -> float:
            return cost_of(student, prices) / full_cost

        def floor_used() -> float:
            state = self._labelling.loader.count, size()
            if state not in measured:
                measured[state] = run.validation.floor_used(student)
            return measured[state]

        if not checkpoint.fact("pruned") and (budget is None or budget.must_cut() or size() < 1):
            loader, kept = self._labelling.loader, {"student": student}
            distillation = Distillation(student, loader, run.schedule, deadline, run.progress, checkpoint, kept)
            # A cascade's thresholds make its path fine; a single model has only its snapshots.
            guide = FloorGuide(floor_used, size, aim, budget, starts_mildly=not for_a_cascade)
            batches = self._batches(deadline, "batches to prune")
            for _ in distillation.prune(budget or prices, guide, size, batches, run.job.options.seed):
                if size() < 1:
                    snapshots = with_snapshot(snapshots, Snapshot(student.copy(), size(), floor_used()))
                    networks = {f"snapshot {index}": item.network for index, item in enumerate(snapshots)}
                    checkpoint.save(networks, snapshots=[(item.cost, item.floor_used) for item in snapshots])
            checkpoint.save({}, pruned=True)
        if run.job.target and snapshots:
            run.notes.append(describe.on_target(run.job.target, prices.slowdown(snapshots[-1].network)))
        return [self._candidate(snapshot, weights) for snapshot in snapshots]

    def _batches(self, deadline: Deadline, name: str) -> float:
        return self._run.schedule.number(name, lambda: deadline.left() / self._run.seconds_per_batch)

    def _write(self, network: Network) -> Path:
        return self._preview(exportable(network, self._run.sample))

    def _candidate(self, snapshot: Snapshot, weights: int) -> Candidate:
        keep = count_weights(snapshot.network, tables=False) / weights
        network = exportable(snapshot.network, self._run.sample)
        return self._run.candidate(network, Recipe(precision=None, cost=snapshot.cost, keep=keep))
