"""What a student copies besides the teacher's outputs: hidden states, and maps of where it looks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from paring.ir.layers import Add, Convolution, Readout
from paring.ir.network import Batch, Network
from paring.ir.packing import Flow
from paring.ir.recording import Call, modules_at, recording
from paring.ir.sublayer import Sublayer
from paring.train.devices import mixed_precision
from paring.train.least_squares import Damping, fit

_HINTED_DEPTHS = 3
# Hidden states are compared, and cached, along their main directions only.
_RANK = 128
_STATE_WEIGHT, _MAP_WEIGHT = 10.0, 1.0
_FEWEST_MAP_POSITIONS = 9
# In a fresh student the values hardly vary yet, but they soon will.
_DAMPING = Damping(fixed=0.025, per_sample=0.5, of_the_mean=0.1)
_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}

State = Tensor | Flow  # a feature map (rows, channels, *sizes), or a sublayer's stream


def states_in(calls: Mapping[str, Call]) -> dict[str, State]:
    """Of recorded modules. A sublayer's second argument is its packing."""
    return {
        path: Flow(call.output, call.arguments[1]) if len(call.arguments) > 2 else call.output
        for path, call in calls.items()
    }


def attention_transfer(student_map: Tensor, teacher_map: Tensor) -> Tensor:
    """Zagoruyko and Komodakis's loss, between normalised maps of (rows, places)."""
    return (student_map - teacher_map).square().sum(1).mean()


def attention_map(state: State, sizes: tuple[int, ...]) -> Tensor:
    """(rows, positions): each place's mean squared feature, interpolated to `sizes`, with a length of 1."""
    if isinstance(state, Flow):  # an image's patches, after any tokens that aren't
        energy = state.packing.pad(state.values.float().square().mean(1))
        side = math.isqrt(energy.shape[1])
        energy = energy[:, -side * side :].unflatten(1, (1, side, side))
    else:
        energy = torch.linalg.vector_norm(state, dim=1, keepdim=True).float().square()
    if energy.shape[2:] != sizes:
        shrinks = energy.shape[2] > sizes[0]
        energy = functional.interpolate(energy, sizes, mode="area" if shrinks else _MODES[energy.ndim])
    return functional.normalize(energy.flatten(1))


@dataclass(frozen=True)
class _Match:
    student: str
    teacher: str
    sizes: tuple[int, ...] = ()  # of the maps; none where hidden states are compared
    deviation: float = 1.0  # the error of a blind guess


class Hints:
    """Matches a few of a student's layers with the teacher's, by depth and by the size of their maps.

    The student's matched sublayers get readouts, by which their states are compared.
    """

    @torch.no_grad()
    def __init__(self, teacher: Network, student: Network, sample: list[Batch]) -> None:
        self.readouts: dict[str, Readout] = {}
        self._matches: list[_Match] = []
        theirs, ours = _states(teacher, sample), _states(student, sample)
        layers = [[path for path in states[0] if isinstance(states[0][path], Flow)] for states in (theirs, ours)]
        if all(layers) and _count(theirs[0][layers[0][0]]) == _count(ours[0][layers[1][0]]):
            for step in range(1, _HINTED_DEPTHS + 1):
                wanted, given = (paths[max(0, len(paths) * step // _HINTED_DEPTHS - 1)] for paths in layers)
                if wanted not in self.readouts and given not in self.student_paths:
                    self._match_states(student, _Match(given, wanted), theirs, ours)
        elif any(value.ndim > 2 for value in sample[0].values()):
            self._match_maps(theirs, ours)

    @property
    def teacher_paths(self) -> list[str]:
        return [match.teacher for match in self._matches]

    @property
    def student_paths(self) -> list[str]:
        return list(dict.fromkeys(match.student for match in self._matches))

    def wanted(self, states: Mapping[str, State]) -> dict[str, Tensor]:
        """What a batch keeps of the teacher's states."""
        return {
            match.teacher: attention_map(states[match.teacher], match.sizes)
            if match.sizes
            else self.readouts[match.teacher](_real(states[match.teacher]))
            for match in self._matches
        }

    def loss(self, student: Network, states: Mapping[str, State], wanted: Mapping[str, Tensor]) -> Tensor | float:
        total: Tensor | float = 0.0
        for match in self._matches:
            state, hint, sublayer = states[match.student], wanted[match.teacher], student.get_submodule(match.student)
            if match.sizes:
                error = attention_transfer(attention_map(state, match.sizes), hint)
                total = total + _MAP_WEIGHT / match.deviation * error
            elif isinstance(sublayer, Sublayer) and sublayer.readout and isinstance(state, Flow):
                values, hint = _alike(state, hint)
                total = total + _STATE_WEIGHT * (sublayer.readout(values).float() - hint).square().mean()
        return total / max(1, len(self._matches))

    def _match_states(
        self, student: Network, match: _Match, theirs: list[dict[str, State]], ours: list[dict[str, State]]
    ) -> None:
        readout = _main_directions(torch.cat([_real(states[match.teacher]) for states in theirs]))
        pairs = [
            _alike(given[match.student], readout(_real(wanted[match.teacher]).float()))
            for wanted, given in zip(theirs, ours, strict=True)
        ]
        values, hints = (torch.cat(side).float() for side in zip(*pairs, strict=True))
        sublayer = student.get_submodule(match.student)
        assert isinstance(sublayer, Sublayer)
        same = values.shape[1] == readout.weight.shape[1] and float((readout(values) - hints).square().mean()) < 0.05
        sublayer.readout = Readout(readout.weight, readout.bias) if same else Readout(*fit(values, hints, _DAMPING))
        self.readouts[match.teacher] = readout
        self._matches.append(match)

    def _match_maps(self, theirs: list[dict[str, State]], ours: list[dict[str, State]]) -> None:
        wanted, given = _maps(theirs[0]), _maps(ours[0])
        for position, (path, sizes) in enumerate(wanted.items(), 1):
            distances = {
                other: abs(math.log(math.prod(sizes) / math.prod(its)))
                + abs(position / len(wanted) - index / len(given))
                for index, (other, its) in enumerate(given.items(), 1)
                if len(its) == len(sizes)
            }
            if distances and position > len(wanted) - _HINTED_DEPTHS:
                nearest = min(distances, key=distances.__getitem__)
                common = min(sizes, given[nearest])
                maps = torch.cat([attention_map(states[path], common) for states in theirs])
                self._matches.append(_Match(nearest, path, common, float(maps.var(0, correction=0).sum()) + 1e-4))


def _states(network: Network, sample: list[Batch]) -> list[dict[str, State]]:
    """The outputs of the sublayers, and of the last convolution or sum that gives each size of map."""
    paths = [path for kind in (Convolution, Add, Sublayer) for path in network.find(kind)]
    found = []
    for batch in sample if paths else ():
        with recording(modules_at(network, paths)) as calls, mixed_precision(network.device):
            network(**batch)
        states = states_in(calls)
        paths = list(
            {state.shape[2:] if isinstance(state, Tensor) else path: path for path, state in states.items()}.values()
        )
        found.append({path: state for path, state in states.items() if path in paths})
    return found or [{}]


def _maps(states: Mapping[str, State]) -> dict[str, tuple[int, ...]]:
    """The parts whose outputs are maps of some size, or tokens that lie in a square."""
    found = {}
    for path, state in states.items():
        if isinstance(state, Tensor):
            found[path] = tuple(state.shape[2:])
        elif len(state.values) >= state.packing.count:
            length = state.packing.mask.shape[1]
            found[path] = (math.isqrt(length),) * 2 if length - math.isqrt(length) ** 2 <= 2 else ()
    return {path: sizes for path, sizes in found.items() if math.prod(sizes) >= _FEWEST_MAP_POSITIONS}


def _count(state: State) -> int:
    assert isinstance(state, Flow)
    return state.packing.count


def _real(state: State) -> Tensor:
    assert isinstance(state, Flow)
    return state.values[: state.packing.count]


def _alike(state: State, hint: Tensor) -> tuple[Tensor, Tensor]:
    """Both for every token; or for first tokens, if either model computes only those."""
    assert isinstance(state, Flow)
    values, packing = _real(state), state.packing
    if len(values) > len(hint):
        return packing.first(values), hint
    return values, packing.first(hint) if len(hint) > len(values) else hint


def _main_directions(states: Tensor) -> Readout:
    """A projection of these states whose outputs are centred, with a mean variance of 1."""
    states = states.float()
    mean, deviation = states.mean(0), states.std(0, correction=0)
    # Standardised first, or a few huge channels would be all that counts.
    deviation = deviation.clamp(min=float(deviation.median()) + 1e-6)
    standard = (states - mean) / deviation
    variances, directions = torch.linalg.eigh((standard.T @ standard).cpu() / len(states))
    directions = directions[:, -_RANK:] / variances[-_RANK:].mean().clamp(min=1e-6).sqrt()
    weight = directions.T.to(states.device) / deviation
    return Readout(weight, -weight @ mean)
