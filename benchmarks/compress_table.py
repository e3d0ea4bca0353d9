"""The results of the main benchmark, as the table in docs/benchmarks.md."""

from statistics import fmean
from typing import Any

from compress_cases import CASES
from tables import DOCS, table, write_section

Results = dict[str, dict[str, Any]]
COLUMNS = [
    *("Case", "Minutes", "Points lost", "Lost by int8", "Speed-up, batch 1", "Batch 32"),
    *("Mean ms", "95th percentile", "Float's 95th", "MB", "Peak GB"),
]


def write_table(results: Results) -> None:
    figures = {name: _figures(result) for name, result in results.items()}
    seeds = [own for name, own in figures.items() if "seed" in name]
    lines = []
    if seeds:
        case = CASES["sst2-seed0"]
        title = f"{case.title}, mean of {len(seeds)} seeds" if len(seeds) > 1 else case.title
        lines.append(_line(title, case.minutes, [fmean(column) for column in zip(*seeds, strict=True)]))
    if len(seeds) > 1:
        worst = [(min if index in (2, 3) else max)(column) for index, column in enumerate(zip(*seeds, strict=True))]
        lines.append(_line("The worst seed in each column", case.minutes, worst))
    lines += [_line(CASES[name].title, CASES[name].minutes, own) for name, own in figures.items() if "seed" not in name]
    machines = " or ".join(sorted({result["machine"] for result in results.values()}))
    write_section(DOCS / "benchmarks.md", "table", f"{table(COLUMNS, lines)}\n\nMeasured on {machines}.")


def _figures(result: dict[str, Any]) -> list[float]:
    original, int8, ours = (result["models"][name] for name in ("float", "int8", "paring"))
    speedups = [
        min(one["mean_ms"], other["mean_ms"]) / own["mean_ms"]
        for one, other, own in zip(original["speeds"], int8["speeds"], ours["speeds"], strict=True)
    ]
    losses = [original["score"] - model["score"] for model in (ours, int8)]
    times = ours["speeds"][0]["mean_ms"], ours["speeds"][0]["p95_ms"], original["speeds"][0]["p95_ms"]
    return [*losses, *speedups, *times, ours["megabytes"], result["peak_gb"]]


def _line(title: str, minutes: float, figures: list[float]) -> list[str]:
    forms = ["{:.2f}", "{:.2f}", "{:.1f}x", "{:.1f}x", "{:.2f}", "{:.1f}", "{:.1f}", "{:.0f}", "{:.1f}"]
    return [title, f"{minutes:g}", *(form.format(figure) for form, figure in zip(forms, figures, strict=True))]
