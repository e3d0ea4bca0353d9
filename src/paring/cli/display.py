"""Progress on standard error; summaries and JSON on standard output."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from paring.report import wording

if TYPE_CHECKING:
    from paring.report.measurements import DryRun, Evaluation, Report
    from paring.tuning.result import Tuning

_LOG_EVERY_SECONDS = 20


@contextmanager
def countdown(began: Callable[[], float], seconds: float) -> Iterator[Callable[[str], None]]:
    """A bar with the time left; without a limit, the time so far. A resumed run turns out to have begun earlier."""

    def state() -> tuple[float, str]:
        start = began()
        if seconds == math.inf:
            return 0.0, "{}:{:02} so far.".format(*divmod(round(time.monotonic() - start), 60))
        left = max(0, round(start + seconds - time.monotonic()))
        return (time.monotonic() - start) / seconds, f"{left // 60}:{left % 60:02} left."

    with _bar(state) as progress:
        yield progress


@contextmanager
def counter(budget: int) -> Iterator[Callable[[int, str], None]]:
    """A bar with the trials that are done."""
    done = 0

    def progress(finished: int, message: str) -> None:
        nonlocal done
        done = finished
        say(message)

    with _bar(lambda: (done / max(budget, 1), f"{done} of {budget} trials.")) as say:
        yield progress


@contextmanager
def _bar(state: Callable[[], tuple[float, str]]) -> Iterator[Callable[[str], None]]:
    """`state` gives the share that is done, and words for it. Without a terminal, a plain line now and then."""
    console = Console(stderr=True, markup=False, highlight=False)
    latest, logged = "", time.monotonic()

    def status() -> str:
        return f"{state()[1]} {latest}"

    def bar() -> Table:
        line = Table.grid(Column(min_width=20), Column(), padding=1)
        line.add_row(ProgressBar(1, state()[0], width=20), Text(status()))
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


def show_report(report: "Report", folder: Path, run_folder: Path, as_json: bool) -> None:
    from paring.serve.run_folder import DISAGREEMENTS_FILE

    if as_json:
        show_json(report.to_dict() | {"run_folder": str(run_folder)})
        return
    show(
        Text(wording.headline(report), style="bold"),
        wording.explain(report.quality),
        *filter(None, [report.unmet]),
        as_table(["", "Original", "Compressed", "Change"], wording.comparison(report.compressed, report.original)),
        wording.timing(report.task),
        *wording.against_the_rival(report),
        *([as_table(wording.STAGE_COLUMNS, wording.stage_lines(report))] if report.stages else []),
        as_table(wording.candidate_columns(report), wording.candidate_lines(report, brief=True)),
        report.evidence,
        *report.notes[:4],
    )
    # Unwrapped, so that a long path can be copied.
    sys.stdout.write(
        f"Wrote {folder}. The full report is {folder / 'report.html'}.\n"
        f"The run folder {run_folder} is private, and can be deleted.\n"
        f"Your rows on which the two models differ most are in its {DISAGREEMENTS_FILE}.\n"
    )


def show_forecast(forecast: "DryRun", as_json: bool) -> None:
    if as_json:
        show_json(forecast.to_dict())
    else:
        show(*wording.expectation(forecast))


def show_evaluation(evaluation: "Evaluation", as_json: bool) -> None:
    if as_json:
        show_json(evaluation.to_dict())
        return
    if quality := evaluation.model.quality:
        opening = f"{quality.verdict.capitalize()}. {wording.explain(quality)}"
    elif evaluation.metric:
        opening = f"On {evaluation.rows:,} rows, {evaluation.metric} is {evaluation.score:.2f}."
    else:
        opening = "Quality wasn't measured: give a label column, or the original model with --against."
    columns = ["", "Original", "Compressed", "Change"] if evaluation.original else ["", "Compressed"]
    lines = wording.comparison(evaluation.model, evaluation.original)
    show(opening, as_table(columns, lines), f"Timed in {evaluation.machine}.")


def show_tuning(result: "Tuning", folder: Path, as_json: bool) -> None:
    if as_json:
        show_json(result.to_dict())
        return
    results = result.results
    if results.best:
        show(
            Text(
                f"The best {results.goal.metric} is {result.best_value:.6g}, from trial {results.best.number}.", "bold"
            ),
            as_table(["Parameter", "Value"], [[name, str(value)] for name, value in result.best_params.items()]),
        )
    else:
        show(Text("No trial kept to the limits.", "bold"))
    failed = result.errors
    show(
        f"Stopped after {len(results.trials)} of {results.monitor.max_trials} trials. {result.reason}",
        *(f"{len(failed)} failed. The last: {error}" for error in failed[-1:]),
        f"The study, its logs and the report are in {folder}.",
    )


def as_table(columns: list[str], lines: list[list[str]]) -> Table:
    table = Table(columns[0], *(Column(name, justify="right") for name in columns[1:]), box=None, pad_edge=False)
    for line in lines:
        table.add_row(*line)
    return table


def show(*parts: Any) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for part in parts:
        console.print(*(("", part, "") if isinstance(part, Table) else (part,)), sep="\n")


def show_json(content: dict[str, Any]) -> None:
    sys.stdout.write(json.dumps(content, indent=1) + "\n")
