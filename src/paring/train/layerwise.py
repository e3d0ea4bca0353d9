"""Taking sample batches through a network and its float, dense original together, a block at a time."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from paring.errors import InputError
from paring.ir.blocks import Block, Stream, stream_values
from paring.ir.layers import Layer, Matrix, Window
from paring.ir.network import Batch, Network
from paring.ir.packing import Packing
from paring.ir.recording import modules_at, recording
from paring.tasks.sequences import ANSWER_MASK
from paring.train.devices import mixed_precision


@dataclass
class Sample:
    """A batch, and what enters the next block of each network."""

    batch: Batch
    float_stream: Stream = None
    stream: Stream = None


@dataclass(frozen=True)
class Comparison:
    output: Tensor
    float_output: Tensor
    errors: dict[str, Tensor]  # of each layer against its float model


@dataclass(frozen=True)
class Pair:
    """A changed network, and the float model that it came from."""

    network: Network
    float_model: Network

    @torch.no_grad()
    def advance(self, block: Block, samples: Iterable[Sample]) -> None:
        for sample in samples:
            sample.float_stream = block(self.float_model, sample.batch, sample.float_stream)
            if not stream_values(sample.float_stream).sum(dtype=torch.float32).isfinite():
                name = list(block.layers.values())[-1]
                raise InputError(
                    f"The original model gives NaN or infinity after {name} on the data. Repair it or them."
                )
            sample.stream = block(self.network, sample.batch, sample.stream)

    def compare(self, block: Block, sample: Sample) -> Comparison:
        with torch.no_grad():
            float_output, wanted = _run(block, self.float_model, sample.batch, sample.float_stream)
        output, given = _run(block, self.network, sample.batch, sample.stream)
        errors = {}
        for path, outputs in given.items():
            layer = self.float_model.get_submodule(path)
            assert isinstance(layer, Layer)
            each = [
                relative_error(without_padding(actual, sample.batch), without_padding(target, sample.batch), layer.form)
                for actual, target in zip(outputs, wanted[path], strict=True)
            ]
            errors[path] = torch.stack(each).mean()
        return Comparison(output, float_output, errors)

    @torch.no_grad()
    def errors(self, blocks: list[Block], batches: list[Batch]) -> dict[str, float]:
        """Each layer's error, with all that the layers before it have added."""
        errors: dict[str, float] = defaultdict(float)
        for sample in map(Sample, batches):
            for block in blocks:
                for path, error in self.compare(block, sample).errors.items():
                    errors[path] += float(error) / len(batches)
                self.advance(block, [] if block.last else [sample])
        return errors


def _run(block: Block, network: Network, batch: Batch, stream: Stream) -> tuple[Tensor, dict[str, list[Tensor]]]:
    """Its output, and those of its layers: one for each time that a layer runs."""
    outputs: dict[str, list[Tensor]] = defaultdict(list)
    with recording(modules_at(network, block.layers), lambda path, call: outputs[path].append(call.output)):
        return stream_values(block(network, batch, stream)), outputs


def without_padding(values: Tensor, batch: Batch) -> Tensor:
    """(rows, length, width) or (rows x length, width) to (real tokens, width). Any other shape is left as it is."""
    for name in (ANSWER_MASK, "attention_mask"):
        if name not in batch or batch[name].ndim != 2:
            continue
        real = batch[name] != 0
        if real.all():
            continue
        if values.shape[:-1] == real.shape:
            return values[real]
        # A stack adds filler tokens after the batch's own.
        if values.ndim == 2 and len(values) in (real.numel(), len(Packing.of(torch.ones_like(real)).tokens)):
            return values[: real.numel()][real.flatten()]
    return values


def token_energy(values: Tensor) -> Tensor:
    """Each token's squared length, (..., 1), kept well away from zero."""
    energy = torch.linalg.vector_norm(values, dim=-1, keepdim=True).float().square()
    return energy + 0.1 * energy.median() + 1e-20


def relative_error(actual: Tensor, wanted: Tensor, form: Matrix | Window) -> Tensor:
    """The squared error as a share of the squared output. A few tokens can be huge, so each is judged by itself."""
    squares = (actual - wanted).square()
    if isinstance(form, Window):
        return squares.sum(dtype=torch.float32) / (wanted.square().sum(dtype=torch.float32) + 1e-20)
    return (squares.sum(-1, keepdim=True).float() / token_energy(wanted)).mean()


@dataclass(frozen=True)
class Costs:
    """What one batch takes in the float network."""

    seconds: list[float]  # in each block
    stream_bytes: int  # of the largest stream

    @classmethod
    @torch.no_grad()
    def measure(cls, float_model: Network, blocks: list[Block], batch: Batch) -> "Costs":
        seconds, largest, stream = [], 0, None
        with mixed_precision(float_model.device):
            for block in blocks:
                block(float_model, batch, stream)  # kernels are compiled on first use
                start = time.monotonic()
                stream = block(float_model, batch, stream)
                stream_values(stream).flatten()[:1].cpu()  # a GPU would still be at work
                seconds.append(time.monotonic() - start + 1e-6)
                largest = max(largest, 0 if block.last else stream_values(stream).nbytes)
        return cls(seconds, largest)
