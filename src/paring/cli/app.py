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
from paring.cli.arguments import BAD_INPUT, NOT_MET, Json, KeepColumn, Output, option, with_flags
from paring.cli.tuning import tune
from paring.data.preview import previews_to
from paring.errors import InputError, first_line, how_to_install
from paring.options import (
    CompressOptions,
    DistillOptions,
    Encoding,
    ExpertOptions,
    MeasuringOptions,
    NoHeader,
    Options,
    QuantizeOptions,
    ServeThreads,
    TextColumn,
)

app = typer.Typer(
    help="Make a trained model smaller and faster, and prove it on the file that you ship.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # drawing boxes would double the time that --help takes
)


Folder = Annotated[Path, typer.Argument(help="An output folder of Paring's.")]
Data = Annotated[Path, option("CSV, TSV, JSON, Parquet, Excel, CoNLL or text, gzipped or not; or a folder of images.")]
ModelName = Annotated[str, typer.Argument(help="A Hugging Face name or folder, an output folder, or module:function.")]
EvalData = Annotated[Path | None, option("Rows to check on; by default some of --data.", "--eval")]


@app.command()
@with_flags(CompressOptions)
def compress(
    model: ModelName,
    data: Data,
    output: Output,
    eval_data: EvalData = None,
    dry_run: Annotated[bool, option("Only say what it would do, and what that needs.", "--dry-run")] = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Make the fastest model that holds the quality floor, or the best that also meets your budgets."""
    _make(model, data, eval_data, output, CompressOptions(**flags), as_json, dry_run)


def _add_method(options_type: type[Options], summary: str) -> None:
    @app.command(options_type.command, help=summary)
    @with_flags(options_type)
    def method(
        model: ModelName, data: Data, output: Output, eval_data: EvalData = None, as_json: Json = False, **flags: Any
    ) -> None:
        _make(model, data, eval_data, output, options_type(**flags), as_json)


_add_method(DistillOptions, "Distil a model into a small student and prune that, in one pass.")
_add_method(QuantizeOptions, "Give a model integer weights and activations of 2 to 8 bits, retrained without labels.")
_add_method(ExpertOptions, "Split the feed-forward layers into experts, of which each token runs only a few.")


@app.command()
def demo(output: Output = Path("paring-demo"), time: Annotated[str, option("The time for the run.")] = "3m") -> None:
    """Compress a real search reranker, on the text of Python's own documentation."""
    from paring.cli.demo import DEMO_MODEL, demo_pairs

    _make(DEMO_MODEL, demo_pairs(), None, output, CompressOptions(time=time), as_json=False)


@app.command()
@with_flags()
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
@with_flags(MeasuringOptions)
def evaluate(
    folder: Folder,
    data: Data,
    against: Annotated[str | None, option("The original model, to measure beside it.")] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Measure quality and speed on this machine."""
    from paring.cli.display import show_evaluation
    from paring.pipeline.evaluate import evaluate

    show_evaluation(evaluate(folder, data, against=against, **flags), as_json)


@app.command()
@with_flags()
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
    from paring.pipeline.run import make
    from paring.report.measurements import DryRun
    from paring.train.checkpoint import Checkpoint

    with run_folder_of(output) as run_folder:
        checkpoint = Checkpoint(run_folder / CHECKPOINTS)
        with countdown(lambda: start - checkpoint.spent, options.seconds) as progress:
            request: Request[Any] = Request(model, data, eval_data, options, progress, checkpoint, start)
            outcome = forecast(request) if dry_run else make(request, output).report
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
