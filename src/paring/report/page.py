"""A report as one self-contained HTML page."""

from paring.report import wording
from paring.report.measurements import Report
from paring.report.templates import render


def render_page(report: Report) -> str:
    return render("page.html", report=report, wording=wording)
