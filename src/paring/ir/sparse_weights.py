"""A sparse weight as its nonzero values, and a bit for each of its positions."""

import numpy as np
import torch
from torch import Tensor

_FEWEST_ZEROS = 256
_LEAST_SHARE = 0.1


def is_sparse(weight: Tensor) -> bool:
    """Whether it is worth storing so."""
    return weight.numel() - int(weight.count_nonzero()) >= max(_FEWEST_ZEROS, _LEAST_SHARE * weight.numel())


def without_zeros(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The bits, eight to a byte and highest first, and the values."""
    flat = weight.detach().cpu().flatten()
    return torch.from_numpy(np.packbits((flat != 0).numpy())), flat[flat != 0]


def with_zeros(bits: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    present = torch.from_numpy(np.unpackbits(bits.numpy(), count=shape.numel())).bool()
    return values.new_zeros(shape.numel()).masked_scatter_(present, values).view(shape)
