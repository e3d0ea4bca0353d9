"""Torch-Pruning with fine-tuning on the labels, and a fixed magnitude mask."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch_pruning
import transformers
from teachers import SIDE, cifar, cifar_pixels, fit, lasting
from torch import nn

from paring.pruning.sparse import SparseMomentum
from paring.serve.session import Session
from paring.serve.timing import time_in_turns

_HALVINGS = 5


def _exported(model: nn.Module, file: Path) -> Path:
    example = {"pixel_values": torch.zeros(2, 3, SIDE, SIDE)}
    shapes = {"pixel_values": {0: torch.export.Dim.DYNAMIC}}
    torch.onnx.export(model.eval(), (), file, kwargs=example, dynamic_shapes=shapes, external_data=False, verbose=False)
    return file


def torch_pruned(teacher: Path, like: Path, seconds: float, threads: int, file: Path) -> Path:
    """Pruned by group magnitude, to multiples of 16, until it is as fast as the file `like`; then fine-tuned."""
    original = transformers.AutoModelForImageClassification.from_pretrained(teacher).eval()
    feeds = [{"pixel_values": np.zeros((1, 3, SIDE, SIDE), np.float32)}]

    def pruned(ratio: float) -> nn.Module:
        model = copy.deepcopy(original)
        torch_pruning.pruner.MetaPruner(
            model,
            torch.zeros(1, 3, SIDE, SIDE),
            torch_pruning.importance.GroupMagnitudeImportance(p=2),
            pruning_ratio=ratio,
            ignored_layers=[model.classifier[1]],
            round_to=16,
            output_transform=lambda outputs: outputs.logits,
        ).step()
        return model

    low, high = 0.0, 0.9
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(_HALVINGS):
            files = [_exported(pruned(ratio := (low + high) / 2), Path(scratch) / "trial.onnx"), like]
            speeds = time_in_turns({it: Session(it, threads, takes_turns=True) for it in files}, feeds, 1.0)
            # Within a twentieth counts as equal, in the rival's favour.
            low, high = (ratio, high) if speeds[files[0]].mean_ms > 1.05 * speeds[like].mean_ms else (low, ratio)
    data = cifar("train")
    return _exported(fit(pruned(high), data, 1e-3, lasting(seconds), cifar_pixels), file)


def with_fixed_mask(run: Callable[[], Any]) -> Any:
    """The same training, but the smallest weights of each layer go at the start, and none ever regrows."""

    @torch.no_grad()
    def step(sparse: SparseMomentum, *_: Any) -> None:
        if not sparse._thinned:
            sizes = [layer.weight.abs() for layer in sparse._layers]
            sparse.thin(1.0, [it.flatten().argsort().argsort().view(it.shape) / it.numel() for it in sizes])
        sparse._mask()

    def step_over_all_layers(sparse: SparseMomentum, *_: Any) -> None:
        if not sparse._thinned:
            sparse.thin(1.0, [layer.weight.detach().abs() for layer in sparse._layers])
        step(sparse)

    results = {}
    for name, method in (("each layer", step), ("all layers", step_over_all_layers)):
        with patch.object(SparseMomentum, "__call__", method):
            results[f"Fixed magnitude mask, over {name}"] = run()
    return results
