"""A report as self-contained HTML pages: one that is shipped, and a private one with the user's rows."""

from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes

from paring.report import wording
from paring.report.measurements import Disagreement, Report
from paring.report.pictures import BLUE, GREEN, INK, picture
from paring.report.templates import render


def render_page(report: Report) -> str:
    batch_size = report.original.speeds[0].batch_size
    plot = picture(partial(_draw_candidates, report), f"Mean milliseconds for a batch of {batch_size}")
    return render("page.html", report=report, wording=wording, plot=plot)


def render_disagreements(report: Report, disagreements: Sequence[Disagreement]) -> str:
    return render("disagreements.html", report=report, disagreements=disagreements)


def _draw_candidates(report: Report, axes: Axes) -> None:
    """Each is numbered as in the table of candidates."""
    axes.axhline(report.quality.floor, color=INK, linestyle=":", label="The floor")
    axes.plot(report.original.speeds[0].mean_ms, 0, "s", color=INK, label="Original")
    if report.rival and report.rival.quality:
        axes.plot(report.rival.speeds[0].mean_ms, report.rival.quality.drop, "D", color=INK, label=report.rival.name)
    for number, item in enumerate(report.candidates, 1):
        if item.speeds and item.quality:
            place, chosen = (item.speeds[0].mean_ms, item.quality.drop), item == report.compressed
            bound = [[0.0], [max(0.0, item.quality.bound - item.quality.drop)]]
            axes.errorbar(*place, bound, fmt="o", color=GREEN if chosen else BLUE, label="Chosen" if chosen else None)
            axes.annotate(str(number), place, xytext=(6, 4), textcoords="offset points")
    axes.set_xlim(left=0)
    axes.invert_yaxis()
    axes.set_ylabel(wording.candidate_columns(report)[2])
