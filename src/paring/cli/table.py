"""`paring table`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paring.cli.arguments import Encoding, Json, KeepColumn, NoHeader, Output, option
from paring.errors import InputError
from paring.tabular.settings import TUNING_TRIALS, Settings

if TYPE_CHECKING:
    from paring.report.tables import TableReport

app = typer.Typer(help="Learn from a table that has few labels.", no_args_is_help=True)

_MOST_SHOWN_COLUMNS = 30

File = Annotated[Path, typer.Argument(help="CSV, TSV, JSON, Parquet or Excel, gzipped or not.")]
Categorical = Annotated[list[str] | None, option("A column whose numbers are categories; may be repeated.")]
Ignore = Annotated[list[str] | None, option("A column to leave out; may be repeated.")]
Group = Annotated[str | None, option("A column such as the customer, whose rows belong together; by default found.")]
NoGroup = Annotated[bool, option("Don't look for rows that belong together.", "--no-group")]
Preset = Annotated[str, option("default, or paper for SCARF as published.")]
CorruptionRate = Annotated[float | None, option("The share of a row's columns that pretraining replaces.")]
Replacement = Annotated[str | None, option("How replacements are drawn: frequency, or uniform over the values.")]
Threshold = Annotated[int | None, option("How often a value must occur to be drawn uniformly.")]
PretrainSteps = Annotated[int | None, option("Batches to pretrain on; by default set by the number of rows.")]
Threads = Annotated[int | None, option("The threads to train with; by default all cores.")]
Seed = Annotated[int, option("Seeds the weights, batches and folds.")]


@app.command()
def fit(
    file: File,
    target: Annotated[str, option("The column to predict. Rows where it is empty are the unlabelled ones.")],
    output: Output,
    task: Annotated[str | None, option("classification or regression; by default told from the target.")] = None,
    unlabeled: Annotated[Path | None, option("A file of more unlabelled rows.", "--unlabeled", "--unlabelled")] = None,
    encoder: Annotated[Path | None, option("A folder from `paring table pretrain`, to start from.")] = None,
    categorical: Categorical = None,
    ignore: Ignore = None,
    group: Group = None,
    no_group: NoGroup = False,
    blend: Annotated[bool | None, option("Blend the network with other models.", "--blend/--no-blend")] = None,
    tune: Annotated[bool, option("Search for the settings first, by cross-validation.", "--tune")] = False,
    max_trials: Annotated[int, option("The budget of --tune.")] = TUNING_TRIALS,
    preset: Preset = "default",
    corruption_rate: CorruptionRate = None,
    replacement: Replacement = None,
    threshold: Threshold = None,
    pretrain_steps: PretrainSteps = None,
    threads: Threads = None,
    seed: Seed = 0,
    encoding: Encoding = None,
    no_header: NoHeader = False,
    as_json: Json = False,
) -> None:
    """Pretrain on all rows, and learn the target from the labelled ones."""
    given = dict(locals())
    from paring.pipeline.table import TableRequest, fit_file

    grouping = _grouping(group, no_group)
    request = TableRequest(
        file, output, Settings.of(given), categorical or (), ignore or (), threads, seed, encoding, no_header, grouping
    )
    with _writing(output) as progress:
        report = fit_file(request, target, task, unlabeled, encoder, max_trials if tune else None, progress)
    _show_report(report, output, as_json)


@app.command()
def pretrain(
    file: File,
    output: Output,
    categorical: Categorical = None,
    ignore: Annotated[list[str] | None, option("A column to leave out, as any later target must be.")] = None,
    group: Group = None,
    no_group: NoGroup = False,
    preset: Preset = "default",
    corruption_rate: CorruptionRate = None,
    replacement: Replacement = None,
    threshold: Threshold = None,
    pretrain_steps: PretrainSteps = None,
    threads: Threads = None,
    seed: Seed = 0,
    encoding: Encoding = None,
    no_header: NoHeader = False,
    as_json: Json = False,
) -> None:
    """Pretrain an encoder without labels, to embed rows or to fit several targets from."""
    given = dict(locals())
    from paring.pipeline.table import TableRequest, pretrain_file

    grouping = _grouping(group, no_group)
    request = TableRequest(
        file, output, Settings.of(given), categorical or (), ignore or (), threads, seed, encoding, no_header, grouping
    )
    with _writing(output) as progress:
        report = pretrain_file(request, progress)
    _show_report(report, output, as_json)


@app.command()
def embed(
    folder: Annotated[Path, typer.Argument(help="A folder from `paring table pretrain`.")],
    data: Annotated[Path, option("The rows to embed.")],
    keep_column: KeepColumn = None,
    encoding: Encoding = None,
    no_header: NoHeader = False,
    serve_threads: Annotated[int | None, option("The threads to use; by default all cores.")] = None,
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


def _grouping(group: str | None, no_group: bool) -> str | bool | None:
    if group and no_group:
        raise InputError(f"--group {group} and --no-group contradict each other. Give one.")
    return False if no_group else group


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
