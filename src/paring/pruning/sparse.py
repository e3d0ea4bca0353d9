"""Sparse momentum on single weights (Dettmers and Zettlemoyer), anywhere or N in each run of M."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from paring.ir.layers import Convolution, Layer
from paring.ir.network import Network
from paring.options import Sparsity

# Shares of the run. The budget is reached gradually, as a trained model doesn't survive it in one step.
THINNING_SHARE = 0.25
_LAST_EXCHANGE = 0.5  # the loop averages the weights from here on
_FIRST_FRACTION = 0.15  # of each layer's active weights, dropped in an exchange; it falls to zero
_UPDATES = 40
_FEWEST_WEIGHTS = 512
_LEAST_DENSITY = 0.1  # times the whole model's, so that no layer is emptied


@dataclass
class _Layer:
    weight: Tensor
    active: Tensor


def sparse_weights(network: Network, sparsity: Sparsity) -> list[Tensor]:
    """Those that are thinned. Tiny layers, and those whose inputs don't divide into runs, stay dense."""
    return [
        layer.weight
        for layer in network.find(Layer).values()
        if layer.weight.requires_grad and layer.weight.numel() >= _FEWEST_WEIGHTS
        if layer.weight.shape[1] % (sparsity.run or 1) == 0
        if not (isinstance(layer, Convolution) and layer.weight.shape[1] == 1 < layer.form.groups)
    ]


def saliency(weight: Tensor, mean_squared_gradient: Tensor) -> Tensor:
    """How much the loss would rise without each weight, on one scale for all layers."""
    return weight.abs() * mean_squared_gradient.sqrt()


def cubic_sparsity(final: float, way: float) -> float:
    """Zhu and Gupta's schedule."""
    return final * (1 - (1 - way) ** 3)


def exchanged_fraction(share_of_the_run: float) -> float:
    return _FIRST_FRACTION * (_LAST_EXCHANGE - share_of_the_run) / (_LAST_EXCHANGE - THINNING_SHARE)


class SparseMomentum:
    """Called after each step of training, it holds the inactive weights at zero, and now and then changes them."""

    def __init__(self, network: Network, sparsity: Sparsity) -> None:
        self._sparsity = sparsity
        self._layers = [
            _Layer(weight, torch.ones_like(weight, dtype=torch.bool)) for weight in sparse_weights(network, sparsity)
        ]
        self._total = sum(layer.weight.numel() for layer in self._layers)
        self._updated, self._thinned = 0.0, False

    @torch.no_grad()
    def __call__(self, done: float, adam: Mapping[Tensor, Mapping[str, Tensor]]) -> None:
        """`adam` holds each weight's momentum and mean squared gradient. Inactive weights have them too."""
        self._mask()
        if done - self._updated < _LAST_EXCHANGE / _UPDATES or not all(layer.weight in adam for layer in self._layers):
            return
        self._updated = done
        scores = [saliency(layer.weight, adam[layer.weight]["exp_avg_sq"]) for layer in self._layers]
        if not self._thinned:
            self.thin(min(1.0, done / THINNING_SHARE), scores)
        elif done < _LAST_EXCHANGE:
            momenta = [adam[layer.weight]["exp_avg"].abs() for layer in self._layers]
            self.exchange(exchanged_fraction(done), scores, momenta)

    @torch.no_grad()
    def finish(self) -> None:
        """A run too short to have reached the budget reaches it now."""
        if not self._thinned:
            self.thin(1.0, [layer.weight.abs() / layer.weight.norm() for layer in self._layers])
        self._mask()

    @torch.no_grad()
    def thin(self, way: float, scores: list[Tensor]) -> None:
        """Go this part of the way to the budget, quickly at first, by switching off the weakest of all layers."""
        self._thinned = way >= 1
        scores = [score.masked_fill(~layer.active, -1) for layer, score in zip(self._layers, scores, strict=True)]
        ranks = torch.cat([score.masked_fill(self._safe(score), torch.inf).flatten() for score in scores])
        going = round(cubic_sparsity(self._sparsity.share, way) * self._total)
        masks = torch.ones_like(ranks, dtype=torch.bool)
        masks[ranks.topk(going, largest=False, sorted=False).indices] = False
        for layer, mask in zip(
            self._layers, masks.split([layer.weight.numel() for layer in self._layers]), strict=True
        ):
            layer.active = mask.view(layer.weight.shape)
        self._mask()

    @torch.no_grad()
    def exchange(self, fraction: float, scores: list[Tensor], momenta: list[Tensor]) -> None:
        """Each layer drops this fraction of its weakest weights. As many regrow, from zero, where the momentum is."""
        counts = [round(fraction * int(layer.active.sum())) for layer in self._layers]
        if self._sparsity.run:
            for layer, count, score, momentum in zip(self._layers, counts, scores, momenta, strict=True):
                self._exchange_in_runs(layer, count, score, momentum)
        else:
            for layer, count, score in zip(self._layers, counts, scores, strict=True):
                weakest = score.masked_fill(~layer.active, torch.inf).flatten().topk(count, largest=False).indices
                layer.active.view(-1)[weakest] = False
            self._mask()
            for layer, count, momentum in zip(self._layers, self._divide(sum(counts), momenta), momenta, strict=True):
                layer.active.view(-1)[momentum.masked_fill(layer.active, -1).flatten().topk(count).indices] = True
        self._mask()

    def _divide(self, freed: int, momenta: list[Tensor]) -> list[int]:
        """By each layer's share of the momentum of its active weights, on their own scale, as far as it has room."""
        sizes = [
            float(momentum[layer.active].sum() * layer.weight[layer.active].abs().mean().nan_to_num())
            for layer, momentum in zip(self._layers, momenta, strict=True)
        ]
        shares = torch.tensor(sizes, dtype=torch.float64) + 1e-30
        room = torch.tensor([int((~layer.active).sum()) for layer in self._layers])
        counts = torch.zeros_like(room)
        while left := freed - int(counts.sum()):
            wanted = shares * (counts < room)
            more = (
                (wanted / wanted.sum() * left).cumsum(0).round().long().diff(prepend=torch.zeros(1, dtype=torch.long))
            )
            counts = (counts + more).minimum(room)
        return counts.tolist()

    def _exchange_in_runs(self, layer: _Layer, count: int, score: Tensor, momentum: Tensor) -> None:
        """A run must keep its number of weights, so none move between layers."""
        active = self._runs(layer.active)
        weakness, going = self._runs(score).masked_fill(~active, torch.inf).min(1)
        coming = self._runs(momentum).masked_fill(active, -1).argmax(1)
        runs = weakness.topk(min(count, len(active)), largest=False).indices
        active[runs, going[runs]], active[runs, coming[runs]] = False, True
        layer.active = self._from_runs(active, layer.weight)

    def _safe(self, score: Tensor) -> Tensor:
        """The weights that may not go: the best of each run, or a few of the layer's best."""
        if run := self._sparsity.run:
            runs = self._runs(score)
            best = runs.topk(round(run * (1 - self._sparsity.share))).indices
            return self._from_runs(torch.zeros_like(runs, dtype=torch.bool).scatter_(1, best, True), score)
        best = score.flatten().topk(max(1, int(score.numel() * (1 - self._sparsity.share) * _LEAST_DENSITY))).indices
        return torch.zeros_like(score, dtype=torch.bool).flatten().index_fill_(0, best, True).view(score.shape)

    def _runs(self, values: Tensor) -> Tensor:
        """(runs, M), along the input channels."""
        return values.movedim(1, -1).reshape(-1, self._sparsity.run or 1).clone()

    def _from_runs(self, runs: Tensor, like: Tensor) -> Tensor:
        return runs.view(like.movedim(1, -1).shape).movedim(-1, 1).contiguous()

    def _mask(self) -> None:
        for layer in self._layers:
            layer.weight.mul_(layer.active)
