"""The original, and the loss that makes a student imitate it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from paring.ir.capture.program import Batch
from paring.ir.layers import Product, Readout
from paring.ir.network import Network
from paring.tasks.task import Task
from paring.train.cache import Lesson
from paring.train.devices import has_fast_bfloat16, mixed_precision
from paring.train.hints import Hints, watch

Loss = Callable[[Tensor, Tensor], Tensor]
_ANSWERS_FOR_THE_SPREAD = 256  # of a batch


@dataclass(frozen=True)
class Mix:
    """Loss = alpha x task loss + (1 - alpha) x divergence + beta x hints. The two functions replace the task's own."""

    alpha: float = 0.0
    beta: float = 1.0
    online: bool = False  # the teacher learns from the labels too, in the same steps
    label_loss: Loss | None = None
    divergence: Loss | None = None


class Teacher:
    """Gives lessons, and marks a student's answers to them. `sample` fixes the scale of each loss term."""

    def __init__(self, original: Network, task: Task, sample: list[Batch], mix: Mix | None = None) -> None:
        self.mix = mix = mix or Mix()
        self.network = original.copy().requires_grad_(mix.online)
        self.device = original.device
        if has_fast_bfloat16(self.device) and not mix.online:
            for product in self.network.find(Product).values():
                product.bfloat16()
        self._task, self._sample = task, sample
        self._divergence, self._label_loss = mix.divergence or task.divergence, mix.label_loss or task.label_loss
        self._hints: Hints | None = None

    @cached_property
    def _spread(self) -> float:
        """The divergence of a blind guess."""
        with torch.no_grad():
            answers = [
                self.counted(self._answer(batch).outputs, batch)[:_ANSWERS_FOR_THE_SPREAD].clone()
                for batch in self._sample
            ]
            answers = [torch.cat(answers)] if len({part.shape[1:] for part in answers}) == 1 else answers
            spreads = [float(self._divergence(part.mean(0).expand_as(part), part)) for part in answers]
        return abs(sum(spreads)) / len(spreads) + 1e-9

    def to(self, device: torch.device) -> "Teacher":
        self.device = device
        for module in (self.network, *(self._hints.readouts.values() if self._hints else ())):
            module.to(device)
        return self

    def enrol(self, student: Network) -> None:
        """Choose what this student copies besides the outputs. It must come before the lessons that it trains on."""
        self._hints = Hints(self.network, student, self._sample) if self.mix.beta else None

    @property
    def readouts(self) -> dict[str, Readout] | None:
        """What makes the hints out of its sublayers' outputs, by their paths. None if there are other hints too."""
        if self._hints is None:
            return {}
        return self._hints.readouts if self._hints.readouts.keys() == set(self._hints.teacher_paths) else None

    @torch.no_grad()
    def lesson(self, batch: Batch) -> Lesson:
        """A teacher that is still learning answers only when the lesson is marked."""
        return Lesson(batch, torch.empty(0), {}) if self.mix.online else self._answer(batch)

    def loss(self, student: Network, lesson: Lesson) -> Tensor:
        """The divergence and the hints' error are each 1 for a blind guess."""
        own: Tensor | float = 0.0
        if self.mix.online:
            with torch.set_grad_enabled(torch.is_grad_enabled() and bool(lesson.labels)):
                answer = self._answer(lesson.inputs)
            own = self._task_loss(answer.outputs, lesson) if lesson.labels else 0.0
            lesson = replace(lesson, outputs=answer.outputs.detach(), hints=answer.hints)
        with watch(student, self._hints.student_paths if self._hints else []) as states:
            outputs = student(**lesson.inputs).float()
        loss = self.divergence(outputs, lesson)
        if lesson.labels and self.mix.alpha:
            loss = (1 - self.mix.alpha) * loss + self.mix.alpha * self._task_loss(outputs, lesson)
        if self._hints:
            loss = loss + self.mix.beta * self._hints.loss(student, states, lesson.hints)
        return loss + own

    def counted(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self._task.counted(outputs, batch)

    def divergence(self, outputs: Tensor, lesson: Lesson) -> Tensor:
        return self._divergence(*(self.counted(it, lesson.inputs) for it in (outputs, lesson.outputs))) / self._spread

    def _task_loss(self, outputs: Tensor, lesson: Lesson) -> Tensor:
        return self._label_loss(outputs[lesson.labels["rows"]], lesson.labels["values"]) / self._spread

    def _answer(self, batch: Batch) -> Lesson:
        with watch(self.network, self._hints.teacher_paths if self._hints else []) as states:
            with mixed_precision(self.device):
                outputs = self.network(**batch).float()
            with torch.no_grad(), mixed_precision(self.device):
                return Lesson(batch, outputs, self._hints.wanted(states) if self._hints else {})
