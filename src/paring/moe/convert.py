"""A dense network to a mixture, without a gradient step: splitting each layer, and sharing the budget out."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from paring.ir.blocks import run_blocks, split_into_blocks
from paring.ir.capture.program import Batch
from paring.ir.feed_forward import Branch, feed_forward_layers, predecessors
from paring.ir.network import Network
from paring.moe.samples import layers_in, sample_inputs
from paring.moe.split import LayerSplit, SplitConfig, plan_routing, split_layer
from paring.serve.routing import Routing
from paring.tasks.task import Task
from paring.train.devices import mixed_precision
from paring.train.loop import Progress


@torch.no_grad()
def split_network(
    dense: Network, config: SplitConfig, batches: list[Batch], seed: int, progress: Progress
) -> tuple[Network, dict[str, LayerSplit]]:
    """A copy with a router in each feed-forward layer, and the same share on in each."""
    network, seen = dense.copy(sharing=dense), sample_inputs(dense, batches)
    layers, before, generator = feed_forward_layers(network), predecessors(network), torch.Generator().manual_seed(seed)
    named, paths = {it.name: it for it in layers.values()}, {it.name: path for path, it in layers.items()}
    splits: dict[str, LayerSplit] = {}
    for index, (path, layer) in enumerate(layers.items(), 1):
        progress(f"Splitting layer {index} of {len(layers)}")
        routing = plan_routing(layer, config, named.get(before.get(layer.name, "")))
        previous = splits[paths[routing.follows]].best if routing.follows else None
        splits[path] = split_layer(layer, routing, seen.pop(path).float(), previous, generator)
    return network, splits


@torch.no_grad()
def measure_sensitivity(
    network: Network, dense: Network, task: Task, batches: list[Batch], progress: Progress
) -> dict[str, float]:
    """The divergence of the outputs when one layer alone skips experts."""
    blocks, layers, trial = split_into_blocks(dense), feed_forward_layers(network), network.copy(sharing=network)
    sensitivity, own = dict.fromkeys(layers, 0.0), feed_forward_layers(trial)
    for layer in own.values():
        _set_active(layer, None)
    with mixed_precision(dense.device):
        for batch in batches:
            wanted, stream = task.counted(dense(**batch).float(), batch), None
            for index, block in enumerate(blocks):
                progress(f"Measuring the sensitivity of block {index + 1} of {len(blocks)}")
                for path in layers_in(block, layers):
                    _set_active(own[path], routing_of(layers[path]).active)
                    outputs = run_blocks(blocks[index:], trial, batch, stream).float()
                    sensitivity[path] += float(task.divergence(task.counted(outputs, batch), wanted))
                    _set_active(own[path], None)
                stream = block(trial, batch, stream)
    return sensitivity


def share_out(
    network: Network, share: float, splits: Mapping[str, LayerSplit], sensitivity: Mapping[str, float]
) -> None:
    """Turn on one expert after another, wherever that does most good for its weights, up to `share` of them all."""
    layers = feed_forward_layers(network)
    routings = {path: routing_of(layer) for path, layer in layers.items()}
    prices = {
        path: (it.expand.weight.numel() + it.project.weight.numel()) / it.project.weight.shape[1]
        for path, it in layers.items()
    }
    losses = {
        path: (it.skipped * (sensitivity[path] + 1e-12) / (it.skipped[routings[path].active] + 1e-12)).tolist()
        for path, it in splits.items()
    }
    active = {path: max(1, it.active // 3) for path, it in routings.items()}
    spare = 1e-6 + sum(
        prices[path] * (share * (it.routed + it.shared) - it.shared - active[path] * it.size)
        for path, it in routings.items()
    )
    while moves := [
        ((losses[path][count] - losses[path][count + 1]) / cost, cost, path)
        for path, count in active.items()
        if count < routings[path].experts and (cost := prices[path] * routings[path].size) <= spare
    ]:
        _, cost, path = max(moves)
        active[path], spare = active[path] + 1, spare - cost
    for path, count in active.items():
        _set_active(layers[path], count)


def routing_of(layer: Branch) -> Routing:
    assert layer.experts
    return layer.experts.routing


def _set_active(layer: Branch, count: int | None) -> None:
    """None turns all on."""
    assert layer.experts
    layer.experts.routing = replace(layer.experts.routing, active=count or layer.experts.routing.experts)
