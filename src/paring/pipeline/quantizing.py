"""Taking a job through the stages of quantizing, on time, and exporting what they make."""

import time
from dataclasses import replace
from itertools import chain, count, islice

import numpy as np

from paring.errors import InputError
from paring.graph.blocks import split_into_blocks
from paring.graph.network import Network
from paring.options import EFFORTS, QuantizeOptions, seconds_of
from paring.pipeline import describe
from paring.pipeline.checking import Candidate
from paring.pipeline.job import token_counts
from paring.pipeline.labelled import fine_tuned
from paring.pipeline.start import Run
from paring.quantization.reference import run_in_integers
from paring.quantization.stages import Stages, rounded
from paring.quantization.widths import Sensitivity, Widths, as_asked, weight_bytes
from paring.report.measurements import Module
from paring.runtime.manifest import MODEL_FILE
from paring.runtime.precision import Precision
from paring.runtime.session import Session, file_megabytes
from paring.train.devices import to_batch
from paring.train.lessons import BATCH_TOKENS, is_augmented, new_batches
from paring.train.loop import Period
from paring.train.retrain import Limits
from paring.train.walk import Pair

_USUAL_GROUP = 64
_MOST_HELD_OUT_BATCHES = 16
# Shares of the time that is left when each stage starts.
_HELD_OUT_SHARE = 0.004  # for one float pass over the held-out batches
_SENSITIVITY_SHARE = 0.1
_CALIBRATING_SHARE = 0.18
_SPARE_SHARE = 0.015
_SPARE_BYTES_FOR_A_PRODUCT = 1000


class Quantizer:
    def __init__(self, run: Run, options: QuantizeOptions) -> None:
        self._job, self._options, self._original, self._progress = run.job, options, run.original, run.progress
        self._twin = run.original.network.to(run.device).requires_grad_(False)
        self._folders, self._journal = run.folders, run.journal
        self._generator = np.random.default_rng(options.seed)
        self._token_counts = token_counts(run.job, self._generator)
        self._exporting_seconds = 0.0
        self._first_steps: list[str] = []
        self.notes: list[str] = []
        self.modules: list[Module] = []

    def candidates(self, period: Period) -> tuple[list[Candidate], Candidate]:
        """The calibrated model, and the retrained one if there was time; and which is closer to the float one."""
        if taught := self._journal.recall("teacher"):
            self._twin, self._first_steps = taught.requires_grad_(False), self._journal.fact("steps")
        elif self._options.fine_tune:
            seconds, before_tuning = seconds_of(self._options.fine_tune, "--fine-tune"), self._twin
            self._twin, step = fine_tuned(self._job, self._twin, self._job.task.label_loss, seconds, self._progress)
            (self.notes if self._twin is before_tuning else self._first_steps).append(step)
            self._journal.keep({"teacher": self._twin}, steps=self._first_steps)
        stages = self._stages(period)
        earlier = stages.recall("calibrated")
        chosen = self._export("calibrated", earlier) if earlier else self._calibrated(stages, period)
        stages.keep({} if earlier else {"calibrated": chosen.network})
        made = [chosen]
        started = time.monotonic()
        before = after = Pair(chosen.network, self._twin).errors(stages.blocks, stages.held_out)
        divergence = stages.divergence(chosen.network)
        if self._options.activations:
            self._compare_with_reference(chosen)
        finishing = time.monotonic() - started + self._exporting_seconds + _SPARE_SHARE * period.length
        if network := self._retrained(stages, chosen.network, Period.lasting(period.left() - finishing)):
            made.append(self._export("retrained", network, retrained=True))
            if stages.divergence(network) < divergence and (self._excess(made[1]) <= 0 or self._excess(chosen) > 0):
                chosen, after = made[1], Pair(network, self._twin).errors(stages.blocks, stages.held_out)
            else:
                self.notes.append("Retraining gained nothing on the held-out rows, so the calibrated model is kept.")
        self.modules = describe.modules(chosen.network, stages.blocks, before, after)
        self.notes += describe.kernel_notes(chosen.network)
        return made, replace(chosen, steps=self._first_steps + chosen.steps)

    def _stages(self, period: Period) -> Stages:
        job, twin, generator = self._job, self._twin, self._generator
        if not (blocks := split_into_blocks(twin)):
            raise InputError("There is nothing to quantize: the model has no plain matrix product or convolution.")
        held_out = list(islice(new_batches(job.validation, job.encoder, twin, generator), _MOST_HELD_OUT_BATCHES))
        held_out.sort(key=lambda batch: -next(iter(batch.values())).numel())  # the fullest sets the pace
        endless = chain.from_iterable(new_batches(job.train, job.encoder, twin, generator) for _ in count())
        distinct = np.inf if is_augmented(job.encoder) else len(list(job.encoder(job.train).by_length(BATCH_TOKENS)))
        stages = Stages(twin, blocks, job.task, endless, distinct, held_out, generator, self._progress, self._journal)
        del held_out[max(1, int(stages.affordable(_HELD_OUT_SHARE * period.left(), 1))) :]
        return stages

    def _calibrated(self, stages: Stages, period: Period) -> Candidate:
        options = self._options
        group = options.group_size or (_USUAL_GROUP if self._twin.caches or options.activations is None else None)
        widths = as_asked(self._twin, stages.blocks, Precision(options.weight_bits, options.activations, group))
        share = _CALIBRATING_SHARE if options.effort != "none" else 0.5

        def calibrated(widths: Widths) -> Candidate:
            network = stages.calibrate(widths, self._token_counts, share * period.left())
            return self._export("calibrated", network)

        if options.size is None:
            return calibrated(widths)
        batches = stages.take(min(8, stages.affordable(_SENSITIVITY_SHARE * period.left(), len(widths.products))))
        sensitivity = Sensitivity(self._twin, stages.blocks, stages.task, widths, batches, self._progress)
        candidate = self._export("rounded", rounded(self._twin, widths, self._token_counts, batches[:1]))
        while True:  # all that the file holds besides the codes is measured, not estimated
            spare = _SPARE_BYTES_FOR_A_PRODUCT * len(widths.products)
            widths = sensitivity.widths_within(weight_bytes(self._twin, widths) - self._excess(candidate) - spare)
            candidate = calibrated(widths)
            if self._excess(candidate) <= 0 or widths == sensitivity.narrowest():
                return candidate

    def _excess(self, candidate: Candidate) -> float:
        """In bytes."""
        return 1e6 * (file_megabytes(candidate.file) - (self._options.size or np.inf))

    def _retrained(self, stages: Stages, calibrated: Network, period: Period) -> Network | None:
        options = self._options
        wide = options.size is None and min(options.weight_bits, options.activations or 8) >= 7
        steps = EFFORTS[options.effort or ("low" if wide else "high")]
        network = stages.retrain(calibrated, Limits(period, steps, options.loss_threshold)) if steps else None
        if steps and network is None:
            self.notes.append("Nothing was retrained: --time left no room for it. Allow more.")
        return network

    def _compare_with_reference(self, candidate: Candidate) -> None:
        encoded = self._job.encoder(self._job.validation.take(slice(1)))
        feed = encoded.feed([0])
        if self._twin.caches:
            feed |= {name: feed[name][:, :32] for name in ("input_ids", "attention_mask")}
        exact = run_in_integers(candidate.network.copy().cpu(), to_batch(feed)).numpy()
        gap = np.linalg.norm(Session(candidate.file, self._options.threads)(feed) - exact) / (
            np.linalg.norm(exact) + 1e-30
        )
        self.notes.append(
            f"On one row, the calibrated file's outputs are within {gap:.2%} of those of plain integer arithmetic. "
            "A value on the boundary between two codes may round either way, and later layers enlarge that."
        )

    def _export(self, name: str, network: Network, retrained: bool = False) -> Candidate:
        self._progress(f"Exporting the {name} model")
        started = time.monotonic()
        file = self._original.exporter.write(network, next(self._folders) / MODEL_FILE)
        self._exporting_seconds = time.monotonic() - started
        return Candidate(name, network, file, describe.steps(self._twin, network, retrained=retrained))
