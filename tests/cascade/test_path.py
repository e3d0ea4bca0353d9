from itertools import pairwise

import numpy as np
import pytest
import torch

from paring.cascade.calibration import Choices, calibrate
from paring.cascade.path import answering_stages, threshold_path

ROWS = 4000


def choices(logits):
    return Choices(logits, torch.arange(len(logits)), len(logits))


def test_an_overconfident_stage_is_scaled_back_and_two_noisy_ones_are_averaged():
    wanted = 3 * torch.randn(ROWS, 5)
    assert calibrate(choices(4 * wanted), None, choices(wanted)).exit.scale == pytest.approx(0.25, rel=0.02)
    first = calibrate(choices(wanted + torch.randn(ROWS, 5)), None, choices(wanted))
    noisy = choices(wanted + torch.randn(ROWS, 5))
    alone, second = (calibrate(noisy, before, choices(wanted)) for before in (None, first))
    wrong = [float((it.logits.argmax(1) != wanted.argmax(1)).float().mean()) for it in (alone, second)]
    assert wrong[1] < 0.8 * wrong[0]
    assert second.risks.mean() == pytest.approx(wrong[1], rel=0.1)
    assert second.risks[second.margins.argmin()] > 10 * second.risks[second.margins.argmax()]


def test_a_text_is_as_sure_as_its_least_sure_word():
    logits = torch.tensor([[4.0, 0], [0, 1], [3, 0]])
    words = Choices(logits, torch.tensor([0, 0, 1]), 3)
    fitted = calibrate(words, None, words)
    assert fitted.margins[:2] == pytest.approx([1, 3], rel=0.01)
    assert fitted.margins[2] > 1e6  # it has no word


def test_the_path_is_fine_and_nested_and_its_estimates_follow_from_its_thresholds():
    generator = np.random.default_rng(0)
    margins = generator.exponential([[1], [3], [1]], (3, ROWS)).astype(np.float32)
    risks, costs = np.exp(-margins) / 2 * [[1], [1], [0]], np.array([0.1, 2, 10])
    points = list(threshold_path(margins, risks, np.outer(costs, np.ones(ROWS))))
    stages = [answering_stages(margins, point.thresholds) for point in points]
    assert all((later <= earlier).all() for earlier, later in pairwise(stages))
    assert max(earlier.mean_ms - later.mean_ms for earlier, later in pairwise(points)) < 0.02 * costs.sum()
    assert points[-1].shares == (1, 0, 0)
    for point, answering in zip(points, stages, strict=True):
        assert point.mean_ms == pytest.approx(costs.cumsum()[answering].mean())
        assert point.risk == pytest.approx(risks[answering, np.arange(ROWS)].mean())
    # No pair of thresholds on a grid is clearly better than the path.
    for first, second in generator.uniform(0, 6, (200, 2)):
        answering = answering_stages(margins, (first, second))
        risk, time = risks[answering, np.arange(ROWS)].mean(), costs.cumsum()[answering].mean()
        assert min(point.mean_ms for point in points if point.risk <= 1.1 * risk + 1e-3) <= 1.1 * time
