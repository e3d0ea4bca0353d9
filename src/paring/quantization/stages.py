"""The stages of quantizing: calibration, retraining block by block, and retraining the scales on the outputs."""

import time
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from paring.ir.blocks import Block, run_blocks, stream_values
from paring.ir.layers import EmbeddingTable
from paring.ir.network import Batch, Network
from paring.ir.quantized import QuantizedLayer, TiedEmbedding
from paring.quantization.bit_widths import BitWidths
from paring.quantization.block_training import BlockTraining
from paring.quantization.calibrate import calibrate_network, share_quantizers
from paring.quantization.compensate import compensate
from paring.quantization.embeddings import quantized_embedding
from paring.quantization.influence import measure_influence
from paring.quantization.learning_rates import Rates
from paring.tasks.task import Task
from paring.train.checkpoint import Checkpoint
from paring.train.devices import mixed_precision
from paring.train.layerwise import Costs, Pair, Sample
from paring.train.loop import Progress
from paring.train.retrain import retrain
from paring.train.schedule import Deadline, Schedule

_SAMPLE_BYTES = 2_000_000_000  # the most that the samples take, with what enters the next block
_MOST_CALIBRATING_BATCHES = 128
_MOST_INFLUENCE_BATCHES = 16
_MOST_BATCHES_JUDGING_A_BLOCK = 4
# What a batch costs, in passes through the float network.
CALIBRATING_PASSES, _INFLUENCE_PASSES, _ADVANCING_PASSES, _TRAINING_PASSES = 5.0, 4.0, 2.2, 5.0
_EPOCHS = 3
_INFLUENCE_SHARE = 0.05
# Training on the outputs pays only over many steps, which a large model has no time for.
_OUTPUT_SHARE, _SLIGHT_OUTPUT_SHARE, _STEPS_WORTH_THE_OUTPUT_SHARE = 0.4, 0.08, 80
_OUTPUT_RATES = Rates(integers=0.0, scales=1e-3, activations=1e-3)


def rounded(float_model: Network, widths: BitWidths, token_counts: Tensor | None, batches: list[Batch]) -> Network:
    """The integer network with each weight at its nearest integer."""
    network, ties = float_model.copy(sharing=float_model), float_model.ties()
    calibrate_network(network, batches, widths.layers, plain=ties.values())
    for path, bits in widths.tables.items():
        network.set_submodule(path, quantized_embedding(float_model.find(EmbeddingTable)[path], bits, token_counts))
    for table, layer in ties.items():
        network.set_submodule(table, TiedEmbedding(network.find(QuantizedLayer)[layer]))
    return network.requires_grad_(False)


class Stages:
    """`float_model` is the float network, which is never changed.

    `batches` has no end, and `distinct` of them differ. The `held_out` ones judge states, and aren't trained on.
    """

    def __init__(
        self,
        float_model: Network,
        blocks: list[Block],
        task: Task,
        batches: Iterator[Batch],
        distinct: float,
        held_out: list[Batch],
        generator: np.random.Generator,
        progress: Progress,
        checkpoint: Checkpoint | None = None,
        schedule: Schedule | None = None,
    ) -> None:
        self._checkpoint, self._schedule = checkpoint or Checkpoint(None), schedule or Schedule()
        self.float_model, self.blocks, self.task, self.held_out = float_model, blocks, task, held_out
        self._batches, self._distinct, self._generator, self._progress = batches, distinct, generator, progress
        self._ties = float_model.ties()
        self._costs = Costs.measure(float_model, blocks, held_out[0])
        self._calibrating_batches = 1
        self._compensating_seconds = [0.0] * len(blocks)

    def affordable(self, seconds: float, passes: float) -> float:
        """How many batches, at this many float passes each."""
        return seconds / (passes * sum(self._costs.seconds))

    def take(self, count: float) -> list[Batch]:
        """About this many batches: at least one, and no more than differ or than the memory allows."""
        each = 2 * self._costs.stream_bytes + sum(value.nbytes for value in self.held_out[0].values())
        return list(islice(self._batches, max(1, int(min(count, self._distinct, _SAMPLE_BYTES / each)))))

    def save(self, networks: dict[str, Network], **facts: object) -> None:
        self._checkpoint.save(networks, pace=(self._calibrating_batches, self._compensating_seconds), **facts)

    def load(self, name: str) -> Network | None:
        if network := self._checkpoint.load(name):
            self._calibrating_batches, self._compensating_seconds = self._checkpoint.fact("pace")
            share_quantizers(network.requires_grad_(False))
        return network

    def calibrate(self, widths: BitWidths, token_counts: Tensor | None, seconds: float) -> Network:
        """The integer network with its errors compensated, from as many batches as the time allows."""
        affordable = self.affordable(seconds, CALIBRATING_PASSES)
        batches = self.take(
            self._schedule.number("calibrating batches", lambda: min(_MOST_CALIBRATING_BATCHES, affordable))
        )
        self._calibrating_batches = len(batches)
        network = rounded(self.float_model, widths, token_counts, batches)
        pair, samples = Pair(network, self.float_model), list(map(Sample, batches))
        for index, block in enumerate(self.blocks):
            self._progress(f"Calibrating block {index + 1} of {len(self.blocks)}")
            started = time.monotonic()
            compensate(pair, block, samples, plain=self._ties.values())
            self._compensating_seconds[index] = time.monotonic() - started
            self._advance(pair, block, samples)
        return network

    def retrain(self, calibrated: Network, deadline: Deadline, most_steps: float, threshold: float) -> Network | None:
        """A retrained copy; None if the time is too short. A block stops after `most_steps`, or at the `threshold`."""
        earlier, done = self.load("retrained"), self._checkpoint.fact("blocks") or 0
        spare = deadline.left() - sum(self._compensating_seconds[done:])
        steps = self._schedule.number("affordable steps", lambda: self.affordable(spare, _TRAINING_PASSES))
        if steps < 10 and not earlier:
            return None
        network = earlier or calibrated.copy(sharing=self.float_model)
        share = _OUTPUT_SHARE if _OUTPUT_SHARE * steps >= _STEPS_WORTH_THE_OUTPUT_SHARE else _SLIGHT_OUTPUT_SHARE
        if done < len(self.blocks):
            self._retrain_blocks(network, deadline.earlier(share * spare), (1 - share) * steps, most_steps, threshold)
        self._retrain_on_outputs(network, deadline, most_steps, threshold)
        return network

    @torch.no_grad()
    def divergence(self, network: Network) -> float:
        """From the float model's outputs, on the held-out batches."""
        with mixed_precision(self.float_model.device):
            pairs = (
                (run_blocks(self.blocks, model, batch) for model in (network, self.float_model))
                for batch in self.held_out
            )
            return float(
                np.mean([float(self.task.divergence(*(outputs.float() for outputs in pair))) for pair in pairs])
            )

    def _retrain_blocks(
        self, network: Network, deadline: Deadline, affordable_steps: float, most_steps: float, threshold: float
    ) -> None:
        done = self._checkpoint.fact("blocks") or 0  # by an earlier run
        passes = affordable_steps * _TRAINING_PASSES
        self._progress("Measuring which errors reach the output")
        count = min(_MOST_INFLUENCE_BATCHES, _INFLUENCE_SHARE * passes / _INFLUENCE_PASSES)
        influences = [*measure_influence(self.float_model, self.blocks, self.task, self.take(count)), None]
        expected_steps = min(most_steps, passes / (_TRAINING_PASSES + _ADVANCING_PASSES / _EPOCHS))
        samples = list(map(Sample, self.take(max(expected_steps / _EPOCHS, self._calibrating_batches))))
        held_out = list(map(Sample, self.held_out[:_MOST_BATCHES_JUDGING_A_BLOCK]))
        pair, fixed = Pair(network, self.float_model), _tied_parameters(network)

        def epochs() -> Iterator[Sample]:
            while True:
                yield from (samples[number] for number in self._generator.permutation(len(samples)))

        for index, (block, influence) in enumerate(zip(self.blocks, influences, strict=True)):
            if index < done:
                fixed.update(
                    parameter
                    for path in (*block.layers, *block.sums)
                    for parameter in network.get_submodule(path).parameters()
                )
                self._advance(pair, block, samples + held_out)
                continue
            # What the block made up for has changed with the retraining of those before it.
            compensate(pair, block, samples[: self._calibrating_batches], plain=self._ties.values())
            costs = self._costs.seconds[index:]
            advancing = _ADVANCING_PASSES * len(samples) * costs[0] * (not block.last)
            spare = deadline.left() - sum(self._compensating_seconds[index + 1 :])
            own_deadline = Deadline.after(spare * costs[0] / sum(costs) - advancing)
            steps = self._schedule.steps(f"block {index + 1}", own_deadline, most_steps)
            say = self._saying(f"Retraining block {index + 1} of {len(self.blocks)}")
            BlockTraining(pair, block, influence, self.task).run(epochs(), held_out, fixed, steps, threshold, say)
            if self._checkpoint.is_due or block.last:
                self.save({"retrained": network}, blocks=index + 1)
            self._advance(pair, block, samples + held_out)

    def _retrain_on_outputs(self, network: Network, deadline: Deadline, most_steps: float, threshold: float) -> None:
        """Train all scales, offsets and biases together, on the float model's outputs. The integer weights stay."""

        def loss(batch: Batch) -> Tensor:
            with torch.no_grad():
                wanted = self.float_model(**batch)
            stream = None
            for block in self.blocks:  # each is run again on the way back, so that only one holds its activations
                stream = checkpoint(block, network, batch, stream, use_reentrant=False)
            return self.task.divergence(stream_values(stream).float(), wanted.float())

        affordable = self._schedule.number("steps left", lambda: self.affordable(deadline.left(), _TRAINING_PASSES))
        if affordable < len(self.held_out) + 2:
            return
        steps = self._schedule.steps("scales", deadline, most_steps, self._checkpoint.fact("scales") or 0.0)
        for parameter in set(network.parameters()) - _tied_parameters(network) - set(self.float_model.parameters()):
            parameter.requires_grad_()
        say = self._saying("Retraining the scales on the outputs")
        retrain(
            network,
            self._batches,
            loss,
            error=lambda: self.divergence(network),
            rates=_OUTPUT_RATES.of(network),
            steps=steps,
            threshold=threshold,
            progress=self._checkpoint.saving("scales", {"retrained": network}, steps, say),
        )
        network.requires_grad_(False)

    def _advance(self, pair: Pair, block: Block, samples: list[Sample]) -> None:
        with mixed_precision(self.float_model.device):
            pair.advance(block, [] if block.last else samples)

    def _saying(self, what: str) -> Progress:
        return lambda step: self._progress(f"{what}: {step}")


def _tied_parameters(network: Network) -> set[Tensor]:
    """A layer that is also the embedding table isn't trained: that would change what every block has seen."""
    return {parameter for table in network.find(TiedEmbedding).values() for parameter in table.layer.parameters()}
