"""Whether a model's answers have anything to do with the labels."""

import numpy as np

from paring.tasks.task import Array, Metric, Task

_SHUFFLES = 20
# Most models are so far ahead of chance that a few rows show it.
_ROW_COUNTS, _OBVIOUS_LEAD = (300, 5000), 6.0
_CLEAR_GAP = 2.0  # in standard deviations


def lead_over_chance(task: Task, metric: Metric, outputs: Array, labels: Array) -> tuple[float, float]:
    """By how many standard deviations the outputs beat the same ones shuffled, and what those score."""
    generator = np.random.default_rng(0)
    for count in _ROW_COUNTS:
        some = outputs[:count]
        variants = [some, *(task.shuffled(some, generator) for _ in range(_SHUFFLES))]
        score, *guesses = (metric.scorer(variant, labels[:count])(np.arange(len(some))) for variant in variants)
        losses = np.array([metric.loss(score, guess) for guess in guesses])
        lead = float(losses.mean() / max(losses.std(ddof=1), 1e-6))
        if lead >= _OBVIOUS_LEAD or count >= len(outputs):
            break
    return lead, float(np.mean(guesses))


def fitting_order(confusion: Array) -> Array | None:
    """For each label, the model's class that it stands for; None unless some classes have clearly changed places.

    `confusion` counts the rows of each label (its lines) that get each answer (its columns).
    """
    classes = np.arange(len(confusion))
    as_labelled, commonest = confusion.diagonal(), confusion.max(1)
    misplaced = commonest - as_labelled > _CLEAR_GAP * np.sqrt(commonest + as_labelled)
    if not misplaced.any():
        return None
    from scipy.optimize import linear_sum_assignment

    # Where orders tie, a class stays in its place.
    order = linear_sum_assignment(confusion + 0.5 * np.eye(len(confusion)), maximize=True)[1]
    moved = misplaced & (confusion[classes, order] == commonest)
    # A model may just mistake one class for another. In a wrong order, that other class has moved as well.
    return order if (moved & moved[order]).any() else None
