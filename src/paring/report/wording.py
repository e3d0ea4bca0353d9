"""The sentences and table cells that the terminal and the page share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from paring.runtime.timing import CACHED_TOKENS

if TYPE_CHECKING:
    from paring.report.measurements import Forecast, Measured, Quality, Report


def headline(report: Report) -> str:
    if not report.improved and not report.unmet:
        return "No gain: nothing that holds the floor is faster here. The output is the original, in float."
    shrink = report.original.megabytes / report.compressed.megabytes
    size = f"{shrink:.1f}x smaller" if shrink >= 1.05 else f"{report.compressed.megabytes:.1f} MB"
    speed = f"{report.speedup:.1f}x faster" if report.speedup >= 1.05 else f"no faster ({report.speedup:.2f}x)"
    side = "outside" if report.verdict == "missed" else "within"
    return f"{report.verdict.capitalize()}: {side} the floor, {speed} and {size}."


def explain(quality: Quality) -> str:
    lower = quality.compressed < quality.original
    change = f"{abs(quality.drop):.2f} {quality.unit} {'lower' if lower else 'higher'}"
    text = (
        f"On {quality.rows:,} rows, {quality.metric} is {change if quality.drop else 'unchanged'}; the floor allows "
        f"a loss of {quality.floor:g}."
    )
    if quality.doubt:
        text += f" There is no verdict on other rows. {quality.doubt}"
    else:
        text += f" With 95% confidence the loss is at most {quality.bound:.2f}."
        if quality.verdict == "inconclusive":
            text += " These rows are too few to say that it is within the floor."
    if quality.rows_to_prove:
        text += f" About {quality.rows_to_prove:,} rows would prove it."
    if quality.harmed_classes:
        text += f" These classes lose far more: {', '.join(quality.harmed_classes)}."
    if agreement := quality.agreement:
        text += f" Its {agreement.metric} with the original is {agreement.value:.1f}"
        text += "." if agreement.holds else f", and a faithful copy's would be at least {agreement.least:.1f}."
    return text


def expectation(forecast: Forecast) -> list[str]:
    doubts = {
        "The floor looks out of reach": not forecast.within_floor,
        "The budgets look out of reach": not forecast.within_budgets,
    }
    return [
        f"{forecast.source} ({forecast.task}) would learn from {forecast.rows:,} rows, and be checked on up to "
        f"{forecast.checked_rows:,}. The likeliest recipe is: {forecast.recipe.name}.",
        f"Expect roughly {forecast.speedup:.1f}x the speed, and {forecast.megabytes:.3g} MB instead of "
        f"{forecast.original_megabytes:.3g}. Training finds how deep the cut can go, so both can be off by half.",
        *(f"{words} with that recipe." for words, holds in doubts.items() if holds),
        f"It would take up to {forecast.minutes:.3g} minutes and about {forecast.gigabytes:.1f} GB of memory; "
        f"{forecast.free_gigabytes:.1f} GB is free. Nothing was written.",
    ]


def comparison(model: Measured, original: Measured | None) -> list[list[str]]:
    """Lines of [what, original, model, change]; without an original, of [what, model]."""
    lines = []

    def add(what: str, before: float, after: float, digits: int, change: str) -> None:
        shown = [f"{before:,.{digits}f}", f"{after:,.{digits}f}", change]
        lines.append([what, *(shown if original else shown[1:2])])

    if quality := model.quality:
        change = f"{quality.drop:+.2f}%" if quality.unit == "percent" else f"{0.0 - quality.drop:+.2f}"
        add(quality.metric.capitalize(), quality.original, quality.compressed, 2, change)
        others = {name: it for name, it in quality.closeness.items() if not name.lower().startswith(quality.metric)}
        lines += [[name, "", f"{value:.4g}", ""] for name, value in others.items() if original]
    base = original or model
    for old, new in zip(base.speeds, model.speeds, strict=True):
        batch = f"Batch {new.batch_size}"
        add(f"{batch}, median ms", old.median_ms, new.median_ms, 2, f"{old.median_ms / new.median_ms:.1f}x")
        add(f"{batch}, 95th percentile ms", old.p95_ms, new.p95_ms, 2, f"{old.p95_ms / new.p95_ms:.1f}x")
        gain = new.rows_per_second / old.rows_per_second
        add(f"{batch}, rows a second", old.rows_per_second, new.rows_per_second, 0, f"{gain:.1f}x")
    add("File, MB", base.megabytes, model.megabytes, 1, f"{base.megabytes / model.megabytes:.1f}x")
    return lines


def timing(task: str) -> str:
    """What a timed row is."""
    if task in ("generation", "sequence-to-sequence"):
        return f"A timed row is one generated token, after up to {CACHED_TOKENS} cached ones."
    return "Times leave out tokenizing, and decoding images."


def candidate_columns(report: Report) -> list[str]:
    lost = "Percent up" if report.quality.unit == "percent" else "Points lost"
    return ["Candidate", "Verdict", lost, "95% bound", "Speed-up", "MB"]


def candidate_lines(report: Report) -> list[list[str]]:
    lines = []
    for number, item in enumerate(report.candidates, 1):
        judged = ["not checked", "", ""]
        if quality := item.quality:
            verdict = f"missed: {', '.join(quality.harmed_classes[:3])}" if quality.harmed_classes else quality.verdict
            judged = [verdict, f"{quality.drop:.2f}", f"{quality.bound:.2f}"]
        speedup = f"{report.original.speeds[0].median_ms / item.speeds[0].median_ms:.1f}x" if item.speeds else ""
        chosen = " (chosen)" if item == report.compressed else ""
        lines.append([f"{number}. {item.name}{chosen}", *judged, speedup, f"{item.megabytes:.1f}"])
    return lines
