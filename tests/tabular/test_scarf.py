import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import paring
from paring.data.tables import Table
from paring.sources.table import Shape, TableNetwork
from paring.tabular.blending import blend
from paring.tabular.corruption import Marginals
from paring.tabular.examples import Examples, folds
from paring.tabular.pretraining import info_nce, pretrain
from paring.tabular.problem import Reading, read_problem
from paring.tabular.schedule import with_patience
from paring.tabular.settings import PRESETS, Settings


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def drawn(column, generator, replacement, threshold=1):
    """The shares of the values that replace a marker in the first of two columns."""
    pool = np.stack([column, column], 1).astype(np.float32)
    views = Marginals(pool, np.arange(2), replacement, threshold).corrupt(np.full((20_000, 2), -1.0), 0.5, generator)
    return pd.Series(views[views[:, 0] != -1, 0]).value_counts(normalize=True).to_dict()


def test_a_column_of_0_and_100_is_replaced_by_0_or_100_at_the_rate_asked_for(generator):
    pool = generator.choice([0.0, 100.0], (500, 10)).astype(np.float32)
    views = Marginals(pool, np.arange(10), "frequency", 1).corrupt(np.full((4000, 10), -1.0), 0.3, generator)
    assert set(views.ravel()) == {-1, 0, 100}
    assert ((views != -1).sum(1) == 3).all()
    np.testing.assert_allclose((views != -1).mean(0), 0.3, atol=0.03)


@pytest.mark.parametrize(("columns", "rate", "count"), [(4, 0.5, 2), (4, 0.01, 1), (3, 0.999, 2), (1, 0.6, 0)])
def test_every_proper_subset_of_that_size_is_as_likely(generator, columns, rate, count):
    marginals = Marginals(np.ones((3, columns), np.float32), np.arange(columns), "frequency", 1)
    subsets = Counter(
        tuple(np.flatnonzero(row)) for row in marginals.corrupt(np.zeros((6000, columns)), rate, generator)
    )
    assert subsets.keys() == set(itertools.combinations(range(columns), count))
    np.testing.assert_allclose(list(subsets.values()), 6000 / len(subsets), rtol=0.12)


def test_replacements_follow_frequency_or_are_uniform_over_values_past_the_threshold(generator):
    column = np.repeat([1, 2, 3], [90, 9, 1])
    assert drawn(column, generator, "frequency") == pytest.approx({1: 0.9, 2: 0.09, 3: 0.01}, abs=0.02)
    assert drawn(column, generator, "uniform") == pytest.approx(dict.fromkeys([1, 2, 3], 1 / 3), abs=0.02)
    assert drawn(column, generator, "uniform", 9) == pytest.approx({1: 0.5, 2: 0.5}, abs=0.02)
    assert drawn(column, generator, "uniform", 1000) == {1: 1}


def test_a_view_is_the_encoding_of_cells_that_the_columns_hold(customers, generator):
    problem = read_problem(Table.of(customers(100, 0)[0]), None, None, Reading(), 0)
    owners = problem.inputs.owners()
    views = Marginals(problem.pool, owners, "frequency", 1).corrupt(problem.pool, 0.6, generator)
    assert len(owners) > len(set(owners))
    for column in set(owners):
        assert set(map(tuple, views[:, owners == column])) <= set(map(tuple, problem.pool[:, owners == column]))
    assert not set(map(tuple, views)) <= set(map(tuple, problem.pool))


def test_the_loss_is_the_papers(generator):
    anchors, views = generator.normal(size=(2, 5, 3))
    cosine = [[a @ v / np.linalg.norm(a) / np.linalg.norm(v) for v in views] for a in anchors]
    expected = np.mean(
        [-np.log(np.exp(row[i] / 0.7) / sum(np.exp(s / 0.7) for s in row)) for i, row in enumerate(cosine)]
    )
    assert float(info_nce(torch.tensor(anchors), torch.tensor(views), 0.7)) == pytest.approx(expected, rel=1e-5)


def test_pretraining_helps_a_view_find_its_row(generator):
    pool = (generator.normal(size=(500, 3)) @ generator.normal(size=(3, 12))).astype(np.float32)
    marginals = Marginals(pool, np.arange(12), "frequency", 1)
    both = torch.from_numpy(pool[:100]), torch.from_numpy(marginals.corrupt(pool[:100], 0.5, generator))
    settings = Settings(width=32, depth=2, batch_size=64)
    encoders = [pretrain(marginals, replace(settings, pretrain_steps=steps), generator)[0] for steps in (0, 200)]
    vectors = [[encoder(rows).detach() for rows in both] for encoder in encoders]
    before, after = (float(info_nce(*(it - it.mean(0) for it in pair), 0.1)) for pair in vectors)
    assert after < before - 0.4
    assert not encoders[1].shape.head


def test_patience_stops_and_brings_the_best_weights_back():
    network, scores = TableNetwork(Shape(1, [1], [])), iter([5, 3, 4, 3, 6, 0])
    stream = with_patience(network, itertools.count(1), lambda: next(scores), epoch=2, patience=3, most_epochs=99)
    for step in stream:
        network.scale.data.fill_(step)
    assert (step, network.scale.item()) == (10, 4)


def test_the_papers_preset_fits_129_rows_in_batches_of_128(generator):
    paper = PRESETS["paper"]
    assert (paper.width, paper.corruption_rate, paper.temperature, paper.batch_size) == (256, 0.6, 1, 128)
    rows = generator.normal(size=(129, 4))
    model = paring.ScarfClassifier(preset="paper", width=16, compare=False, random_state=0).fit(rows, rows[:, 0] > 0)
    assert model.fitted_.model.network.shape == Shape(4, [16] * 4, [16, 2])
    assert not model.fitted_.model.members
    assert np.isfinite(model.predict_proba(rows)).all()


def test_folds_keep_duplicates_together_and_every_class_in_training(generator):
    features = np.repeat(generator.normal(size=(41, 2)).astype(np.float32), 2, 0)
    examples = Examples(features, np.repeat([0, 1, 2, 3], [40, 36, 4, 2]), 4, np.arange(82))
    parts = folds(examples, generator)
    assert sorted(np.concatenate(parts)) == list(range(80))
    for rows in parts:
        assert set(rows) == set(rows ^ 1)
        assert set(examples.without(rows).values) == {0, 1, 2, 3}


def test_the_blend_ignores_noise_and_recovers_the_true_probabilities(generator):
    logits = np.stack([np.zeros(3000), generator.normal(0, 2, 3000)], 1)
    labels = (generator.random(3000) < 1 / (1 + np.exp(-logits[:, 1]))).astype(int)
    scores = np.stack([7 * logits, generator.normal(size=(3000, 2))])
    _, weights = blend(scores, Examples(np.zeros((3000, 1), np.float32), labels, 2, np.arange(3000)))
    np.testing.assert_allclose(weights, [1 / 7, 0], atol=0.03)
    assert weights[0] == pytest.approx(1 / 7, rel=0.08)
