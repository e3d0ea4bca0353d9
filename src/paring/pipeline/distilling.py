"""Taking a job through one pass of distilling and pruning, and exporting the student."""

import math
import time
from contextlib import closing
from dataclasses import replace

from paring.distillation.folding import fold_entries
from paring.distillation.run import distill, distill_whole
from paring.distillation.sparse import sparse_weights
from paring.errors import InputError
from paring.graph.experts import Experts
from paring.graph.layers import Table
from paring.graph.network import Network
from paring.options import DistillOptions, seconds_of
from paring.pipeline import describe
from paring.pipeline.budgets import Plan, budgets_of
from paring.pipeline.checking import Candidate
from paring.pipeline.job import Job, sample_batches
from paring.pipeline.labelled import fine_tuned, labeller_of
from paring.pipeline.original import captured
from paring.pipeline.pricing import Latency, count_weights
from paring.pipeline.start import Run
from paring.runtime.manifest import MODEL_FILE
from paring.train.lessons import BATCH_TOKENS, Lessons
from paring.train.loop import Period
from paring.train.rates import PRETRAINED_RATE, rate_for, thawed
from paring.train.teacher import Loss, Mix, Teacher

_USUAL_ALPHA = 0.1
# An epoch of few rows is too short to learn in, so it is filled up, as far as about two minutes allow.
_FEWEST_LESSONS, _FILLING_SECONDS = 400, 120
_PASSES_IN_A_STEP = 3


class Distiller:
    """`own` is the job of a student that isn't cut out of the teacher."""

    def __init__(self, run: Run, own: Job | None, options: DistillOptions) -> None:
        job, original, device, progress = run.job, run.original, run.device, run.progress
        self._job, self._own, self._options, self._original, self._progress = job, own, options, original, progress
        self._folders, self._journal = run.folders, run.journal
        self._float, self._exporter = original.network.to(device), original.exporter
        self._sample = sample_batches(job, device)
        self.uncut = self._float  # what the student started as
        if own:
            progress("Capturing the student")
            network, self._exporter = captured(own.source, own.task, own.encoder, own.train)[:2]
            self.uncut = network.to(device)
        self.notes: list[str] = []
        self.unmet: str | None = None

    def candidate(self, period: Period) -> Candidate:
        """`period` has no end if the run is one epoch."""
        job, options, steps = self._job, self._options, list[str]()
        journal = self._journal
        taught = journal.recall("teacher")
        journal.start_from(self.uncut, self._exporter.example)
        student = self._student(journal.recall("student") or self.uncut)
        plan, latency = self._plan(student)
        if taught:
            self._float, steps = taught, journal.fact("steps") or []
        elif options.fine_tune:
            seconds = seconds_of(options.fine_tune, "--fine-tune")
            self._float, step = fine_tuned(job, self._float, self._label_loss(), seconds, self._progress)
            steps.append(step)
            student.body = student.body if self._own else self._student(self._float).body
            journal.keep({"teacher": self._float, "student": student}, steps=steps)
        labeller = labeller_of(job, job.train) if job.trains_on_labels else None
        teacher = Teacher(self._float, job.task, self._sample, self._mix(bool(labeller)))
        teacher.enrol(student)
        by_epoch = options.time is None
        with closing(
            Lessons(
                teacher,
                job.train,
                job.encoder,
                options.seed + int(journal.spent),
                labeller=labeller,
                rows_first=by_epoch,
            )
        ) as lessons:
            rate = rate_for(self.uncut) if self._own else PRETRAINED_RATE
            self._train(student, lessons, plan, period, rate)
        self._progress("Exporting the student")
        network = self._finished(student)
        file = self._exporter.write(network, next(self._folders) / MODEL_FILE)
        self.unmet = plan.unmet(network, file) if plan else None
        if job.target and latency:
            self.notes.append(describe.on_target(job.target, latency.slowdown(network)))
        steps += describe.distilling(teacher.mix, self._own.source.origin.name if self._own else None, lessons.count)
        steps += describe.steps(self.uncut, network, retrained=False)
        return Candidate("student", network, file, [*steps, describe.parameters(self._float, network)])

    def _student(self, start: Network) -> Network:
        student, tied = thawed(start), start.ties()
        for path, table in student.find(Table).items() if self._own else ():
            if path not in tied:
                table.thaw()
        if (sparsity := self._options.pattern) and not sparse_weights(student, sparsity):
            raise InputError(
                f"--sparsity {self._options.sparsity} finds no matrix product or convolution that it fits."
            )
        return student

    def _plan(self, student: Network) -> tuple[Plan | None, Latency | None]:
        if not self._options.cuts:
            return None, None
        if student.find(Experts):
            raise InputError("A mixture of experts can't be cut. Distil the dense model, and split that folder.")
        if not student.bundles() and not any(student.sublayers()):
            raise InputError(
                "Nothing can be cut out of the model: it has no heads, neurons or channels that are free to go. "
                "Use --sparsity, or give a --student."
            )
        self._progress("Measuring what each part costs")
        job = self._own or self._job
        latency = Latency(student, job, next(self._folders), integer=False)
        stock = Latency(self._float, self._job, next(self._folders), integer=False) if self._own else latency
        budgets = budgets_of(job, self._options, self._original, latency, stock, self._job.encoder)
        file = next(self._folders) / MODEL_FILE
        return Plan(
            student, budgets, latency, lambda it: self._exporter.write(self._finished(it), file), refuses=True
        ), latency

    def _train(self, student: Network, lessons: Lessons, plan: Plan | None, period: Period, rate: float) -> None:
        job, each, progress = self._job, lessons.teacher.seconds_per_batch, self._progress
        if math.isfinite(period.end):
            period, batches = Period(time.monotonic(), period.end), period.left() / each
        else:
            epoch = math.ceil(job.encoder(job.train).lengths.sum() / BATCH_TOKENS)
            length = max(epoch, min(_FEWEST_LESSONS, _FILLING_SECONDS / (_PASSES_IN_A_STEP * each)))
            left = length * (1 - (self._journal.fact("distilling") or 0.0))
            period = Period(lessons.count, lessons.count + left, lambda: lessons.count)
            batches = _PASSES_IN_A_STEP * length

            def progress(line: str) -> None:
                self._progress(f"{period.done():.0%} of the epoch. {line}")

        period = self._journal.resumed("distilling", period)
        kept = {"student": student} | ({"teacher": lessons.teacher.network} if self._options.online else {})
        keeping = self._journal.keeping("distilling", kept, period, progress)
        if plan is None:
            distill_whole(student, lessons, sparsity=self._options.pattern, period=period, progress=keeping, rate=rate)
            return
        whole = count_weights(self.uncut, tables=False)
        stages = distill(
            student,
            lessons,
            pricing=plan,
            guide=plan,
            period=period,
            batches=batches,
            stages=1,
            seed=job.options.seed,
            progress=keeping,
            rate=rate,
            size=lambda: count_weights(student, tables=False) / whole,
        )
        list(stages)

    def _finished(self, student: Network) -> Network:
        network = student.copy(sharing=student)
        network.drop_readouts()
        for path, table in network.find(Table).items():
            network.set_submodule(path, Table(table.weight))
        fold_entries(network, self._sample)
        return network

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
