import models
import pytest
import torch

from paring.options import Sparsity
from paring.pruning.sparse import SparseMomentum, sparse_weights


def thinned(sparsity):
    network = models.captured(models.perceptron(32, 64, 64, 16), {"input": torch.randn(3, 32)})
    weights = sparse_weights(network, sparsity)
    sparse = SparseMomentum(network, sparsity)
    sparse.thin(1.0, [weight.detach().abs() for weight in weights])
    return sparse, weights


def active(sparse, weights):
    """What a step of training would leave."""
    with torch.no_grad():
        for weight in weights:
            weight += 10
    sparse.finish()
    return [weight != 0 for weight in weights]


def test_the_weakest_go_and_as_many_regrow_from_zero_where_the_momentum_is():
    sparse, weights = thinned(Sparsity(0.9))
    before = [weight != 0 for weight in weights]
    scores = [weight.detach().abs() for weight in weights]
    momenta = [torch.rand_like(it) * size for it, size in zip(weights, (1e-9, 1.0, 1e-9), strict=True)]
    sparse.exchange(0.2, scores, momenta)
    survivors = [weight != 0 for weight in weights]
    for score, old, left in zip(scores, before, survivors, strict=True):
        assert int(left.sum()) == int(old.sum()) - round(0.2 * int(old.sum()))
        assert score[left].min() > score[old & ~left].max()
    after = active(sparse, weights)
    assert sum(int(it.sum()) for it in after) == sum(int(it.sum()) for it in before) == round(0.1 * 112 * 64)
    regrown = [new & ~left for new, left in zip(after, survivors, strict=True)]
    assert [bool(it.any()) for it in regrown] == [False, True, False]
    assert momenta[1][regrown[1]].min() > momenta[1][~after[1]].max()


def test_every_run_keeps_its_number_through_an_exchange():
    sparse, weights = thinned(Sparsity(0.5, 4))
    before = [weight != 0 for weight in weights]
    sparse.exchange(0.2, [it.detach().abs() for it in weights], [torch.rand_like(it) for it in weights])
    for old, new in zip(before, active(sparse, weights), strict=True):
        assert (new.view(-1, 4).sum(1) == 2).all()
        assert float((new & ~old).sum() / old.sum()) == pytest.approx(0.2, abs=0.01)


def test_no_layer_is_emptied_however_weak():
    sparse, weights = thinned(Sparsity(0.5))
    sparse._sparsity = Sparsity(0.99)
    sparse.thin(1.0, [it.detach().abs() * size for it, size in zip(weights, (1e-9, 1, 1), strict=True)])
    assert all(weight.any() for weight in weights)
