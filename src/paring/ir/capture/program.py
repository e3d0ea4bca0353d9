"""A torch module to a `Network` that is checked to give the same answers."""

import io
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from paring.errors import InputError, first_line
from paring.ir.capture.calling import Flat
from paring.ir.capture.flatten import flatten
from paring.ir.capture.lift import lift
from paring.ir.channels import Coupling, gathered, keep_channels, positions, remade, ungrouped
from paring.ir.network import Batch, Network
from paring.ir.trace import same_values
from paring.serve.prompts import cache_inputs
from paring.tasks.outputs import Outputs
from paring.tasks.task import Task

_NO_FIX = "Paring needs one graph for all inputs, so it doesn't take this model."
_CHECKED_LENGTHS = (2, 30, 120, 500)


def export_program(model: nn.Module, example: Batch) -> ExportedProgram:
    """Capture `model(*example)` for any number of rows, and any length that the model allows."""
    shapes = torch.export.ShapesCollection()
    caches = cache_inputs(example)
    for name, value in example.items():
        is_sequence = value.ndim == 3 or (value.ndim == 2 and not value.is_floating_point())
        shapes[value] = {0: Dim.DYNAMIC} | (
            {2: Dim.DYNAMIC} if name in caches else {1: Dim.AUTO} if is_sequence else {}
        )
    is_own = not any(type(part).__module__.startswith("transformers.") for part in model.modules())
    fix = "Replace Python branches on values or shapes by tensor operations." if is_own else _NO_FIX
    with explained("can't be captured", fix), redirect_stderr(io.StringIO()):  # torch prints the graph so far
        return torch.export.export(model, tuple(example.values()), dynamic_shapes=shapes)  # type: ignore[arg-type]


@torch.no_grad()
def capture(
    model: nn.Module, example: Batch, checks: list[Batch], task: Task | None = None
) -> tuple[Network, ExportedProgram]:
    """The model as a network, and as it was captured. `checks` are batches of other shapes.

    The network shares weights with `model`, which must be the caller's own float32 copy in eval mode.
    """
    model.requires_grad_(False)  # torch can't convert attention whose bias wants a gradient
    wrapped = Flat(model, list(example), task.outputs if task else None)
    counted = task.counted if task and task.reads_offsets else lambda outputs, _: outputs
    batches = [example, *checks]
    with explained("fails on the data", "Check that the data is what its forward takes."):
        expected = [counted(wrapped.first(batch), batch) for batch in batches]
    if not all(output.isfinite().all() for output in expected):
        raise InputError("The original model gives NaN or infinity on rows of the data. Repair it or them.")
    program = export_program(wrapped, example)
    for batch in [] if cache_inputs(example) else _other_lengths(program, example):
        with suppress(Exception):  # the model itself may not take that length
            if (output := counted(wrapped.first(batch), batch)).isfinite().all():
                batches.append(batch)
                expected.append(output)
    flat = flatten(program)
    for only in (None, ()):
        network = lift(flat, example, only)
        network.outputs = wrapped.outputs
        if all(_gives(network, counted, *both) for both in zip(batches, expected, strict=True)):
            if not _cuts_cleanly(network, example):
                network.coupling = Coupling()
                network.untouched.append("No channels are pruned: a trial cut gave other answers than it should.")
            if left_out := wrapped.left_out(example):
                network.untouched.insert(0, f"These outputs of the original are left out: {', '.join(left_out)}.")
            if only is not None:
                network.untouched.append("Padding is not skipped: that changes the model's answers.")
            return network, program
    raise InputError(
        f"The model's forward depends on the shape of its input{_shape_branches(program)}, so one graph "
        "can't serve every batch. Replace the branch by tensor operations."
    )


@torch.no_grad()
def recapture(model: nn.Module, example: Batch, parts: Collection[str], outputs: Outputs | None = None) -> Network:
    """The structure that `capture` found earlier, in a model whose weights needn't be the same."""
    network = lift(flatten(export_program(Flat(model, list(example), outputs), example)), example, parts)
    network.outputs = outputs
    return network


def _cuts_cleanly(network: Network, example: Batch) -> bool:
    """Whether taking the last units out of every channel group is the same as only not reading them."""
    if not network.channel_groups():
        return True
    cut, silenced = network.copy(sharing=network), network.copy(sharing=network)
    kept = {
        group.name: group.first_channels((group.units - group.parts) * group.size) for group in network.channel_groups()
    }
    for name, layout in network.coupling.readers.items():
        if kept.keys() & dict(layout):
            layer = getattr(network.body, name)
            weight, read = ungrouped(layer.weight, layer.form.groups), positions(layout, network.channels, kept)
            weight = torch.zeros_like(weight).index_copy_(1, read, weight[:, read])
            setattr(silenced.body, name, remade(layer, gathered(weight, layer.form.groups), layer.bias))
    keep_channels(cut.body, network.coupling, kept)
    return _gives(cut, lambda outputs, _: outputs, example, silenced(**example))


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


def _gives(network: Network, counted: Callable[[Tensor, Batch], Tensor], batch: Batch, expected: Tensor) -> bool:
    try:
        return same_values(counted(network(**batch), batch), expected)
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
def explained(problem: str, fix: str, whose: str = "model") -> Iterator[None]:
    """Turn whatever the user's forward raises into one line that names its place."""
    try:
        yield
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame)]
        where = f" at {_place(frames[-1])}" if frames else ""
        raise InputError(f"The {whose} {problem}{where}: {first_line(error).rstrip('.')}. {fix}") from error
