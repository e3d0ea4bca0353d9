"""Progress on standard error; summaries, JSON and CSV on standard output."""

import csv
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from paring.report import wording
from paring.report.measurements import Evaluation, Report

_LOG_EVERY_SECONDS = 20
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def countdown(start: float, seconds: float) -> Iterator[Callable[[str], None]]:
    """A bar with the time left. Where there is no terminal, a plain line now and then."""
    console = Console(stderr=True, markup=False, highlight=False)
    latest, logged = "", time.monotonic()

    def status() -> str:
        left = max(0, round(start + seconds - time.monotonic()))
        return f"{left // 60}:{left % 60:02} left. {latest}"

    def bar() -> Table:
        line = Table.grid(Column(), Column(no_wrap=True), padding=1)
        line.add_row(ProgressBar(seconds, time.monotonic() - start, width=20), Text(status()))
        return line

    def progress(message: str) -> None:
        nonlocal latest, logged
        latest = message
        if not console.is_terminal and time.monotonic() - logged > _LOG_EVERY_SECONDS:
            logged = time.monotonic()
            console.print(status(), soft_wrap=True)

    if not console.is_terminal:
        yield progress
        return
    with Live(console=console, get_renderable=bar, refresh_per_second=1, transient=True):
        yield progress


def show_report(report: Report, folder: Path, as_json: bool) -> None:
    if as_json:
        _show_json(report.to_dict())
        return
    _show(
        Text(wording.headline(report), style="bold"),
        wording.explain(report.quality),
        _table(["", "Original", "Compressed", "Change"], wording.comparison(report.compressed, report.original)),
        _table(wording.CANDIDATE_COLUMNS, wording.candidate_lines(report)),
        report.evidence,
        *report.notes[:3],
        f"Wrote {folder}. The full report is {folder / 'report.html'}.",
    )


def show_evaluation(evaluation: Evaluation, as_json: bool) -> None:
    if as_json:
        _show_json(evaluation.to_dict())
        return
    if quality := evaluation.model.quality:
        opening = f"{quality.verdict.capitalize()}. {wording.explain(quality)}"
    elif evaluation.metric:
        opening = f"On {evaluation.rows:,} rows, {evaluation.metric} is {evaluation.score:.2f}."
    else:
        opening = "Quality wasn't measured: give a label column, or the original model with --against."
    columns = ["", "Original", "Compressed", "Change"] if evaluation.original else ["", "Compressed"]
    lines = wording.comparison(evaluation.model, evaluation.original)
    _show(opening, _table(columns, lines), f"Timed in {evaluation.machine}.")


def write_csv(chunks: Iterable[dict[str, NDArray[Any]]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for index, columns in enumerate(chunks):
        if index == 0:
            writer.writerow(columns)
        writer.writerows(zip(*map(_cells, columns.values()), strict=True))


def _cells(column: NDArray[Any]) -> list[str]:
    if column.dtype != object:
        return [f"{number:.7g}" for number in column.tolist()]
    # A spreadsheet would run such a label as a formula. A signed number, such as -1, is no danger.
    return [f"'{text}" if text.startswith(_FORMULA_STARTS) and not text[1:].isdigit() else text for text in column]


def _table(columns: list[str], lines: list[list[str]]) -> Table:
    table = Table(columns[0], *(Column(name, justify="right") for name in columns[1:]), box=None, pad_edge=False)
    for line in lines:
        table.add_row(*line)
    return table


def _show(*parts: Any) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for part in parts:
        console.print(*(("", part, "") if isinstance(part, Table) else (part,)), sep="\n")


def _show_json(content: dict[str, Any]) -> None:
    sys.stdout.write(json.dumps(content, indent=1) + "\n")
