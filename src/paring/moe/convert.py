"""A dense network to a mixture, without a gradient step: splitting each layer, and sharing the budget out."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from paring.ir.feed_forward import feed_forward_layers, predecessors
from paring.ir.network import Batch, Network
from paring.ir.sublayer import Branch
from paring.moe.samples import sample_inputs
from paring.moe.split import LayerSplit, SplitConfig, plan_routing, split_layer
from paring.passes.allocation import Levels, allocate
from paring.serve.routing import Routing
from paring.train.loop import Progress


@torch.no_grad()
def split_network(
    dense: Network, config: SplitConfig, batches: list[Batch], seed: int, progress: Progress
) -> tuple[Network, dict[str, LayerSplit]]:
    """A copy with a router in each feed-forward layer, and the same share on in each."""
    network, seen = dense.copy(sharing=dense), sample_inputs(dense, batches)
    layers, before, generator = feed_forward_layers(network), predecessors(network), torch.Generator().manual_seed(seed)
    named, paths = (
        {layer.name: layer for layer in layers.values()},
        {layer.name: path for path, layer in layers.items()},
    )
    splits: dict[str, LayerSplit] = {}
    for index, (path, layer) in enumerate(layers.items(), 1):
        progress(f"Splitting layer {index} of {len(layers)}")
        routing = plan_routing(layer, config, named.get(before.get(layer.name, "")))
        previous = splits[paths[routing.follows]].best if routing.follows else None
        splits[path] = split_layer(layer, routing, seen.pop(path).float(), previous, generator)
    return network, splits


def share_out(
    network: Network, share: float, splits: Mapping[str, LayerSplit], sensitivity: Mapping[str, float]
) -> None:
    """Turn experts on wherever that does most good for their weights, up to `share` of them all.

    `sensitivity` is the divergence of the outputs when that layer alone skips experts as it does now.
    """
    layers, levels, fewest, budget = feed_forward_layers(network), {}, {}, 1e-6
    for path, layer in layers.items():
        routing, skipped = routing_of(layer), splits[path].skipped.cpu().numpy()
        price = (layer.expand.weight.numel() + layer.project.weight.numel()) / layer.units
        fewest[path] = max(1, routing.active // 3)
        active = np.arange(fewest[path], routing.experts + 1)
        losses = skipped[active] * (sensitivity[path] + 1e-12) / (skipped[routing.active] + 1e-12)
        levels[path] = Levels(price * (routing.shared + active * routing.size), losses)
        budget += share * price * layer.units
    for path, index in allocate(levels, budget).items():
        experts = layers[path].experts
        assert experts
        experts.routing = replace(experts.routing, active=fewest[path] + index)


def routing_of(layer: Branch) -> Routing:
    assert layer.experts
    return layer.experts.routing
