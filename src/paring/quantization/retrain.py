"""Retraining an integer network with a float model's outputs as its targets."""

from collections.abc import Callable

from paring.graph.network import Network
from paring.train.lessons import Lessons
from paring.train.loop import Period, Progress, train

_LEARNING_RATE = 1e-5
# Scales are logarithms and offsets are in whole steps, so both need larger strides than the weights.
_STRIDES = {"log_weight_scale": 3.0, "log_input_scale": 100.0, "input_offset": 1000.0}


def retrain(
    network: Network,
    lessons: Lessons,
    *,
    error: Callable[[Network], float],
    period: Period,
    progress: Progress,
) -> Network:
    """Train weights, scales and offsets for the period. Returns whichever state has the lower `error`."""
    before = error(network)
    measuring = period.length - period.left()
    trained = network.copy()
    training = Period.lasting(period.left() - measuring)
    train(
        trained,
        lessons,
        lessons.teacher.loss,
        rate=lambda: _LEARNING_RATE * (1 - training.done()),
        period=training,
        progress=lambda step: progress(f"Retraining in integers: {step}"),
        faster=lambda name: _STRIDES.get(name.rpartition(".")[2], 1.0),
    )
    return trained if error(trained) < before else network
