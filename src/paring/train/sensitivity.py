"""How far the outputs move when one module alone is changed."""

from collections.abc import Callable, Collection

import torch
from torch import nn

from paring.ir.blocks import Block, run_blocks
from paring.ir.network import Batch, Network
from paring.tasks.task import Task
from paring.train.loop import Progress


@torch.no_grad()
def measure_sensitivity(
    network: Network,
    blocks: list[Block],
    task: Task,
    batches: list[Batch],
    paths: Collection[str],
    changed: Callable[[str], nn.Module],
    progress: Progress,
) -> dict[str, float]:
    """For each path, the divergence with the `changed` module there. The blocks before it run only once."""
    starts = {path: _first_block(blocks, path) for path in paths}
    trial, divergences = network.copy(sharing=network), dict.fromkeys(paths, 0.0)
    for batch in batches:
        wanted, stream = task.counted(network(**batch).float(), batch), None
        for index, block in enumerate(blocks):
            progress(f"Measuring the sensitivity of block {index + 1} of {len(blocks)}")
            for path in (path for path, start in starts.items() if start == index):
                trial.set_submodule(path, changed(path))
                outputs = run_blocks(blocks[index:], trial, batch, stream).float()
                divergences[path] += float(task.divergence(task.counted(outputs, batch), wanted))
                trial.set_submodule(path, network.get_submodule(path))
            stream = block(network, batch, stream)
    return divergences


def _first_block(blocks: list[Block], path: str) -> int:
    """An embedding table is in none, and is read from the start."""
    holding = (index for index, block in enumerate(blocks) if {path, f"{path}.expand"} & block.layers.keys())
    return next(holding, 0)
