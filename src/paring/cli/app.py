"""The `paring` command. Heavy imports wait until a command needs them."""

import errno
import os
import sys
import tempfile
import time as clock
from pathlib import Path
from typing import Annotated, Any

import typer

from paring.cli import table
from paring.cli.arguments import BAD_INPUT, NOT_MET, Encoding, Json, KeepColumn, NoHeader, Output, option
from paring.cli.tuning import tune
from paring.data.preview import previews_to
from paring.errors import InputError, first_line, how_to_install
from paring.options import ATTENTION, CompressOptions, DistillOptions, ExpertOptions, Options, QuantizeOptions

app = typer.Typer(
    help="Make a trained model smaller and faster, and prove it on the file that you ship.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # drawing boxes would double the time that --help takes
)


Folder = Annotated[Path, typer.Argument(help="An output folder of Paring's.")]
Data = Annotated[Path, option("CSV, TSV, JSON, Parquet, Excel, CoNLL or text, gzipped or not; or a folder of images.")]
MetricName = Annotated[
    str | None, option("accuracy, macro-f1, recall, auc, agreement, ...; by default the task's own.")
]
BatchSize = Annotated[int, option("The batch size that it will be served at.")]
ServeThreads = Annotated[int | None, option("The threads that it will be served with; by default all cores.")]
Time = Annotated[str, option("The time for the whole run, such as 90s, 20m or 1h.")]
TextColumn = Annotated[
    list[str] | None,
    option("The column of text or images; give it twice for pairs of texts.", "--text-column", "--image-column"),
]
LabelColumn = Annotated[str | None, option("The column of labels, if there is one.")]
ModelName = Annotated[str, typer.Argument(help="A Hugging Face name or folder, an output folder, or module:function.")]
Revision = Annotated[str | None, option("The model's branch, tag or commit on the hub; by default its latest.")]
Subfolder = Annotated[str | None, option("The folder within the model's own that holds its files.")]
EvalData = Annotated[Path | None, option("Rows to check on; by default some of --data.", "--eval")]
MaxDrop = Annotated[float | None, option("The points of quality to give up; 1 with labels.")]
MaxLength = Annotated[int | None, option("Cut texts at this many tokens.")]
Threads = Annotated[int | None, option("The threads to train with; by default all cores.")]
Device = Annotated[str | None, option("Where to train; by default a GPU if there is one.")]
Seed = Annotated[int, option("Seeds the splits, batches and augmentation.")]
TaskName = Annotated[
    str | None,
    option("classification, multi-label, scoring, embedding, tokens, answers or tensors; by default the model's own."),
]
Target = Annotated[Path | None, option("The latency table of the machine that will serve it, from `paring profile`.")]
Size = Annotated[float | None, option("The file's most MB.")]
Memory = Annotated[float | None, option("The most MB that serving it takes.")]
Latency = Annotated[float | None, option("The most milliseconds for a batch, as a mean.")]
Speedup = Annotated[float | None, option("At least this many times as fast, by the mean time.")]
FineTune = Annotated[str | None, option("First train the float model on the labels, for this much of --time.")]


@app.command()
def compress(
    model: ModelName,
    data: Data,
    output: Output,
    eval_data: EvalData = None,
    max_drop: MaxDrop = Options.max_drop,
    metric: MetricName = None,
    strict: Annotated[bool, option("Accept only a proven verdict.", "--strict")] = Options.strict,
    speedup: Speedup = None,
    latency: Latency = None,
    latency_p95: Annotated[float | None, option("The most milliseconds for 95% of the batches.")] = None,
    size: Size = None,
    memory: Memory = None,
    no_cascade: Annotated[bool, option("Make one model, with the same time for every row.", "--no-cascade")] = False,
    recipe: Annotated[Path | None, option("An earlier output folder, whose recipe is repeated.")] = None,
    portable: Annotated[bool, option("Write standard ONNX operators only.", "--portable")] = False,
    dry_run: Annotated[bool, option("Only say what it would do, and what that needs.", "--dry-run")] = False,
    ray: Annotated[str | None, option("The address of a Ray cluster, for the trials of number formats.")] = None,
    target: Target = None,
    batch_size: BatchSize = Options.batch_size,
    serve_threads: ServeThreads = Options.serve_threads,
    max_length: MaxLength = Options.max_length,
    time: Time = str(Options.time),
    threads: Threads = Options.threads,
    device: Device = Options.device,
    seed: Seed = Options.seed,
    task: TaskName = Options.task,
    revision: Revision = Options.revision,
    subfolder: Subfolder = Options.subfolder,
    text_column: TextColumn = None,
    label_column: LabelColumn = Options.label_column,
    encoding: Encoding = Options.encoding,
    no_header: NoHeader = Options.no_header,
    as_json: Json = False,
) -> None:
    """Make the fastest model that holds the quality floor, or the best that also meets your budgets."""
    _make(model, data, eval_data, output, CompressOptions.among(locals()), as_json, dry_run)


@app.command()
def distill(
    model: ModelName,
    data: Data,
    output: Output,
    eval_data: EvalData = None,
    keep: Annotated[
        float | None,
        option(f"The share of the weights to keep, embeddings aside; by default {DistillOptions.USUAL_SHARE}."),
    ] = DistillOptions.keep,
    sparsity: Annotated[
        str | None, option("Prune single weights instead: a share such as 0.9, or N:M such as 2:4.")
    ] = None,
    student: Annotated[str | None, option(f"A model to train as the student, or `{ATTENTION}` for a new one.")] = None,
    online: Annotated[
        bool, option("Train the teacher on the labels in the same steps.", "--online")
    ] = DistillOptions.online,
    fine_tune: FineTune = None,
    alpha: Annotated[
        float | None, option("The labels' share of the loss; 0.1 if there are any.")
    ] = DistillOptions.alpha,
    beta: Annotated[float, option("The weight of attention transfer in the loss.")] = DistillOptions.beta,
    parameters: Annotated[int | None, option("The most parameters, with the embeddings.")] = DistillOptions.parameters,
    size: Size = None,
    memory: Memory = None,
    latency: Latency = None,
    speedup: Speedup = None,
    target: Target = None,
    max_drop: MaxDrop = Options.max_drop,
    metric: MetricName = None,
    batch_size: BatchSize = Options.batch_size,
    serve_threads: ServeThreads = Options.serve_threads,
    max_length: MaxLength = Options.max_length,
    time: Annotated[str | None, option("The time for the whole run, such as 20m; by default, one epoch.")] = None,
    threads: Threads = Options.threads,
    device: Device = Options.device,
    seed: Seed = Options.seed,
    task: TaskName = Options.task,
    revision: Revision = Options.revision,
    subfolder: Subfolder = Options.subfolder,
    text_column: TextColumn = None,
    label_column: LabelColumn = Options.label_column,
    encoding: Encoding = Options.encoding,
    no_header: NoHeader = Options.no_header,
    as_json: Json = False,
) -> None:
    """Distil a model into a small student and prune that, in one pass."""
    _make(model, data, eval_data, output, DistillOptions.among(locals()), as_json)


@app.command()
def quantize(
    model: ModelName,
    data: Data,
    output: Output,
    eval_data: EvalData = None,
    weight_bits: Annotated[int, option("From 2 to 8.")] = QuantizeOptions.weight_bits,
    activation_bits: Annotated[str, option("From 2 to 8, or float.")] = str(QuantizeOptions.activation_bits),
    group_size: Annotated[
        int | None, option("Weights that share a scale; 64 in language models, and elsewhere all of an output's.")
    ] = QuantizeOptions.group_size,
    size: Annotated[
        float | None, option("The file's MB. Each layer's weight bits are then chosen to fit.")
    ] = QuantizeOptions.size,
    effort: Annotated[
        str | None, option("How much to retrain: none, low, medium or high; by default high, and low at 7 or 8 bits.")
    ] = QuantizeOptions.effort,
    loss_threshold: Annotated[
        float, option("A block's retraining stops at this loss.")
    ] = QuantizeOptions.loss_threshold,
    fine_tune: FineTune = None,
    max_drop: MaxDrop = Options.max_drop,
    metric: MetricName = None,
    batch_size: BatchSize = Options.batch_size,
    serve_threads: ServeThreads = Options.serve_threads,
    max_length: MaxLength = Options.max_length,
    time: Time = str(Options.time),
    threads: Threads = Options.threads,
    device: Device = Options.device,
    seed: Seed = Options.seed,
    task: TaskName = Options.task,
    revision: Revision = Options.revision,
    subfolder: Subfolder = Options.subfolder,
    text_column: TextColumn = None,
    label_column: LabelColumn = Options.label_column,
    encoding: Encoding = Options.encoding,
    no_header: NoHeader = Options.no_header,
    as_json: Json = False,
) -> None:
    """Give a model integer weights and activations of 2 to 8 bits, retrained without labels."""
    _make(model, data, eval_data, output, QuantizeOptions.among(locals()), as_json)


@app.command()
def experts(
    model: ModelName,
    data: Data,
    output: Output,
    eval_data: EvalData = None,
    active: Annotated[float, option("The share of the feed-forward neurons that a token runs.")] = ExpertOptions.active,
    router: Annotated[
        str, option("flat, tree (coarse to fine) or chain (from layer to layer).")
    ] = ExpertOptions.router,
    refine: Annotated[
        str | None, option("How much of --time to train for, without labels; 0s for none. By default, 1,000 steps.")
    ] = None,
    expert_size: Annotated[
        int | None, option("The neurons in an expert, from 16 to 256; by default 32 for few tokens a call, else 128.")
    ] = ExpertOptions.expert_size,
    max_drop: MaxDrop = Options.max_drop,
    metric: MetricName = None,
    batch_size: BatchSize = Options.batch_size,
    serve_threads: ServeThreads = Options.serve_threads,
    max_length: MaxLength = Options.max_length,
    time: Time = str(Options.time),
    threads: Threads = Options.threads,
    device: Device = Options.device,
    seed: Seed = Options.seed,
    task: TaskName = Options.task,
    revision: Revision = Options.revision,
    subfolder: Subfolder = Options.subfolder,
    text_column: TextColumn = None,
    label_column: LabelColumn = Options.label_column,
    encoding: Encoding = Options.encoding,
    no_header: NoHeader = Options.no_header,
    as_json: Json = False,
) -> None:
    """Split the feed-forward layers into experts, of which each token runs only a few."""
    _make(model, data, eval_data, output, ExpertOptions.among(locals()), as_json)


@app.command()
def demo(output: Output = Path("paring-demo"), time: Time = "3m") -> None:
    """Compress a real search reranker, on the text of Python's own documentation."""
    from paring.cli.demo import DEMO_MODEL, demo_pairs

    _make(DEMO_MODEL, demo_pairs(), None, output, CompressOptions(time=time), as_json=False)


@app.command()
def predict(
    folder: Folder,
    data: Data,
    text_column: TextColumn = None,
    keep_column: KeepColumn = None,
    prompt: Annotated[str | None, option("The name of an embedder's saved prompt, such as query.")] = None,
    encoding: Encoding = Options.encoding,
    no_header: NoHeader = Options.no_header,
    serve_threads: ServeThreads = None,
) -> None:
    """Print one CSV row of results for each input row."""
    from paring.cli.csv_output import write_csv
    from paring.data.header import FileOptions
    from paring.serve.predictor import load

    predictor = load(folder, threads=serve_threads).with_prompt(prompt)
    write_csv(predictor.results(data, text_column, keep_column, FileOptions(encoding, no_header)))


@app.command()
def evaluate(
    folder: Folder,
    data: Data,
    against: Annotated[str | None, option("The original model, to measure beside it.")] = None,
    revision: Revision = Options.revision,
    subfolder: Subfolder = Options.subfolder,
    metric: MetricName = None,
    batch_size: BatchSize = Options.batch_size,
    serve_threads: ServeThreads = Options.serve_threads,
    text_column: TextColumn = None,
    label_column: LabelColumn = Options.label_column,
    encoding: Encoding = Options.encoding,
    no_header: NoHeader = Options.no_header,
    as_json: Json = False,
) -> None:
    """Measure quality and speed on this machine."""
    from paring.cli.display import show_evaluation
    from paring.pipeline.evaluate import evaluate

    evaluation = evaluate(
        folder,
        data,
        against=against,
        revision=revision,
        subfolder=subfolder,
        metric=metric,
        batch_size=batch_size,
        serve_threads=serve_threads,
        text_column=text_column,
        label_column=label_column,
        encoding=encoding,
        no_header=no_header,
    )
    show_evaluation(evaluation, as_json)


@app.command()
def profile(
    output: Annotated[Path, option("The file to write.", "--output", "-o")] = Path("latency.json"),
    serve_threads: ServeThreads = Options.serve_threads,
) -> None:
    """Time this machine's kernels, for --target on the machine that trains. It needs no torch."""
    from paring.backends.latency_table import read_table
    from paring.backends.onnx.profile import profile

    if output.exists() and output.stat().st_size:
        read_table(output)  # nothing else is overwritten
    profile(serve_threads=serve_threads).write(output)
    typer.echo(f"Wrote {output}.")


app.command()(tune)
app.add_typer(table.app, name="table")


def _make(
    model: str, data: Any, eval_data: Path | None, output: Path, options: Options, as_json: bool, dry_run: bool = False
) -> None:
    start = clock.monotonic()
    from paring.cli.display import countdown, show_forecast, show_report
    from paring.data.files import check_file
    from paring.serve.folder import check_destination, source_folders
    from paring.serve.run_folder import CHECKPOINTS, run_folder_of

    # What can be refused without torch is refused before the seconds that importing it takes.
    check_destination(output, source_folders(model, options))
    for path in (data, eval_data):
        if isinstance(path, Path) and not path.is_dir():
            check_file(path)
    from paring.pipeline.dry_run import dry_run as forecast
    from paring.pipeline.request import Request
    from paring.pipeline.result import made
    from paring.pipeline.run import run_request
    from paring.report.measurements import DryRun
    from paring.train.checkpoint import Checkpoint

    with run_folder_of(output) as run_folder:
        checkpoint = Checkpoint(run_folder / CHECKPOINTS)
        with countdown(lambda: start - checkpoint.spent, options.seconds) as progress:
            request: Request[Any] = Request(model, data, eval_data, options, progress, checkpoint, start)
            outcome = forecast(request) if dry_run else made(run_request, request, output).report
    if isinstance(outcome, DryRun):
        show_forecast(outcome, as_json)
        return
    show_report(outcome, output, run_folder, as_json)
    if outcome.unmet or not outcome.improved:
        raise typer.Exit(NOT_MET)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with previews_to(lambda line: typer.echo(line, file=sys.stderr)):
            app()
    except Exception as error:
        if (cause := _users_to_fix(error)) is None:
            raise
        typer.echo(f"paring: {cause}", err=True)
        sys.exit(BAD_INPUT)


def _users_to_fix(error: Exception) -> str | None:
    # Each library that writes a file has an error of its own for this, with the system's words in it.
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
        return (
            f"A disk is full ({first_line(error)}). Make room for the output and in {tempfile.gettempdir()}, and "
            "run the same command again. Earlier outputs and checkpoints are untouched."
        )
    if isinstance(error, ImportError):
        return how_to_install(error)
    return str(error) if isinstance(error, InputError | OSError) else None
