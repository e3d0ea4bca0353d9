"""The one quantizer. Its effort goes from rounding, through compensating the errors, to retraining."""

from functools import cached_property
from itertools import chain, count, islice

import numpy as np

from paring.ir.blocks import split_into_blocks
from paring.ir.counting import count_weights
from paring.ir.network import Network
from paring.options import EFFORTS, QuantizeOptions
from paring.passes.job import token_counts
from paring.passes.run import Run
from paring.quantization.bit_widths import BitWidths
from paring.quantization.stages import CALIBRATING_PASSES, Stages, rounded
from paring.train.checkpoint import Checkpoint
from paring.train.devices import batch_tokens
from paring.train.loader import is_augmented, new_batches
from paring.train.schedule import Deadline

_MOST_HELD_OUT_BATCHES = 16
_HELD_OUT_SHARE = 0.004  # of the run, for one float pass over them
_ROUNDING_SHARE = 0.01  # of the run, for the batches that plain rounding takes its ranges from
_FEWEST_CALIBRATING_BATCHES = 8  # with fewer, compensating gains nothing over rounding 8-bit weights
CALIBRATING_SHARE, CALIBRATING_SHARE_ALONE = 0.18, 0.5  # of the time, with and without retraining after it


class NetworkQuantizer:
    """For a float network, which is never changed. `name` tells its numbers in the schedule from others'."""

    def __init__(self, run: Run, network: Network, name: str, checkpoint: Checkpoint | None = None) -> None:
        self._run, self._checkpoint, self._schedule = run, checkpoint, run.schedule.within(name)
        self.network = network
        self._generator = np.random.default_rng(run.job.options.seed)

    def rounded(self, widths: BitWidths) -> Network:
        counts = token_counts(self._run.job, self._generator) if 4 in widths.tables.values() else None
        run = self._run
        affordable = _ROUNDING_SHARE * run.job.options.seconds / run.seconds_per_batch
        batches = run.schedule.number("rounding batches", lambda: np.clip(affordable, 2, len(run.sample)))
        return rounded(self.network, widths, counts, run.sample[: int(batches)])

    def calibrated(self, widths: BitWidths, deadline: Deadline) -> Network:
        return self.stages.calibrate(widths, token_counts(self._run.job, self._generator), deadline.left())

    def quantize(self, widths: BitWidths, deadline: Deadline, steps: float) -> tuple[Network, bool]:
        """The best that the time allows, with up to so many `steps` for a block; and whether it was retrained."""
        calibrating = deadline.share(CALIBRATING_SHARE if steps else CALIBRATING_SHARE_ALONE)

        def has_time() -> bool:
            size = count_weights(self.network, tables=False) / max(1, count_weights(self._run.network, tables=False))
            batches = calibrating.left() / (CALIBRATING_PASSES * size * self._run.seconds_per_batch)
            return batches >= _FEWEST_CALIBRATING_BATCHES

        is_low_bit = any(precision.is_low_bit for precision in widths.layers.values())
        if not is_low_bit and not self._schedule.number("calibrates", has_time):
            return self.rounded(widths), False
        calibrated = self.stages.load("calibrated")
        if calibrated is None:
            calibrated = self.calibrated(widths, calibrating)
            self.stages.save({"calibrated": calibrated})
        steps = min(steps, EFFORTS["high"])
        retrained = self.stages.retrain(calibrated, deadline, steps, QuantizeOptions.loss_threshold) if steps else None
        if retrained and self.stages.divergence(retrained) < self.stages.divergence(calibrated):
            return retrained, True
        return calibrated, False

    @cached_property
    def stages(self) -> Stages:
        run, job, network, generator = self._run, self._run.job, self.network.requires_grad_(False), self._generator
        held_out = list(islice(new_batches(job.validation, job.encoder, network, generator), _MOST_HELD_OUT_BATCHES))
        held_out.sort(key=lambda batch: -next(iter(batch.values())).numel())  # the fullest sets the pace
        endless = chain.from_iterable(new_batches(job.train, job.encoder, network, generator) for _ in count())
        distinct = (
            np.inf
            if is_augmented(job.encoder)
            else len(list(job.encoder(job.train).by_length(batch_tokens(run.device))))
        )
        stages = Stages(
            network,
            split_into_blocks(network),
            job.task,
            endless,
            distinct,
            held_out,
            generator,
            run.progress,
            self._checkpoint,
            self._schedule,
        )
        seconds = _HELD_OUT_SHARE * job.options.seconds
        del held_out[max(1, int(self._schedule.number("held-out batches", lambda: stages.affordable(seconds, 1)))) :]
        return stages
