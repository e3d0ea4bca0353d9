"""A dense network to a mixture, without a gradient step: splitting, sharing the budget, and making up for skips."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from paring.experts.split import Split, Wish, neurons_of, plan_routing, split_layer
from paring.graph.blocks import Block, run_blocks, split_into_blocks
from paring.graph.capture import Batch
from paring.graph.feed_forward import Layer, feed_forward_layers, predecessors
from paring.graph.markers import arguments_of, input_of, marking
from paring.graph.network import Network
from paring.runtime.routing import Routing
from paring.tasks.task import Task
from paring.train.devices import mixed_precision
from paring.train.loop import Progress
from paring.train.regression import Moments, inverse_factor
from paring.train.walk import Pair, Sample, token_energy

_GROUPED_TOKENS = 6000


@torch.no_grad()
def split_network(
    dense: Network, wish: Wish, batches: list[Batch], seed: int, progress: Progress
) -> tuple[Network, dict[str, Split]]:
    """A copy with a router in each feed-forward layer, and the same share on in each."""
    network, seen = dense.copy(sharing=dense), sample_inputs(dense, batches)
    layers, before, generator = feed_forward_layers(network), predecessors(network), torch.Generator().manual_seed(seed)
    named, paths = {it.name: it for it in layers.values()}, {it.name: path for path, it in layers.items()}
    splits: dict[str, Split] = {}
    for index, (path, layer) in enumerate(layers.items(), 1):
        progress(f"Splitting layer {index} of {len(layers)}")
        routing = plan_routing(layer, wish, named.get(before.get(layer.name, "")))
        previous = splits[paths[routing.follows]].best if routing.follows else None
        splits[path] = split_layer(layer, routing, seen.pop(path).float(), previous, generator)
    return network, splits


@torch.no_grad()
def sample_inputs(network: Network, batches: list[Batch]) -> dict[str, Tensor]:
    """For each layer, (tokens, inputs). Layers that work on the same tokens get the same ones."""
    seen: dict[str, list[Tensor]] = defaultdict(list)
    paths = {f"{path}.expand": path for path in feed_forward_layers(network)}
    step = None
    with marking(network, paths, lambda path, inputs, _: seen[paths[path]].append(inputs)):
        for batch in batches:
            with mixed_precision(network.device):
                network(**batch)
            if step is None:
                step = {path: 1 + len(it[0]) * len(batches) // (2 * _GROUPED_TOKENS) for path, it in seen.items()}
            for path, parts in seen.items():
                order = torch.randperm(len(parts[-1]), generator=torch.Generator().manual_seed(0))
                parts[-1] = parts[-1][order[:: step[path]]]
    return {path: torch.cat(parts) for path, parts in seen.items()}


@torch.no_grad()
def measure_harm(
    network: Network, dense: Network, task: Task, batches: list[Batch], progress: Progress
) -> dict[str, float]:
    """The divergence of the outputs when one layer alone skips experts."""
    blocks, layers, trial = split_into_blocks(dense), feed_forward_layers(network), network.copy(sharing=network)
    harm, own = dict.fromkeys(layers, 0.0), feed_forward_layers(trial)
    for layer in own.values():
        _set_active(layer, None)
    with mixed_precision(dense.device):
        for batch in batches:
            wanted, stream = task.counted(dense(**batch).float(), batch), None
            for index, block in enumerate(blocks):
                progress(f"Measuring the sensitivity of block {index + 1} of {len(blocks)}")
                for path in _layers_in(block, layers):
                    _set_active(own[path], routing_of(layers[path]).active)
                    outputs = run_blocks(blocks[index:], trial, batch, stream).float()
                    harm[path] += float(task.divergence(task.counted(outputs, batch), wanted))
                    _set_active(own[path], None)
                stream = block(trial, batch, stream)
    return harm


def share_out(network: Network, share: float, splits: Mapping[str, Split], harm: Mapping[str, float]) -> None:
    """Turn on one expert after another, wherever that does most good for its weights, up to `share` of them all."""
    layers = feed_forward_layers(network)
    routings = {path: routing_of(layer) for path, layer in layers.items()}
    prices = {
        path: (it.expand.weight.numel() + it.project.weight.numel()) / it.project.weight.shape[1]
        for path, it in layers.items()
    }
    harms = {
        path: (it.skipped * (harm[path] + 1e-12) / (it.skipped[routings[path].active] + 1e-12)).tolist()
        for path, it in splits.items()
    }
    # The sensitivities rest on few rows, so no layer strays far from the even share.
    active = {path: max(1, it.active // 3) for path, it in routings.items()}
    spare = 1e-6 + sum(
        prices[path] * (share * (it.routed + it.shared) - it.shared - active[path] * it.size)
        for path, it in routings.items()
    )
    while moves := [
        ((harms[path][count] - harms[path][count + 1]) / cost, cost, path)
        for path, count in active.items()
        if count < routings[path].experts and (cost := prices[path] * routings[path].size) <= spare
    ]:
        _, cost, path = max(moves)
        active[path], spare = active[path] + 1, spare - cost
    for path, count in active.items():
        _set_active(layers[path], count)


@torch.no_grad()
def make_up_for_skips(network: Network, dense: Network, batches: list[Batch], progress: Progress) -> None:
    """Fit each layer's last product, stand-ins and rest to the dense layer's outputs, by least squares, in place.

    Each sees the inputs that the mixture really gives it, and so also makes up for the errors before it.
    """
    pair, samples, layers = Pair(network, dense), list(map(Sample, batches)), feed_forward_layers(network)
    twins, blocks = feed_forward_layers(dense), split_into_blocks(dense)
    for index, block in enumerate(blocks, 1):
        progress(f"Making up for skipped experts in block {index} of {len(blocks)}")
        for path in _layers_in(block, layers):
            _refit(layers[path], _observe(pair, block, samples, layers[path], twins[path]))
        with mixed_precision(dense.device):
            pair.advance(block, [] if block.last else samples)


def routing_of(layer: Layer) -> Routing:
    assert layer.experts
    return layer.experts.routing


def _set_active(layer: Layer, count: int | None) -> None:
    """None turns all on."""
    assert layer.experts
    layer.experts.routing = replace(layer.experts.routing, active=count or layer.experts.routing.experts)


def _layers_in(block: Block, layers: Mapping[str, Layer]) -> list[str]:
    return [path for path in layers if f"{path}.expand" in block.products]


def _observe(pair: Pair, block: Block, samples: list[Sample], layer: Layer, twin: Layer) -> Moments:
    experts, neurons, moments = layer.experts, neurons_of(layer), None
    assert experts
    with mixed_precision(pair.twin.device):
        for sample in samples:
            theirs = input_of(twin.expand, partial(block, pair.twin, sample.batch, sample.twin_stream))
            wanted = twin.project(neurons(twin.expand(theirs)))
            inputs, *_, previous = arguments_of(experts, partial(block, pair.network, sample.batch, sample.stream))
            summary, on, _ = experts.route(inputs, previous)
            values, off = experts.masked(neurons(layer.expand(inputs)), on), (~on).to(summary.dtype)
            misses = wanted - layer.project(values) - off @ experts.stand_ins
            energy = token_energy(wanted)
            weights = (
                (4 * energy.median() / energy).clamp(max=1).sqrt().to(misses.dtype)
            )  # huge tokens count as others do
            features = torch.cat([values, off, summary], 1)
            moments = moments or Moments(features, misses.shape[1])
            moments.add(features * weights, misses * weights)
    assert moments
    return moments


def _refit(layer: Layer, moments: Moments) -> None:
    experts = layer.experts
    assert experts
    mean, covariance, miss, cross = moments.finish()
    # Features of three kinds, on very different scales, are damped alike.
    width = layer.project.weight.shape[1]
    scales = torch.ones_like(mean)
    scales[width:] = (covariance.diagonal()[:width].median() + 1e-12).sqrt()
    factor = inverse_factor(covariance * torch.outer(scales, scales), (mean * scales).square().mean(), moments.count)
    change = scales[:, None] * (factor.T @ (factor @ (cross * scales[:, None])))
    weight, stand_ins, rest = change.split([width, experts.routing.experts, experts.routing.rank])
    layer.project.weight.add_(weight.T)
    layer.project.bias.add_(miss - mean @ change)
    experts.stand_ins.add_(stand_ins)
    experts.rest.weight.copy_(rest.T)
