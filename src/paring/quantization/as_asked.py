"""The one pass of `quantize`: the bit widths that were asked for, or those that fit a size."""

import time
from dataclasses import replace

import numpy as np

from paring.errors import InputError
from paring.ir.blocks import split_into_blocks
from paring.ir.network import Network, to_batch
from paring.options import EFFORTS, QuantizeOptions, seconds_of
from paring.passes import describe
from paring.passes.candidate import Candidate
from paring.passes.labels import fine_tuned
from paring.passes.run import Run
from paring.quantization.bit_widths import Sensitivity, as_asked, weight_bytes
from paring.quantization.quantizer import CALIBRATING_SHARE, CALIBRATING_SHARE_ALONE, NetworkQuantizer
from paring.quantization.reference import run_in_integers
from paring.serve.precision import Precision
from paring.serve.session import file_megabytes
from paring.train.layerwise import Pair
from paring.train.schedule import Deadline

_USUAL_GROUP = 64
_SENSITIVITY_SHARE = 0.1  # of the time
_SPARE_BYTES_FOR_A_LAYER = 1000


class AsAsked:
    def __init__(self, run: Run, options: QuantizeOptions) -> None:
        self._run, self._job, self._options = run, run.job, options
        self._float_model = run.network
        self._exporting_seconds = 0.0

    def quantize(self, _: list[Candidate], deadline: Deadline) -> list[Candidate]:
        """The calibrated model, and after it the retrained one if that is closer to the float model."""
        run, first_steps = self._run, self._fine_tune()
        if not split_into_blocks(self._float_model):
            raise InputError("There is nothing to quantize: the model has no plain linear layer or convolution.")
        run.original.exporter.prepare(run.original.network)
        quantizer = NetworkQuantizer(run, self._float_model, "quantizing", run.checkpoint)
        stages = quantizer.stages
        earlier = stages.load("calibrated")
        made = [self._export("calibrated", earlier) if earlier else self._calibrated(quantizer, deadline)]
        calibrated = made[0].network
        stages.save({} if earlier else {"calibrated": calibrated})

        started = time.monotonic()
        before = after = Pair(calibrated, self._float_model).errors(stages.blocks, stages.held_out)
        divergence = stages.divergence(calibrated)
        if self._options.activations:
            self._compare_with_reference(made[0])
        finishing = time.monotonic() - started + self._exporting_seconds
        if network := self._retrained(quantizer, calibrated, deadline.earlier(finishing)):
            retrained = self._export("retrained", network, retrained=True)
            fits = self._excess(retrained) <= 0 or self._excess(made[0]) > 0
            if fits and stages.divergence(network) < divergence:
                made.append(retrained)
                after = Pair(network, self._float_model).errors(stages.blocks, stages.held_out)
            else:
                run.notes.append("Retraining gained nothing on the held-out rows, so the calibrated model is kept.")
        best = made[-1]
        run.notes.extend(self._job.backend.kernel_notes(best.network))
        modules = describe.modules(self._job.backend, best.network, stages.blocks, before, after)
        return [*made[:-1], replace(best, steps=first_steps + best.steps, modules=modules)]

    def _fine_tune(self) -> list[str]:
        """Returns what to say of it."""
        run, checkpoint = self._run, self._run.checkpoint
        if taught := checkpoint.load("teacher"):
            self._float_model = taught
            return list(checkpoint.fact("steps"))
        if not self._options.fine_tune:
            return []
        seconds, loss = seconds_of(self._options.fine_tune, "--fine-tune"), self._job.task.label_loss
        self._float_model, step = fine_tuned(self._job, run.network, loss, seconds, run.schedule, run.progress)
        steps: list[str] = []
        (run.notes if self._float_model is run.network else steps).append(step)
        checkpoint.save({"teacher": self._float_model}, steps=steps)
        return steps

    def _calibrated(self, quantizer: NetworkQuantizer, deadline: Deadline) -> Candidate:
        options, stages = self._options, quantizer.stages
        group = options.group_size or (
            _USUAL_GROUP if self._job.task.generates or options.activations is None else None
        )
        widths = as_asked(
            self._float_model, stages.blocks, stages.task, Precision(options.weight_bits, options.activations, group)
        )
        share = CALIBRATING_SHARE_ALONE if options.effort == "none" else CALIBRATING_SHARE
        if options.size is None:
            return self._export("calibrated", quantizer.calibrated(widths, deadline.share(share)))
        affordable = stages.affordable(_SENSITIVITY_SHARE * deadline.left(), len(widths.layers))
        batches = stages.take(self._run.schedule.number("sensitivity batches", lambda: min(8, affordable)))
        sensitivity = Sensitivity(self._float_model, stages.blocks, stages.task, widths, batches, self._run.progress)
        candidate = self._export("rounded", quantizer.rounded(widths))
        while True:  # all that the file holds besides the integers is measured, not estimated
            spare = _SPARE_BYTES_FOR_A_LAYER * len(widths.layers)
            widths = sensitivity.widths_within(
                weight_bytes(self._float_model, widths) - self._excess(candidate) - spare
            )
            candidate = self._export("calibrated", quantizer.calibrated(widths, deadline.share(share)))
            if self._excess(candidate) <= 0 or widths == sensitivity.fewest_bits():
                return candidate

    def _excess(self, candidate: Candidate) -> float:
        """In bytes."""
        return 1e6 * (file_megabytes(candidate.file) - (self._options.size or np.inf))

    def _retrained(self, quantizer: NetworkQuantizer, calibrated: Network, deadline: Deadline) -> Network | None:
        options = self._options
        wide = options.size is None and min(options.weight_bits, options.activations or 8) >= 7
        steps = EFFORTS[options.effort or ("low" if wide else "high")]
        network = quantizer.stages.retrain(calibrated, deadline, steps, options.loss_threshold) if steps else None
        if steps and network is None:
            self._run.notes.append("Nothing was retrained: --time left no room for it. Allow more.")
        return network

    def _compare_with_reference(self, candidate: Candidate) -> None:
        encoded = self._job.encoder(self._job.validation.take(slice(1)))
        feed = encoded.feed([0])
        if self._job.task.generates:
            feed |= {name: feed[name][:, :32] for name in ("input_ids", "attention_mask")}
        exact = run_in_integers(candidate.network.copy().cpu(), to_batch(feed)).numpy()
        gap = np.linalg.norm(self._job.backend.open(candidate.file)(feed) - exact) / (np.linalg.norm(exact) + 1e-30)
        self._run.notes.append(
            f"On one row, the calibrated file's outputs are within {gap:.2%} of those of plain integer arithmetic. "
            "A value on the boundary between two integers may round either way, and later layers enlarge that."
        )

    def _export(self, name: str, network: Network, retrained: bool = False) -> Candidate:
        self._run.progress(f"Exporting the {name} model")
        started = time.monotonic()
        file = self._run.export(network)
        self._exporting_seconds = time.monotonic() - started
        steps = describe.steps(self._float_model, network, retrained=retrained)
        return Candidate(name=name, network=network, export=lambda: file, steps=steps)
