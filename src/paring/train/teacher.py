"""The frozen original, and the loss that makes a student imitate it."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from paring.graph.capture import Batch
from paring.graph.layers import Linear, Readout
from paring.graph.network import Network
from paring.graph.stack import Flow, Packing, Sublayer
from paring.tasks.task import Task
from paring.train.cache import Lesson
from paring.train.devices import has_fast_bfloat16, mixed_precision

_HINTED_SUBLAYERS = 3
# Hidden states are compared, and cached, along their main directions only.
_HINT_RANK = 128
_HINT_WEIGHT = 10.0


@contextmanager
def watch(network: Network, names: list[str]) -> Iterator[dict[str, Flow]]:
    """While this is open, the dict holds the latest output of each named sublayer."""
    states: dict[str, Flow] = {}

    def mark(layer: Sublayer, inputs: tuple[Tensor, Packing, bool], output: Tensor) -> None:
        states[layer.name] = Flow(output, inputs[1])

    with ExitStack() as markers:
        for layer, _ in network.sublayers():
            if layer.name in names:
                markers.enter_context(layer.register_forward_hook(mark))
        yield states


class Teacher:
    """Gives lessons, and marks a student's answers to them. `sample` fixes the scale of each loss term."""

    def __init__(self, original: Network, task: Task, sample: list[Batch]) -> None:
        self.network = original.copy().requires_grad_(False)
        self.device = original.device
        if has_fast_bfloat16(self.device):
            for product in self.network.find(Linear).values():
                product.bfloat16()
        self._task = task
        layers = [(layer.name, narrow) for layer, narrow in original.sublayers()]
        spaced = {len(layers) * (step + 1) // _HINTED_SUBLAYERS - 1 for step in range(_HINTED_SUBLAYERS)}
        self._narrow = dict(layers[index] for index in sorted(spaced) if index >= 0)
        start = time.monotonic()
        outputs, states = zip(*map(self._run, sample), strict=True)
        self.seconds_per_batch = (time.monotonic() - start) / len(sample)
        self._readouts = {name: _main_directions(torch.cat([s[name] for s in states])) for name in self._narrow}
        answers = torch.cat(outputs)
        self._spread = float(task.divergence(answers.mean(0).expand_as(answers), answers)) + 1e-9

    def enrol(self, student: Network) -> None:
        """Give a copy of the original the readouts by which its hidden states are compared."""
        for layer, _ in student.sublayers():
            if readout := self._readouts.get(layer.name):
                layer.readout = Readout(readout.weight, readout.bias)

    @torch.no_grad()
    def lesson(self, batch: Batch) -> Lesson:
        outputs, states = self._run(batch)
        with mixed_precision(self.device):
            return Lesson(batch, outputs, {name: self._readouts[name](state) for name, state in states.items()})

    def loss(self, student: Network, lesson: Lesson) -> Tensor:
        """The outputs' divergence, plus the hidden states' squared error. Each is 1 for a blind guess."""
        with watch(student, list(self._narrow)) as states:
            outputs = student(**lesson.inputs)
        loss = self.divergence(outputs.float(), lesson.outputs)
        for layer, narrow in student.sublayers():
            if layer.readout:
                state, hint = states[layer.name], lesson.hints[layer.name]
                if narrow and not self._narrow[layer.name]:  # the student has lost its later attention
                    hint = state.packing.first(hint)
                error = layer.readout(state.values)[: len(hint)].float() - hint
                loss = loss + _HINT_WEIGHT / len(states) * error.square().mean()
        return loss

    def divergence(self, outputs: Tensor, wanted: Tensor) -> Tensor:
        return self._task.divergence(outputs, wanted) / self._spread

    @torch.no_grad()
    def _run(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        with watch(self.network, list(self._narrow)) as states, mixed_precision(self.device):
            outputs = self.network(**batch).float()
        return outputs, {name: state.values[: state.packing.count] for name, state in states.items()}


def _main_directions(states: Tensor) -> Readout:
    """A projection of these states whose outputs are centred, with a mean variance of 1."""
    states = states.float()
    mean, spread = states.mean(0), states.std(0, correction=0)
    # Standardised first, or a few huge channels would be all that counts.
    spread = spread.clamp(min=float(spread.median()) + 1e-6)
    standard = (states - mean) / spread
    variances, directions = torch.linalg.eigh((standard.T @ standard).cpu() / len(states))
    directions = directions[:, -_HINT_RANK:] / variances[-_HINT_RANK:].mean().clamp(min=1e-6).sqrt()
    weight = directions.T.to(states.device) / spread
    return Readout(weight, -weight @ mean)
