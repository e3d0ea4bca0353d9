"""A cascade's early stages and its gate as plain tensors, and back."""

import copy

from torch import Tensor

from paring.ir.cascade import Cascade, Gate, Stage
from paring.ir.first_stage import FirstStage
from paring.ir.network import Batch, Network
from paring.serve.cascade import FirstStageSizes
from paring.serve.manifest import Edits, StoredCascade
from paring.sources.edits import put_together, take_apart

_STAGES, _DECIDING_TOKENS = "stages.", "gate.deciding_tokens"


def take_cascade_apart(cascade: Cascade) -> tuple[StoredCascade, dict[str, Tensor]]:
    """All but its last stage, which is stored as a single network is."""
    early: list[Edits | FirstStageSizes] = []
    tensors = {} if cascade.gate.deciding_tokens is None else {_DECIDING_TOKENS: cascade.gate.deciding_tokens}
    for number, stage in enumerate(cascade.early):
        shape, own = (stage.sizes, stage.state_dict()) if isinstance(stage, FirstStage) else take_apart(stage)
        early.append(shape)
        tensors |= {f"{_STAGES}{number}.{name}": tensor.contiguous() for name, tensor in own.items()}
    return StoredCascade(cascade.gate.kind, early, cascade.exits), tensors


def put_cascade_together(
    skeleton: Network, stored: StoredCascade, edits: Edits, tensors: dict[str, Tensor], example: Batch
) -> Cascade:
    """`skeleton` is a freshly captured original, and `edits` are the last stage's."""
    stages: list[Stage] = []
    for number, shape in enumerate(stored.early):
        prefix = f"{_STAGES}{number}."
        own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        if isinstance(shape, FirstStageSizes):
            stages.append(FirstStage(shape))
            stages[-1].load_state_dict(own)
        else:
            network = copy.deepcopy(skeleton)  # loading changes buffers too, which `copy()` would share
            put_together(network, shape, own, example)
            stages.append(network)
    last = {name: tensor for name, tensor in tensors.items() if not name.startswith((_STAGES, _DECIDING_TOKENS))}
    put_together(skeleton, edits, last, example)
    return Cascade([*stages, skeleton], stored.exits, Gate(stored.decisions, tensors.get(_DECIDING_TOKENS)))
