"""Calling a user's module with a flat list of inputs, and getting plain tensors back."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path

from paring.serve.prompts import cache_inputs
from paring.tasks.outputs import Outputs


def parameter_names(model: nn.Module, required: bool = False) -> list[str]:
    return [
        parameter.name
        for parameter in inspect.signature(model.forward).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and (parameter.default is parameter.empty or not required)
    ]


def call(model: nn.Module, inputs: dict[str, Tensor]) -> Any:
    """By name, or in order if the forward knows none of the names. "a.b" is entry b of the dict or tuple a."""
    known, given = parameter_names(model), dict[str, Any](inputs)
    for parameter in known:
        if entries := {name.partition(".")[2]: given.pop(name) for name in inputs if name.startswith(f"{parameter}.")}:
            given[parameter] = tuple(entries.values()) if all(map(str.isdigit, entries)) else entries
    if not given.keys() & known:
        return model(*given.values())
    takes_any = inspect.getfullargspec(inspect.unwrap(model.forward)).varkw
    return model(**{name: value for name, value in given.items() if takes_any or name in known})


def tensors_in(output: Any) -> dict[str, Tensor]:
    """The tensors of a forward's result, named by their keys or positions."""
    found = {}
    for path, leaf in tree_flatten_with_path(dict(output) if isinstance(output, Mapping) else output)[0]:
        steps = (getattr(step, "key", getattr(step, "name", f"output_{getattr(step, 'idx', 0)}")) for step in path)
        if isinstance(leaf, Tensor):
            found[".".join(map(str, steps)) or "output"] = leaf
    return found


class Flat(nn.Module):
    """A model that takes its inputs in a fixed order, and returns its logits or first tensor.

    With several `outputs`, it returns them joined into one line for each row, and then each by itself. A
    language model returns its logits, and then its new cache.
    """

    def __init__(self, model: nn.Module, input_names: list[str], outputs: Outputs | None = None) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names
        self.outputs = outputs

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        output = call(self.model, dict(zip(self.input_names, inputs, strict=True)))
        if cache_inputs(self.input_names):
            return output
        found = tensors_in(output)
        pieces = [found[name] for name in self._kept(found)]
        if not pieces[1:]:
            return pieces[0]
        return torch.cat([piece.flatten(1) if piece.ndim > 1 else piece[:, None] for piece in pieces], 1), *pieces

    def left_out(self, inputs: dict[str, Tensor]) -> list[str]:
        """The names of the model's tensors that aren't returned."""
        found = {} if cache_inputs(inputs) else tensors_in(call(self.model, inputs))
        return [name for name in found if name not in self._kept(found)]

    def _kept(self, found: Mapping[str, Tensor]) -> tuple[str, ...]:
        if self.outputs and found.keys() >= set(self.outputs.names):
            return self.outputs.names
        return (
            ("logits",)
            if "logits" in found
            else tuple(name for name, tensor in found.items() if tensor.is_floating_point() and tensor.ndim)[:1]
        )

    def first(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """What a `Network` of it gives."""
        outputs = self(*map(inputs.__getitem__, self.input_names))
        return outputs[0] if isinstance(outputs, tuple) else outputs
