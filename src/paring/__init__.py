"""Paring makes a trained model smaller and faster, and proves it on the file that you ship."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from paring.errors import InputError, how_to_install

# Both libraries read these once, when they are first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from paring.api import compress, distill, quantize, to_experts
    from paring.backends.onnx.profile import profile
    from paring.pipeline.evaluate import evaluate
    from paring.pipeline.result import Result
    from paring.serve.predictor import Predictor, load
    from paring.sources.reopen import load_torch
    from paring.tabular.estimators import ScarfClassifier, ScarfEncoder, ScarfRegressor
    from paring.tuning.api import tune
    from paring.tuning.result import Tuning
    from paring.tuning.stopper import Stopper

__all__ = [
    "InputError",
    "Predictor",
    "Result",
    "ScarfClassifier",
    "ScarfEncoder",
    "ScarfRegressor",
    "Stopper",
    "Tuning",
    "compress",
    "distill",
    "evaluate",
    "load",
    "load_torch",
    "profile",
    "quantize",
    "to_experts",
    "tune",
]

_HOMES = {
    "compress": "paring.api",
    "distill": "paring.api",
    "profile": "paring.backends.onnx.profile",
    "evaluate": "paring.pipeline.evaluate",
    "quantize": "paring.api",
    "to_experts": "paring.api",
    "Result": "paring.pipeline.result",
    "Predictor": "paring.serve.predictor",
    "load": "paring.serve.predictor",
    "load_torch": "paring.sources.reopen",
    **dict.fromkeys(("ScarfClassifier", "ScarfEncoder", "ScarfRegressor"), "paring.tabular.estimators"),
    "tune": "paring.tuning.api",
    "Tuning": "paring.tuning.result",
    "Stopper": "paring.tuning.stopper",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that serving never pays for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'paring' has no attribute {name!r}")
    try:
        return getattr(import_module(_HOMES[name]), name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(how_to_install(error), name=error.name) from error
