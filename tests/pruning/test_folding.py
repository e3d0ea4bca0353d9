import models
import pytest
import torch

from paring.ir.counting import count_weights
from paring.ir.stack import Stack
from paring.pruning.folding import fold_entries
from paring.pruning.width import prune_width
from paring.tasks.classification import Classification


def batches(count=6):
    return [models.batch(*range(6, 38)) for _ in range(count)]


def narrowed(original, width):
    network = original.copy()
    (stack,) = network.find(Stack).values()
    prune_width(network, Classification(), stack, width, batches(), torch.Generator().manual_seed(0))
    return network


def folded(network, sample=None):
    network = network.copy()
    fold_entries(network, sample or batches())
    return network


@torch.no_grad()
def errors(before, after, inputs):
    """(tokens,) how far the stream into the first sublayer has moved, as a share of its length."""
    streams = []
    for network in (before, after):
        first, _ = next(network.sublayers())
        with first.register_forward_pre_hook(lambda _, given: streams.append(given[0][: given[1].count])):
            network(**inputs)
    return (streams[1] - streams[0]).norm(dim=1) / streams[0].norm(dim=1)


@pytest.fixture(scope="module")
def original():
    torch.manual_seed(0)
    model = models.bert()
    with torch.no_grad():
        model.bert.embeddings.word_embeddings.weight *= torch.linspace(0.3, 3, len(models.VOCABULARY))[:, None]
        model.bert.embeddings.word_embeddings.weight[2] = 3 * model.bert.embeddings.position_embeddings.weight[0]
    return models.captured(model)


@pytest.mark.parametrize("tables", [False, True])
def test_the_weights_that_a_budget_counts_are_the_same_after_folding(original, tables):
    network = narrowed(original, 64)
    assert count_weights(folded(network), tables) == count_weights(network, tables) - len(network.find(Stack)) * 64


def test_folding_narrows_every_entry_and_keeps_the_stream_even_for_unseen_words(original, tmp_path):
    network = narrowed(original, 48)
    after = folded(network, [models.batch(*range(6, 20))])
    assert errors(network, after, batches(1)[0]).mean() < 0.04
    sizes = [models.exported(original, it, tmp_path / str(id(it))).stat().st_size for it in (network, after)]
    assert sizes[0] - sizes[1] > 4 * 47 * len(models.VOCABULARY)


def test_a_token_that_always_has_the_same_position_is_folded_exactly(original):
    sample = batches(7)
    for inputs in sample:
        inputs["input_ids"][:, 0] = 2
    network = narrowed(original, 48)
    assert errors(network, folded(network, sample[1:]), sample[0])[0] < 0.005


def test_a_folded_network_can_be_narrowed_folded_and_exported_again(original, tmp_path):
    once = folded(narrowed(original, 64))
    network = narrowed(once, 32)
    twice = folded(network)
    inputs = models.batch(17, 2, 9)
    assert [embeddings.width for embeddings in twice.embeddings().values()] == [32]
    actual = models.run_file(models.exported(once, twice, tmp_path), inputs)
    torch.testing.assert_close(actual, network(**inputs), atol=1e-4, rtol=1e-4)
