"""The results of compressing, as the tables of docs/benchmarks.md."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tables import DOCS, table, write_section

Results = dict[str, dict[str, Any]]


def write_tables(results: Results) -> None:
    # Seeds of one case share their rivals, so only the first shows them.
    first = {name: result for name, result in results.items() if "seed" not in name or name.endswith("seed0")}
    machines = " or ".join(sorted({result["machine"] for result in results.values()}))
    parts = [f"Measured on {machines}.", _summary(results), *(_rivals(*item) for item in first.items())]
    write_section(DOCS / "benchmarks.md", "tables", "\n\n".join(parts))


def _summary(results: Results) -> str:
    figures = {}
    for name, result in results.items():
        ours, rival, original = (result["models"][key] for key in ("Paring", result["rival"], "ORT float"))
        gains = [
            theirs["median_ms"] / own["median_ms"]
            for other in (rival, original)
            for own, theirs in zip(ours["speeds"], other["speeds"], strict=True)
        ]
        costs = ours["megabytes"], result["minutes"], result["peak_gb"]
        figures[name] = [original["score"] - ours["score"], *gains, *costs]
    lines = [_line(f"`{name}`", results[name]["verdict"], numbers) for name, numbers in figures.items()]
    seeds = [numbers for name, numbers in figures.items() if "seed" in name]
    if len(seeds) > 1:
        lines.append(_line(f"**Mean of {len(seeds)} seeds**", "", np.mean(seeds, 0)))
    gains = [f"Against {other}, batch {size}" for other in ("int8", "float") for size in (1, 32)]
    return table(["Case", "Points lost", "Verdict", *gains, "MB", "Minutes", "Peak GB"], lines)


def _line(name: str, verdict: str, figures: Sequence[float]) -> list[str]:
    lost, gains, costs = figures[0], figures[1:5], figures[5:]
    return [name, f"{lost:.2f}", verdict, *(f"{gain:.1f}x" for gain in gains), *(f"{cost:.1f}" for cost in costs)]


def _rivals(name: str, result: dict[str, Any]) -> str:
    lines = [
        [
            tool,
            f"{model['score']:.2f}",
            f"{model['speeds'][0]['median_ms']:.2f}",
            f"{model['speeds'][1]['rows_per_second']:,.0f}",
            f"{model['megabytes']:.1f}",
        ]
        for tool, model in result["models"].items()
    ]
    columns = ["", result["metric"].capitalize(), "Batch 1, ms", "Batch 32, rows/s", "MB"]
    return f"### `{name}`\n\n{table(columns, lines)}"
