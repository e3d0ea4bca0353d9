"""How fast each of a student's tensors learns."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from paring.graph.layers import Convolution, Product
from paring.graph.network import Network
from paring.train.lessons import Lessons

PRETRAINED_RATE, FRESH_RATE = 8e-5, 2e-3
# Outside transformers, weights have no usual scale, least of all with batch norms folded in. So each product's
# rate follows its own weights: at the pretrained rate, a step is this share of their typical size.
_RELATIVE_STEP, _FRESH_RELATIVE_STEP = 0.009, 0.03
_BIAS_FACTOR = 10.0
_SAMPLED_ROWS, _FEWEST_ROWS = 512, 8
_STRENGTH_OF_TRAINING = 1.15


def factors(student: Network, rate: float) -> Callable[[str], float]:
    """What multiplies the rate of each tensor, by its name."""
    is_transformer = bool(student.caches) or any(student.sublayers())
    step = float(np.interp(rate, [PRETRAINED_RATE, FRESH_RATE], [_RELATIVE_STEP, _FRESH_RELATIVE_STEP]))
    found = {}
    for path, product in student.find(Product).items():
        if not is_transformer or (isinstance(product, Convolution) and rate > PRETRAINED_RATE):
            weights = product.weight.detach()
            typical = float(weights.norm()) / max(1, int(weights.count_nonzero())) ** 0.5
            found[f"{path}.weight"] = step * typical / rate
            found[f"{path}.bias"] = max(1.0, _BIAS_FACTOR * PRETRAINED_RATE / rate)
    return lambda name: found.get(name.removeprefix("student."), 1.0)


def trained_together(student: Network, lessons: Lessons) -> nn.Module:
    """The student, and the teacher too if it is still learning."""
    teacher = lessons.teacher
    return nn.ModuleDict({"student": student} | ({"teacher": teacher.network} if teacher.mix.online else {}))


@torch.no_grad()
def rate_for(student: Network) -> float:
    """A student that has been trained before is handled gently.

    Training leaves a few strong directions in a matrix. In a random one with rows of length 1, the largest
    singular value is about 1 + sqrt(rows / columns).
    """
    strengths = []
    for product in student.find(Product).values():
        matrix = nn.functional.normalize(product.weight.flatten(1)[:_SAMPLED_ROWS])
        if min(matrix.shape) >= _FEWEST_ROWS and matrix.any():
            strengths.append(float(torch.linalg.matrix_norm(matrix, 2)) / (1 + (len(matrix) / matrix.shape[1]) ** 0.5))
    return PRETRAINED_RATE if strengths and np.median(strengths) > _STRENGTH_OF_TRAINING else FRESH_RATE
