"""The functions that make a model. Each is one run of the pipeline, with the options of its command."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from paring.options import CompressOptions, DistillOptions, ExpertOptions, Options, QuantizeOptions, RouterKind
from paring.pipeline.request import request_of
from paring.pipeline.result import Result, made
from paring.pipeline.run import run_request
from paring.sources.opening import Model
from paring.train.loop import Progress


def compress(
    model: Model,
    data: Any,
    eval_data: Any = None,
    *,
    max_drop: float | None = Options.max_drop,
    metric: str | Callable[[Any, Any], float] | None = Options.metric,
    strict: bool = Options.strict,
    speedup: float | None = CompressOptions.speedup,
    latency: float | None = CompressOptions.latency,
    latency_p95: float | None = CompressOptions.latency_p95,
    size: float | None = CompressOptions.size,
    memory: float | None = CompressOptions.memory,
    no_cascade: bool = CompressOptions.no_cascade,
    recipe: str | Path | None = CompressOptions.recipe,
    portable: bool = CompressOptions.portable,
    ray: str | None = CompressOptions.ray,
    batch_size: int = Options.batch_size,
    serve_threads: int | None = Options.serve_threads,
    max_length: int | None = Options.max_length,
    target: str | Path | None = Options.target,
    time: str | float | None = Options.time,
    threads: int | None = Options.threads,
    device: str | None = Options.device,
    seed: int = Options.seed,
    task: str | None = Options.task,
    text_column: str | Sequence[str] | None = Options.text_column,
    label_column: str | None = Options.label_column,
    encoding: str | None = Options.encoding,
    no_header: bool = Options.no_header,
    revision: str | None = Options.revision,
    subfolder: str | None = Options.subfolder,
    checkpoint: str | Path | None = None,
    tokenizer: Any = None,
    image_processor: Any = None,
    progress: Progress | None = None,
) -> Result:
    """Prune, distil, quantize and cascade `model` within `time`: as far as `max_drop` allows, or the budgets need.

    `model` is never changed. `tokenizer` and `image_processor` are for a module that has none of its own.
    `progress` is called with a line about what is going on, and `checkpoint` is a folder from which the same call
    goes on after an interruption. The other options are those of `paring compress`.
    """
    return made(run_request, request_of(CompressOptions, locals()))


def distill(
    model: Model,
    data: Any,
    eval_data: Any = None,
    *,
    keep: float | None = DistillOptions.keep,
    sparsity: float | str | None = DistillOptions.sparsity,
    student: Model | None = DistillOptions.student,
    online: bool = DistillOptions.online,
    fine_tune: str | float | None = DistillOptions.fine_tune,
    alpha: float | None = DistillOptions.alpha,
    beta: float = DistillOptions.beta,
    loss: Callable[[Any, Any], Any] | None = DistillOptions.loss,
    divergence: Callable[[Any, Any], Any] | None = DistillOptions.divergence,
    parameters: int | None = DistillOptions.parameters,
    size: float | None = DistillOptions.size,
    memory: float | None = DistillOptions.memory,
    latency: float | None = DistillOptions.latency,
    speedup: float | None = DistillOptions.speedup,
    target: str | Path | None = DistillOptions.target,
    max_drop: float | None = DistillOptions.max_drop,
    metric: str | Callable[[Any, Any], float] | None = DistillOptions.metric,
    batch_size: int = DistillOptions.batch_size,
    serve_threads: int | None = DistillOptions.serve_threads,
    max_length: int | None = DistillOptions.max_length,
    time: str | float | None = DistillOptions.time,
    threads: int | None = DistillOptions.threads,
    device: str | None = DistillOptions.device,
    seed: int = DistillOptions.seed,
    task: str | None = DistillOptions.task,
    text_column: str | Sequence[str] | None = DistillOptions.text_column,
    label_column: str | None = DistillOptions.label_column,
    encoding: str | None = DistillOptions.encoding,
    no_header: bool = DistillOptions.no_header,
    revision: str | None = DistillOptions.revision,
    subfolder: str | None = DistillOptions.subfolder,
    checkpoint: str | Path | None = None,
    tokenizer: Any = None,
    image_processor: Any = None,
    progress: Progress | None = None,
) -> Result:
    """Distil `model` into a student while pruning that, in one epoch or in `time`.

    Neither model is changed. `loss(outputs, labels)` and `divergence(outputs, teacher's outputs)` replace the
    task's own.
    `tokenizer` and `image_processor` are for a module that has none of its own.
    `progress` is called with a line about what is going on, and `checkpoint` is a folder from which the same call
    goes on after an interruption. The other options are those of `paring distill`.
    """
    return made(run_request, request_of(DistillOptions, locals()))


def quantize(
    model: Model,
    data: Any,
    eval_data: Any = None,
    *,
    weight_bits: int = QuantizeOptions.weight_bits,
    activation_bits: int | str | None = QuantizeOptions.activation_bits,
    group_size: int | None = QuantizeOptions.group_size,
    size: float | None = QuantizeOptions.size,
    effort: str | None = QuantizeOptions.effort,
    loss_threshold: float = QuantizeOptions.loss_threshold,
    fine_tune: str | float | None = QuantizeOptions.fine_tune,
    max_drop: float | None = QuantizeOptions.max_drop,
    metric: str | Callable[[Any, Any], float] | None = QuantizeOptions.metric,
    batch_size: int = QuantizeOptions.batch_size,
    serve_threads: int | None = QuantizeOptions.serve_threads,
    max_length: int | None = QuantizeOptions.max_length,
    time: str | float | None = QuantizeOptions.time,
    threads: int | None = QuantizeOptions.threads,
    device: str | None = QuantizeOptions.device,
    seed: int = QuantizeOptions.seed,
    task: str | None = QuantizeOptions.task,
    text_column: str | Sequence[str] | None = QuantizeOptions.text_column,
    label_column: str | None = QuantizeOptions.label_column,
    encoding: str | None = QuantizeOptions.encoding,
    no_header: bool = QuantizeOptions.no_header,
    revision: str | None = QuantizeOptions.revision,
    subfolder: str | None = QuantizeOptions.subfolder,
    checkpoint: str | Path | None = None,
    tokenizer: Any = None,
    image_processor: Any = None,
    progress: Progress | None = None,
) -> Result:
    """Give `model` integer weights and activations of 2 to 8 bits, and retrain it on its own float outputs.

    `model` is never changed. `tokenizer` and `image_processor` are for a module that has none of its own.
    `progress` is called with a line about what is going on, and `checkpoint` is a folder from which the same call
    goes on after an interruption. The other options are those of `paring quantize`.
    """
    return made(run_request, request_of(QuantizeOptions, locals()))


def to_experts(
    model: Model,
    data: Any,
    eval_data: Any = None,
    *,
    active: float = ExpertOptions.active,
    router: RouterKind = ExpertOptions.router,
    refine: str | float | None = ExpertOptions.refine,
    expert_size: int | None = ExpertOptions.expert_size,
    max_drop: float | None = ExpertOptions.max_drop,
    metric: str | Callable[[Any, Any], float] | None = ExpertOptions.metric,
    batch_size: int = ExpertOptions.batch_size,
    serve_threads: int | None = ExpertOptions.serve_threads,
    max_length: int | None = ExpertOptions.max_length,
    time: str | float | None = ExpertOptions.time,
    threads: int | None = ExpertOptions.threads,
    device: str | None = ExpertOptions.device,
    seed: int = ExpertOptions.seed,
    task: str | None = ExpertOptions.task,
    text_column: str | Sequence[str] | None = ExpertOptions.text_column,
    label_column: str | None = ExpertOptions.label_column,
    encoding: str | None = ExpertOptions.encoding,
    no_header: bool = ExpertOptions.no_header,
    revision: str | None = ExpertOptions.revision,
    subfolder: str | None = ExpertOptions.subfolder,
    checkpoint: str | Path | None = None,
    tokenizer: Any = None,
    image_processor: Any = None,
    progress: Progress | None = None,
) -> Result:
    """Split `model`'s feed-forward layers into experts, of which the share `active` runs for each token.

    `model` is never changed. `tokenizer` and `image_processor` are for a module that has none of its own.
    `progress` is called with a line about what is going on, and `checkpoint` is a folder from which the same call
    goes on after an interruption. The other options are those of `paring experts`.
    """
    return made(run_request, request_of(ExpertOptions, locals()))
