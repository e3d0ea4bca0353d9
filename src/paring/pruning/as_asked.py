"""The one pass of `distill`: a student of the size that was asked for."""

import math
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

from torch.nn import functional

from paring.errors import InputError
from paring.ir.counting import count_weights
from paring.ir.experts import Experts
from paring.ir.layers import EmbeddingTable
from paring.ir.network import Network
from paring.options import DistillOptions, seconds_of
from paring.passes import describe
from paring.passes.candidate import Candidate
from paring.passes.job import Job, common_tokens
from paring.passes.labels import fine_tuned, labeller_of
from paring.passes.original import captured
from paring.passes.pricing import Latency
from paring.passes.run import Run
from paring.pruning.budget_guide import BudgetGuide, kept_share, user_budgets
from paring.pruning.folding import exportable
from paring.pruning.run import Distillation
from paring.pruning.sparse import sparse_weights
from paring.train.devices import batch_tokens
from paring.train.learning_rates import PRETRAINED_RATE, rate_for, unfrozen
from paring.train.loader import TeacherLoader
from paring.train.schedule import Deadline
from paring.train.teacher import Loss, Mix, Teacher

_USUAL_ALPHA = 0.1
# An epoch of few rows is too short to learn in, so it is filled up, as far as about two minutes allow.
FEWEST_STEPS, _FILLING_SECONDS = 400, 120
_PASSES_IN_A_STEP = 3


class Distiller:
    """`own` is the job of a student that isn't cut out of the teacher."""

    def __init__(self, run: Run, own: Job | None, options: DistillOptions) -> None:
        self._run, self._job, self._own, self._options = run, run.job, own, options
        self._float, self._exporter = run.network, run.original.exporter
        self.uncut = self._float  # what the student started as
        if own:
            run.progress("Capturing the student")
            network, self._exporter = captured(own.backend, own.source, own.task, own.encoder, own.train)[:2]
            self.uncut = network.to(run.device)
            schedule = run.schedule.within("student")
            self._latency = cache(lambda: Latency(self.uncut, own, False, schedule))
            run.budgets.student = own, lambda network: self._latency().slowdown(network) if own.target else 1.0
        else:
            self._latency = cache(lambda: run.latency(integer=False))

    def distill(self, _: list[Candidate], deadline: Deadline) -> list[Candidate]:
        """There is no `deadline` if the run is one epoch."""
        run, job, options, checkpoint = self._run, self._job, self._options, self._run.checkpoint
        steps: list[str] = []
        taught = checkpoint.load("teacher")
        checkpoint.start_from(self.uncut, self._exporter.example)
        student = self._student(checkpoint.load("student") or self.uncut)
        guide = self._guide(student)
        if taught:
            self._float, steps = taught, checkpoint.fact("steps") or []
        elif options.fine_tune:
            seconds = seconds_of(options.fine_tune, "--fine-tune")
            self._float, step = fine_tuned(job, self._float, self._label_loss(), seconds, run.schedule, run.progress)
            steps.append(step)
            student.body = student.body if self._own else self._student(self._float).body
            checkpoint.save({"teacher": self._float, "student": student}, steps=steps)
        labeller = labeller_of(job, job.train) if job.trains_on_labels else None
        teacher = Teacher(self._float, job.task, run.sample, self._mix(bool(labeller)))
        teacher.attach(student)
        by_epoch = options.time is None
        with closing(
            TeacherLoader(
                teacher,
                job.train,
                job.encoder,
                options.seed + int(checkpoint.spent),
                labeller=labeller,
                rows_first=by_epoch,
            )
        ) as loader:
            # Each cut of channels needs a conversion of its own, which takes as long as the original's did.
            self._train(student, loader, guide, deadline.earlier(run.original.seconds))
        network = exportable(student, run.sample)
        if job.target and guide:
            run.notes.append(describe.on_target(job.target, self._latency().slowdown(network)))
        steps += describe.distilling(teacher.mix, self._own.source.origin.name if self._own else None, loader.count)
        steps += describe.steps(self.uncut, network, retrained=False)
        steps.append(describe.parameters(self._float, network))
        run.progress("Exporting the student")
        file = self._exporter.write(network, run.new_file())
        return [
            Candidate(
                name="student", network=network, export=lambda: file, steps=steps, job=self._own, uncut=self.uncut
            )
        ]

    def _student(self, start: Network) -> Network:
        student, tied = unfrozen(start), start.ties()
        common = common_tokens(self._job) if self._own else None
        for path, table in student.find(EmbeddingTable).items() if self._own else ():
            if path in tied:
                continue
            if common is None or len(table.weight) < len(common):
                table.unfreeze()
            else:
                table.unfreeze(functional.pad(common, (0, len(table.weight) - len(common))).to(student.device))
        if (sparsity := self._options.pattern) and not sparse_weights(student, sparsity):
            raise InputError(f"--sparsity {self._options.sparsity} finds no linear layer or convolution that it fits.")
        return student

    def _guide(self, student: Network) -> BudgetGuide | None:
        if not self._options.cuts:
            return None
        if student.find(Experts):
            raise InputError("A mixture of experts can't be cut. Distil the dense model, and split that folder.")
        if not student.channel_groups() and not any(student.sublayers()):
            raise InputError(
                "Nothing can be cut out of the model: it has no heads, neurons or channels that are free to go. "
                "Use --sparsity, or give a --student."
            )
        run = self._run
        run.progress("Measuring what each part costs")
        budgets = user_budgets(run.budgets, self._latency())
        if share := self._options.kept_share:
            budgets.insert(0, kept_share(share, count_weights(run.network, tables=False)))

        def write(network: Network) -> Path:
            return self._exporter.write(exportable(network, run.sample), run.new_file())

        return BudgetGuide(student, budgets, self._latency(), write, refuses=True)

    def _train(self, student: Network, loader: TeacherLoader, guide: BudgetGuide | None, deadline: Deadline) -> None:
        run, job, each = self._run, self._job, self._run.seconds_per_batch
        most_steps = math.inf
        if math.isfinite(deadline.end):
            batches = run.schedule.number("batches", lambda: deadline.left() / each)
        else:
            epoch = math.ceil(job.encoder(job.train).lengths.sum() / batch_tokens(run.device))
            filled = min(FEWEST_STEPS, _FILLING_SECONDS / (_PASSES_IN_A_STEP * each))
            most_steps = run.schedule.number("epoch", lambda: max(epoch, filled))
            batches = _PASSES_IN_A_STEP * most_steps

        kept = {"student": student} | ({"teacher": loader.teacher.network} if self._options.online else {})
        rate = rate_for(self.uncut) if self._own else PRETRAINED_RATE
        distillation = Distillation(
            student, loader, run.schedule, deadline, run.progress, run.checkpoint, kept, most_steps, rate
        )
        if guide is None:
            distillation.train_whole(self._options.pattern)
            return
        whole = count_weights(self.uncut, tables=False)

        def size() -> float:
            return count_weights(student, tables=False) / whole

        list(distillation.prune(guide, guide, size, batches, job.options.seed))
        share = self._options.kept_share
        if (
            share
            and (kept_now := count_weights(student, tables=False) / count_weights(run.network, tables=False)) > share
        ):
            run.unmet.append(f"--keep {share:g} isn't met: the student keeps {kept_now:.3g}.")

    def _label_loss(self) -> Loss:
        loss, task = self._options.loss, self._job.task
        return (lambda outputs, labels: loss(task.as_given(outputs), labels)) if loss else task.label_loss

    def _mix(self, labelled: bool) -> Mix:
        options, task = self._options, self._job.task
        usual = _USUAL_ALPHA if labelled else 0.0
        mix = Mix(usual if options.alpha is None else options.alpha, options.beta, options.online, self._label_loss())
        if own := options.divergence:
            return replace(mix, divergence=lambda given, wanted: own(task.as_given(given), task.as_given(wanted)))
        return mix
