"""Making up for skipped experts, by least squares against the dense layer's outputs."""

from functools import partial

import torch
from torch import Tensor

from paring.ir.blocks import Block, split_into_blocks
from paring.ir.feed_forward import feed_forward_layers
from paring.ir.network import Batch, Network
from paring.ir.recording import first_call, recording
from paring.ir.sublayer import Branch
from paring.moe.samples import FIRST_TOKENS_SHARE, first_tokens, layers_in
from paring.moe.split import neurons_of
from paring.train.devices import mixed_precision
from paring.train.layerwise import Pair, Sample, token_energy
from paring.train.least_squares import Damping, Moments, damped_cholesky
from paring.train.loop import Progress


@torch.no_grad()
def make_up_for_skips(
    network: Network, dense: Network, batches: list[Batch], held_out: list[Batch], progress: Progress
) -> None:
    """Fit each layer's last layer, stand-ins and rest, in place.

    Each sees the inputs that the mixture really gives it, and so also makes up for the errors before it. Only as much
    of a fit is applied as helps on the `held_out` batches: a few images give many tokens, but little variety.
    """
    pair, layers, dense_layers = Pair(network, dense), feed_forward_layers(network), feed_forward_layers(dense)
    samples, judges, blocks = list(map(Sample, batches)), list(map(Sample, held_out)), split_into_blocks(dense)
    for index, block in enumerate(blocks, 1):
        progress(f"Making up for skipped experts in block {index} of {len(blocks)}")
        for path in layers_in(block, layers):
            observe, moments = partial(_observe, pair, block, layers[path], dense_layers[path]), None
            for features, misses, weights in map(observe, samples):
                moments = moments or Moments(features, misses.shape[1])
                moments.add(features, misses, weights)
            assert moments
            change, shift = _fit(moments, layers[path].project.weight.shape[1])
            features, misses, weights = (torch.cat(parts).float() for parts in zip(*map(observe, judges), strict=True))
            guesses = features @ change + shift
            trust = ((weights * guesses * misses).sum() / ((weights * guesses**2).sum() + 1e-30)).clamp(0, 1)
            _apply(layers[path], trust * change, trust * shift)
        with mixed_precision(dense.device):
            pair.advance(block, [] if block.last else samples + judges)


def _observe(
    pair: Pair, block: Block, layer: Branch, dense_layer: Branch, sample: Sample
) -> tuple[Tensor, Tensor, Tensor]:
    """For each token, what the layer's output is made from, how far it misses the float model's, and its weight."""
    experts, neurons = layer.experts, neurons_of(layer)
    assert experts
    with mixed_precision(pair.float_model.device), recording({layer: layer}) as calls:
        theirs = first_call(
            dense_layer.expand, partial(block, pair.float_model, sample.batch, sample.float_stream)
        ).input
        wanted = dense_layer.project(neurons(dense_layer.expand(theirs)))
        inputs, *_, previous = first_call(experts, partial(block, pair.network, sample.batch, sample.stream)).arguments
        summary, on, _ = experts.route(inputs, previous)
        values, off = experts.masked(neurons(layer.expand(inputs)), on), (~on).to(summary.dtype)
        misses = wanted - layer.project(values) - off @ experts.stand_ins
    energy = token_energy(wanted)
    weights = (4 * energy.median() / energy).clamp(max=1)  # huge tokens count as others do
    if (first := first_tokens(pair.network, layer, calls[layer])) is not None:
        weights[first] *= 1 + FIRST_TOKENS_SHARE * len(weights) / len(first)
    return torch.cat([values, off, summary], 1), misses, weights


def _fit(moments: Moments, neurons: int) -> tuple[Tensor, Tensor]:
    """The weights (features, outputs) and the bias that foretell the misses."""
    mean, covariance, miss, cross = moments.finish()
    # Features of three kinds, on very different scales, are damped alike.
    scales = torch.ones_like(mean)
    scales[neurons:] = (covariance.diagonal()[:neurons].median() + 1e-12).sqrt()
    covariance = covariance * torch.outer(scales, scales)
    lower = damped_cholesky(covariance, Damping().ridge(covariance, mean * scales, moments.count))[1]
    change = scales[:, None] * torch.cholesky_solve(cross * scales[:, None], lower)
    return change, miss - mean @ change


def _apply(layer: Branch, change: Tensor, shift: Tensor) -> None:
    experts = layer.experts
    assert experts
    weight, stand_ins, rest = change.split(
        [layer.project.weight.shape[1], experts.routing.experts, experts.routing.rank]
    )
    layer.project.weight.add_(weight.T)
    layer.project.bias.add_(shift)
    experts.stand_ins.add_(stand_ins)
    experts.rest.weight.copy_(rest.T)
