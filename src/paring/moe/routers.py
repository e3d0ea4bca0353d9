"""A router's parameters, computed from the weights of the neurons that it routes. Nothing is trained."""

from dataclasses import dataclass

import torch
from torch import Tensor

from paring.ir.experts import Neurons, Router
from paring.ir.layers import Linear
from paring.serve.routing import Routing
from paring.train.least_squares import damped_cholesky

MOST_COST = 0.07  # of the dense layer's weights, and of its multiplications
_RANK_MULTIPLE = 16
_DAMPING = 1e-3
_PRIOR_TOKENS = 8  # an offset that rests on few tokens is drawn towards zero


@dataclass(frozen=True)
class Whitening:
    """A layer's inputs, as a mean and a square root of their covariance."""

    mean: Tensor
    root: Tensor

    @classmethod
    def of(cls, inputs: Tensor) -> "Whitening":
        centred = inputs - inputs.mean(0)
        covariance = centred.T @ centred / len(inputs)
        ridge = _DAMPING * (covariance.diagonal() + covariance.diagonal().mean()) + 1e-12
        return cls(inputs.mean(0), damped_cholesky(covariance, ridge)[1])


def low_rank(weight: Tensor, bias: Tensor, whitening: Whitening, worth: Tensor, rank: int) -> tuple[Linear, Linear]:
    """Two thin layers that together come closest to this one, on such inputs. Each row counts by its `worth`.

    The first gives the directions that move the outputs most, strongest first, each with a variance of 1.
    """
    whitened = weight @ whitening.root
    weighed = torch.nn.functional.normalize(whitened) * worth[:, None]
    directions = torch.linalg.eigh(weighed.T @ weighed).eigenvectors[:, -rank:].flip(1)
    first = torch.linalg.solve_triangular(whitening.root.T, directions, upper=True).T
    return Linear(first, -first @ whitening.mean), Linear(whitened @ directions, bias + weight @ whitening.mean)


def fill(router: Router, weight: Tensor, bias: Tensor, whitening: Whitening, worth: Tensor, gains: Tensor) -> None:
    """From the rows of the routed neurons."""
    router.summarise, router.estimate = low_rank(weight, bias, whitening, worth, len(router.summarise.weight))
    router.gains = gains
    if router.coarse:
        leading = router.estimate.weight[:, : router.coarse.weight.shape[1]]
        router.coarse = Linear(leading.clone(), router.estimate.bias.clone())


def follow(router: Router, weight: Tensor, bias: Tensor, inputs: Tensor, previous: Tensor) -> None:
    """For each expert of the layer before, what these weights make of the input that the summary misses after it."""
    assert router.offsets is not None
    counts = previous.bincount(minlength=len(router.offsets))[:, None]
    means = inputs.new_zeros(len(counts), inputs.shape[1]).index_add_(0, previous, inputs) / counts.clamp(min=1)
    missed = means @ weight.T + bias - router.estimate(router.summarise(means))
    router.offsets = missed * counts / (counts + _PRIOR_TOKENS)


def router_cost(routing: Routing, neurons: Neurons, inputs: int, outputs: int) -> float:
    """Its weights, with those that stand in for skipped experts, as a share of the dense layer's."""
    estimates = routing.routed * neurons.reads
    columns = routing.rank + routing.states + routing.coarse_rank * (routing.groups > 1)
    own = routing.rank * (inputs + outputs) + columns * estimates
    return own / ((routing.routed + routing.shared) * (neurons.reads * inputs + outputs))


def ranks(inputs: int) -> list[int]:
    """Those that a router may have, from the highest."""
    return [rank for rank in range(inputs, 0, -1) if rank < _RANK_MULTIPLE or rank % _RANK_MULTIPLE == 0]
