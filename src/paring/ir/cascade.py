"""A cascade: each stage answers the rows that it is sure of, and passes the others on to a larger one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paring.ir.first_stage import FirstStage
from paring.ir.network import Network
from paring.serve.cascade import Exit
from paring.tasks.task import Decisions

NO_CHOICE = -1e4  # the logit of a place in the padding
CERTAIN = 1e9  # the margin of a decision that doesn't count

Stage = Network | FirstStage


class Gate(nn.Module):
    """Reads a stage's logits as decisions. A row's margin is that of its least sure one.

    `deciding_tokens` (vocabulary,) marks those whose tags count, if the decisions are a tagger's.
    """

    deciding_tokens: Tensor | None

    def __init__(self, kind: Decisions, deciding_tokens: Tensor | None = None) -> None:
        super().__init__()
        self.kind = kind
        self.register_buffer("deciding_tokens", deciding_tokens)

    def decisions(self, logits: Tensor, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The logits as (rows, decisions, choices), and which decisions count (rows, decisions)."""
        if self.kind == "tags":
            assert self.deciding_tokens is not None
            return logits, (batch["attention_mask"] != 0) & self.deciding_tokens[batch["input_ids"]]
        if self.kind == "class":
            choices = logits[:, None]
        elif self.kind == "labels":
            choices = torch.stack([logits, torch.zeros_like(logits)], 2)
        else:
            choices = logits.unflatten(1, (2, -1)).masked_fill(batch["attention_mask"][:, None] == 0, NO_CHOICE)
        return choices, torch.ones_like(choices[..., 0], dtype=torch.bool)

    def margins(self, logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        """(rows,)."""
        choices, counted = self.decisions(logits, batch)
        return margin(choices).masked_fill(~counted, CERTAIN).amin(1)


def margin(choices: Tensor) -> Tensor:
    """How far the best logit along the last axis is ahead of the second."""
    best = choices.topk(2).values
    return best[..., 0] - best[..., 1]


def calibrated(own: Tensor, before: Tensor | None, exit: Exit) -> Tensor:
    """A stage's logits, from its own outputs and the logits of the stage `before`."""
    return exit.scale * own if before is None else exit.scale * own + exit.carry * before


class Cascade(nn.Module):
    """It takes and returns what its last stage does."""

    def __init__(self, stages: Sequence[Stage], exits: Sequence[Exit], gate: Gate) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.exits = list(exits)
        self.gate = gate

    @property
    def early(self) -> list[Stage]:
        return [stage for stage in list(self.stages)[:-1] if isinstance(stage, Stage)]

    @property
    def networks(self) -> list[Network]:
        """The stages that descend from the original, from the most pruned on."""
        return [stage for stage in self.stages if isinstance(stage, Network)]

    @property
    def last(self) -> Network:
        return self.networks[-1]

    def ending_in(self, network: Network) -> "Cascade":
        """With the same early stages."""
        return Cascade([*self.early, network], self.exits, self.gate)

    def forward(self, *inputs: Any, **named: Tensor) -> Any:
        logits, outputs = self.logits(self.last.named(*inputs, **named)), self.last.outputs
        return outputs.held(outputs.apart(logits)) if outputs else logits

    def logits(self, batch: Mapping[str, Tensor], number: int = 0, before: Tensor | None = None) -> Tensor:
        """For the rows that reach stage `number`, with several outputs joined."""
        logits = calibrated(self.stages[number](**batch), before, self.exits[number])
        if number == len(self.stages) - 1:
            return logits
        unsure = self.gate.margins(logits, batch) < self.exits[number].threshold
        if not unsure.any():
            return logits
        later = self.logits({name: values[unsure] for name, values in batch.items()}, number + 1, logits[unsure])
        return logits.index_put((unsure,), later)
