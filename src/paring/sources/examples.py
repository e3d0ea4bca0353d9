"""Made-up inputs to capture a model with, where the user's rows are too long or not at hand."""

import torch
from torch import Tensor

from paring.data.rows import text_rows
from paring.ir.capture.program import Batch
from paring.serve.encoders import Encoder
from paring.serve.encoding import ArrayEncoder, ArrayInput
from paring.serve.images import ImageEncoder
from paring.serve.prompts import PromptEncoder, text_caches
from paring.serve.tables import TableEncoder
from paring.tasks.task import model_inputs


def made_up_batch(encoder: Encoder) -> Batch:
    """Three rows; if they are text, of different lengths."""
    encoder = encoder.arrays if isinstance(encoder, ImageEncoder | TableEncoder) else encoder
    if isinstance(encoder, ArrayEncoder):
        return {name: _made_up(spec) for name, spec in encoder.inputs.items()}
    if isinstance(encoder, PromptEncoder):
        feed = encoder.made_up_step(3, 5, 7)
        feed["attention_mask"][1, :2] = 0
        feed = {name: array for name, array in feed.items() if name not in text_caches(feed)}
    else:
        texts = ["a b c d e f", "a", "b c d"]
        feed = encoder(text_rows(*[texts] * (1 + encoder.inputs.pairs))).feed([0, 1, 2])
    return {name: torch.from_numpy(array) for name, array in model_inputs(feed).items()}


def _made_up(spec: ArrayInput) -> Tensor:
    shape = (3, *spec.shape)
    if spec.highest is None:
        return torch.randn(shape)
    values = torch.randint(spec.highest + 1, shape)
    if spec.highest == 1 and values.ndim == 2:  # it may be a mask, of either sense: no row is all one value
        values[:, 0], values[:, -1] = 1, 0
    return values.to(getattr(torch, spec.dtype))
