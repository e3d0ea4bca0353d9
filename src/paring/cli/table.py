"""`paring table`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paring.cli.arguments import Json, KeepColumn, Output, option, with_flags
from paring.errors import InputError
from paring.options import Encoding, NoHeader, ServeThreads
from paring.tabular.settings import TUNING_TRIALS, Settings, TableOptions

if TYPE_CHECKING:
    from paring.report.tables import TableReport

app = typer.Typer(help="Learn from a table that has few labels.", no_args_is_help=True)

_MOST_SHOWN_COLUMNS = 30

File = Annotated[Path, typer.Argument(help="CSV, TSV, JSON, Parquet or Excel, gzipped or not.")]


@app.command()
@with_flags(TableOptions)
def fit(
    file: File,
    target: Annotated[str, option("The column to predict. Rows where it is empty are the unlabelled ones.")],
    output: Output,
    task: Annotated[str | None, option("classification or regression; by default told from the target.")] = None,
    unlabeled: Annotated[Path | None, option("A file of more unlabelled rows.", "--unlabeled", "--unlabelled")] = None,
    encoder: Annotated[Path | None, option("A folder from `paring table pretrain`, to start from.")] = None,
    blend: Annotated[bool | None, option("Blend the network with other models.", "--blend/--no-blend")] = None,
    tune: Annotated[bool, option("Search for the settings first, by cross-validation.", "--tune")] = False,
    max_trials: Annotated[int, option("The budget of --tune.")] = TUNING_TRIALS,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Pretrain on all rows, and learn the target from the labelled ones."""
    from paring.pipeline.table import TableRequest, fit_file

    request = TableRequest(file, output, Settings.of(flags | {"blend": blend}), TableOptions(**flags))
    with _writing(output) as progress:
        report = fit_file(request, target, task, unlabeled, encoder, max_trials if tune else None, progress)
    _show_report(report, output, as_json)


@app.command()
@with_flags(TableOptions)
def pretrain(file: File, output: Output, as_json: Json = False, **flags: Any) -> None:
    """Pretrain an encoder without labels, to embed rows or to fit several targets from. --ignore any later target."""
    from paring.pipeline.table import TableRequest, pretrain_file

    request = TableRequest(file, output, Settings.of(flags), TableOptions(**flags))
    with _writing(output) as progress:
        report = pretrain_file(request, progress)
    _show_report(report, output, as_json)


@app.command()
@with_flags()
def embed(
    folder: Annotated[Path, typer.Argument(help="A folder from `paring table pretrain`.")],
    data: Annotated[Path, option("The rows to embed.")],
    keep_column: KeepColumn = None,
    encoding: Encoding = None,
    no_header: NoHeader = False,
    serve_threads: ServeThreads = None,
) -> None:
    """Print one CSV row of the encoder's outputs for each input row."""
    from paring.cli.csv_output import write_csv
    from paring.data.header import FileOptions
    from paring.serve.predictor import load

    predictor = load(folder, threads=serve_threads)
    if (predictor.manifest.source.kind, predictor.task.name) != ("table", "embedding"):
        raise InputError(
            f"{folder} is no table encoder. Make one with `paring table pretrain`, or use `paring predict`."
        )
    write_csv(predictor.results(data, None, keep_column, FileOptions(encoding, no_header)))


@contextmanager
def _writing(output: Path) -> Iterator[Callable[[str], None]]:
    """Holds the folder, with a spinner on a terminal."""
    from rich.console import Console
    from rich.text import Text

    from paring.serve.folder import claimed

    with claimed(output), Console(stderr=True).status("Reading the table", refresh_per_second=4) as status:
        yield lambda message: status.update(Text(message))


def _show_report(report: "TableReport", folder: Path, as_json: bool) -> None:
    from rich.text import Text

    from paring.cli.display import as_table, show, show_json
    from paring.report import tables as words

    if as_json:
        show_json(report.to_dict())
        return
    show(Text(words.headline(report), "bold"))
    if validation := report.validation:
        scores = as_table(words.score_columns(validation), words.score_lines(validation))
        show(*words.gains(validation), scores, words.evidence(validation))
    # In a wide table, the columns that were left out are the ones to see.
    shown = sorted(report.columns.items(), key=lambda item: not item[1].startswith("left out"))[:_MOST_SHOWN_COLUMNS]
    show(
        "",
        *(f"{name}: {said}" for name, said in shown),
        *([f"... and {more} more columns."] if (more := len(report.columns) - len(shown)) else []),
        "",
        *report.notes,
        f"Wrote {folder}. The full report is {folder / 'report.html'}.",
    )
