"""The original, and the loss that makes a student imitate it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from paring.ir.layers import Layer, Readout
from paring.ir.network import Batch, Network
from paring.ir.recording import modules_at, recording
from paring.tasks.task import Task
from paring.train.cache import TeacherBatch
from paring.train.devices import has_fast_bfloat16, mixed_precision
from paring.train.hints import Hints, states_in

Loss = Callable[[Tensor, Tensor], Tensor]
_ANSWERS_FOR_THE_BLIND_LOSS = 256  # of a batch


@dataclass(frozen=True)
class Mix:
    """Loss = alpha x task loss + (1 - alpha) x divergence + beta x hints. The two functions replace the task's own."""

    alpha: float = 0.0
    beta: float = 1.0
    online: bool = False  # the teacher learns from the labels too, in the same steps
    label_loss: Loss | None = None
    divergence: Loss | None = None


def distillation_loss(
    task: Tensor | float, divergence: Tensor, transfer: Tensor | float, alpha: float, beta: float
) -> Tensor:
    return alpha * task + (1 - alpha) * divergence + beta * transfer


class Teacher:
    """Gives batches, and marks a student's answers to them. `sample` fixes the scale of each loss term."""

    def __init__(self, original: Network, task: Task, sample: list[Batch], mix: Mix | None = None) -> None:
        self.mix = mix = mix or Mix()
        self.network = original.copy().requires_grad_(mix.online)
        self.device = original.device
        if has_fast_bfloat16(self.device) and not mix.online:
            for layer in self.network.find(Layer).values():
                layer.bfloat16()
        self.task, self._sample = task, sample
        self._divergence, self._label_loss = mix.divergence or task.divergence, mix.label_loss or task.label_loss
        self._hints: Hints | None = None

    @cached_property
    def _blind_loss(self) -> float:
        """The divergence of a blind guess."""
        with torch.no_grad():
            answers = [
                self.task.counted(self._answer(batch).outputs, batch)[:_ANSWERS_FOR_THE_BLIND_LOSS].clone()
                for batch in self._sample
            ]
            answers = [torch.cat(answers)] if len({part.shape[1:] for part in answers}) == 1 else answers
            losses = [float(self._divergence(part.mean(0).expand_as(part), part)) for part in answers]
        return abs(sum(losses)) / len(losses) + 1e-9

    def to(self, device: torch.device) -> "Teacher":
        self.device = device
        for module in (self.network, *(self._hints.readouts.values() if self._hints else ())):
            module.to(device)
        return self

    def attach(self, student: Network) -> None:
        """Choose what this student copies besides the outputs. It must come before the batches that it trains on."""
        self._hints = Hints(self.network, student, self._sample) if self.mix.beta else None

    @property
    def readouts(self) -> dict[str, Readout] | None:
        """What makes the hints out of its sublayers' outputs, by their paths. None if there are other hints too."""
        if self._hints is None:
            return {}
        return self._hints.readouts if self._hints.readouts.keys() == set(self._hints.teacher_paths) else None

    @torch.no_grad()
    def label(self, batch: Batch) -> TeacherBatch:
        """A teacher that is still learning answers only when the batch is marked."""
        return TeacherBatch(batch, torch.empty(0), {}) if self.mix.online else self._answer(batch)

    def loss(self, student: Network, teacher_batch: TeacherBatch) -> Tensor:
        """The divergence and the hints' error are each 1 for a blind guess."""
        own: Tensor | float = 0.0
        if self.mix.online:
            with torch.set_grad_enabled(torch.is_grad_enabled() and bool(teacher_batch.labels)):
                answer = self._answer(teacher_batch.inputs)
            own = self._task_loss(answer.outputs, teacher_batch) if teacher_batch.labels else 0.0
            teacher_batch = replace(teacher_batch, outputs=answer.outputs.detach(), hints=answer.hints)
        with recording(modules_at(student, self._hints.student_paths if self._hints else [])) as calls:
            outputs = student(**teacher_batch.inputs).float()
        alpha = self.mix.alpha if teacher_batch.labels else 0.0
        task = self._task_loss(outputs, teacher_batch) if alpha else 0.0
        transfer = self._hints.loss(student, states_in(calls), teacher_batch.hints) if self._hints else 0.0
        return distillation_loss(task, self.divergence(outputs, teacher_batch), transfer, alpha, self.mix.beta) + own

    def divergence(self, outputs: Tensor, teacher_batch: TeacherBatch) -> Tensor:
        return (
            self._divergence(
                *(self.task.counted(side, teacher_batch.inputs) for side in (outputs, teacher_batch.outputs))
            )
            / self._blind_loss
        )

    def _task_loss(self, outputs: Tensor, teacher_batch: TeacherBatch) -> Tensor:
        return (
            self._label_loss(outputs[teacher_batch.labels["rows"]], teacher_batch.labels["values"]) / self._blind_loss
        )

    def _answer(self, batch: Batch) -> TeacherBatch:
        with recording(modules_at(self.network, self._hints.teacher_paths if self._hints else [])) as calls:
            with mixed_precision(self.device):
                outputs = self.network(**batch).float()
            with torch.no_grad(), mixed_precision(self.device):
                return TeacherBatch(batch, outputs, self._hints.wanted(states_in(calls)) if self._hints else {})
