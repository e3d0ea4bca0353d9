"""The functions that make a model. Each is one run of the pipeline, and takes its command's options as keywords."""

from collections.abc import Callable
from typing import Any, ParamSpec, Protocol

from paring.options import CompressOptions, DistillOptions, ExpertOptions, Options, QuantizeOptions, takes_options
from paring.pipeline.request import Request
from paring.pipeline.result import Result
from paring.pipeline.run import make
from paring.sources.opening import Model

_Keywords = ParamSpec("_Keywords")
_COMMON = """`model` is never changed. `tokenizer` and `image_processor` are for a module that has none of its own.
`progress` is called with a line about what is going on, and `checkpoint` is a folder from which the same call goes on
after an interruption. The other options are those of the command."""


class Method(Protocol[_Keywords]):
    def __call__(
        self, model: Model, data: Any, eval_data: Any = None, *args: _Keywords.args, **options: _Keywords.kwargs
    ) -> Result: ...


def _method(name: str, options_type: Callable[_Keywords, Options], summary: str) -> Method[_Keywords]:
    @takes_options(options_type)
    def method(
        model: Model, data: Any, eval_data: Any = None, *args: _Keywords.args, **options: _Keywords.kwargs
    ) -> Result:
        return make(Request.of(model, data, eval_data, options_type(*args, **options)))

    method.__name__, method.__qualname__, method.__doc__ = name, name, f"{summary}\n\n{_COMMON}"
    return method


compress = _method(
    "compress",
    CompressOptions,
    "Prune, distil, quantize and cascade `model` within `time`: as far as `max_drop` allows, or the budgets need.",
)
distill = _method(
    "distill",
    DistillOptions,
    "Distil `model` into a student while pruning that, in one epoch or in `time`.\n\n"
    "`loss(outputs, labels)` and `divergence(outputs, teacher's outputs)` replace the task's own.",
)
quantize = _method(
    "quantize",
    QuantizeOptions,
    "Give `model` integer weights and activations of 2 to 8 bits, and retrain it on its own float outputs.",
)
to_experts = _method(
    "to_experts",
    ExpertOptions,
    "Split `model`'s feed-forward layers into experts, of which the share `active` runs for each token.",
)
