"""A torch module to a `Network` that is checked to give the same answers."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils._pytree import tree_leaves

from paring.errors import InputError, first_line
from paring.graph.flatten import flatten
from paring.graph.lift import lift
from paring.graph.network import Network
from paring.graph.trace import same_values
from paring.runtime.prompts import cache_inputs

Batch = dict[str, Tensor]

_CHECKED_LENGTHS = (2, 30, 120, 500)


class FirstOutput(nn.Module):
    """A model that takes its inputs in a fixed order, and returns only its logits or first tensor.

    With `whole`, the output is returned as it is.
    """

    def __init__(self, model: nn.Module, input_names: list[str], whole: bool = False) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names
        self.whole = whole

    def forward(self, *inputs: Tensor) -> Tensor:
        output = self.model(**dict(zip(self.input_names, inputs, strict=True)))
        if self.whole:
            return output
        if isinstance(output, dict) and "logits" in output:
            return output["logits"]
        return next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))


def export_program(model: nn.Module, example: Batch) -> ExportedProgram:
    """Capture `model(*example)` for any number of rows, and any length that the model allows."""
    shapes = torch.export.ShapesCollection()
    caches = cache_inputs(example)
    for name, value in example.items():
        is_sequence = value.ndim == 3 or (value.ndim == 2 and not value.is_floating_point())
        shapes[value] = {0: Dim.DYNAMIC} | (
            {2: Dim.DYNAMIC} if name in caches else {1: Dim.AUTO} if is_sequence else {}
        )
    with explained("can't be captured", "Replace Python branches on values or shapes by tensor operations."):
        return torch.export.export(model, tuple(example.values()), dynamic_shapes=shapes)  # type: ignore[arg-type]


@torch.no_grad()
def capture(model: nn.Module, example: Batch, checks: list[Batch]) -> tuple[Network, ExportedProgram]:
    """The model as a network, and as it was captured. `checks` are batches of other shapes.

    The network shares weights with `model`, which must be the caller's own float32 copy in eval mode.
    """
    wrapped = FirstOutput(model, list(example))
    batches = [example, *checks]
    with explained("fails on the data", "Check that the data is what its forward takes."):
        expected = [wrapped(*batch.values()) for batch in batches]
    program = _program(model, example)
    for batch in [] if cache_inputs(example) else _other_lengths(program, example):
        with suppress(Exception):  # the model itself may not take that length
            if (output := wrapped(*batch.values())).isfinite().all():
                batches.append(batch)
                expected.append(output)
    flat = flatten(program)
    for only in (None, ()):
        network = lift(flat, example, only)
        if all(_gives(network, batch, output) for batch, output in zip(batches, expected, strict=True)):
            if only is not None:
                network.untouched.append("Nothing is pruned: skipping padding changes the model's answers.")
            return network, program
    raise InputError(
        f"The model's forward depends on the shape of its input{_shape_branches(program)}, so one graph "
        "can't serve every batch. Replace the branch by tensor operations."
    )


@torch.no_grad()
def recapture(model: nn.Module, example: Batch, sublayers: list[str]) -> Network:
    """The structure that `capture` found earlier, in a model whose weights needn't be the same."""
    return lift(flatten(_program(model, example)), example, sublayers)


def _program(model: nn.Module, example: Batch) -> ExportedProgram:
    """A language model's new cache is part of its output."""
    return export_program(FirstOutput(model, list(example), whole=bool(cache_inputs(example))), example)


def _other_lengths(program: ExportedProgram, example: Batch) -> list[Batch]:
    """The example's first row, cut or repeated along each length that the program leaves free."""
    inputs = program.graph.find_nodes(op="placeholder")[-len(example) :]
    sizes = {name: node.meta["val"].shape[1:2] for name, node in zip(example, inputs, strict=True)}
    free = [name for name, size in sizes.items() if size and not is_concrete_int(size[0])]
    return [
        {
            name: value[:1, torch.arange(length) % value.shape[1]] if name in free else value[:1]
            for name, value in example.items()
        }
        for length in (_CHECKED_LENGTHS if free else ())
    ]


def _gives(network: Network, batch: Batch, expected: Tensor) -> bool:
    try:
        return same_values(network(**batch), expected)
    except RuntimeError:  # a size of the example is built into the graph
        return False


def _shape_branches(program: ExportedProgram) -> str:
    """Where, outside torch, the forward asked a question about a size."""
    values = (node.meta["val"] for node in program.graph.nodes if node.op == "placeholder")
    guards = next(value for value in values if isinstance(value, Tensor)).fake_mode.shape_env.guards  # type: ignore[attr-defined]
    frames = [guard.sloc.framework_loc for guard in guards]
    places = [_place(frame) for frame in frames if isinstance(frame, traceback.FrameSummary) and _is_users(frame)]
    return f" at {places[0]}" if places else ""


def _is_users(frame: traceback.FrameSummary) -> bool:
    libraries = (Path(torch.__file__).parent, Path(__file__).parents[1])
    return frame.name == "forward" and not any(map(Path(frame.filename).is_relative_to, libraries))


def _place(frame: traceback.FrameSummary) -> str:
    return f"{Path(frame.filename).name}:{frame.lineno} (`{frame.line}`)"


@contextmanager
def explained(problem: str, fix: str) -> Iterator[None]:
    """Turn whatever the user's forward raises into one line that names its place."""
    try:
        yield
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame)]
        where = f" at {_place(frames[-1])}" if frames else ""
        raise InputError(f"The model {problem}{where}: {first_line(error).rstrip('.')}. {fix}") from error
