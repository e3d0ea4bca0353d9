"""A report as one self-contained HTML page."""

import jinja2

from paring.report import wording
from paring.report.measurements import Report


def render_page(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("paring.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("page.html").render(report=report, wording=wording)
