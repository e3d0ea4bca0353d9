"""How fast each of a student's tensors learns."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from paring.ir.layers import Convolution, Layer
from paring.ir.network import Network
from paring.train.teacher import Teacher

PRETRAINED_RATE, FRESH_RATE = 8e-5, 2e-3
# Outside transformers, weights have no usual scale, least of all with batch norms folded in. So each layer's
# rate follows its own weights: a step is this share of their typical size.
_RELATIVE_STEP, _FRESH_RELATIVE_STEP, _FRESH_STEM_STEP = 0.009, 0.075, 0.03  # a stem is in front of a transformer
_BIAS_RATE = 8e-4
_SAMPLED_ROWS, _FEWEST_ROWS = 512, 8
_STRENGTH_OF_TRAINING = 1.15


def trained_together(student: Network, teacher: Teacher, rate: float) -> tuple[nn.Module, Callable[[str], float]]:
    """The student, and the teacher too if it is still learning; and what multiplies `rate` for each tensor's name."""
    networks = {"student": (student, rate)} | (
        {"teacher": (teacher.network, PRETRAINED_RATE)} if teacher.mix.online else {}
    )
    rates = {f"{role}.{name}": own for role, both in networks.items() for name, own in rates_of(*both).items()}
    return nn.ModuleDict({role: network for role, (network, _) in networks.items()}), lambda name: rates[name] / rate


def rates_of(network: Network, rate: float) -> dict[str, float]:
    is_transformer, is_fresh = network.has_attention, rate > PRETRAINED_RATE
    step = _FRESH_STEM_STEP if is_transformer else _FRESH_RELATIVE_STEP if is_fresh else _RELATIVE_STEP
    rates = {name: rate for name, _ in network.named_parameters()}
    for path, layer in network.find(Layer).items():
        if not is_transformer or (is_fresh and isinstance(layer, Convolution)):
            weights = layer.weight.detach()
            typical = float(weights.norm()) / max(1, int(weights.count_nonzero())) ** 0.5
            rates[f"{path}.weight"] = typical * step
            rates[f"{path}.bias"] = max(rate, _BIAS_RATE)
    return rates


def unfrozen(network: Network) -> Network:
    """A copy to train. Tables aren't trained, so nor is what must stay in step with them."""
    student = network.copy().requires_grad_()
    for path in student.ties().values():
        student.get_submodule(path).requires_grad_(False)
    for embeddings in student.embeddings().values():
        embeddings.variances.requires_grad_(False)
    return student


@torch.no_grad()
def rate_for(student: Network) -> float:
    """A student that has been trained before is handled gently.

    Training leaves a few strong directions in a matrix. In a random one with rows of length 1, the largest
    singular value is about 1 + sqrt(rows / columns).
    """
    strengths = []
    for layer in student.find(Layer).values():
        matrix = nn.functional.normalize(layer.weight.flatten(1)[:_SAMPLED_ROWS])
        if min(matrix.shape) >= _FEWEST_ROWS and matrix.any():
            strengths.append(float(torch.linalg.matrix_norm(matrix, 2)) / (1 + (len(matrix) / matrix.shape[1]) ** 0.5))
    return PRETRAINED_RATE if strengths and np.median(strengths) > _STRENGTH_OF_TRAINING else FRESH_RATE
