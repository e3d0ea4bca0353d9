"""What all benchmarks share: the data folder, and Markdown tables between markers in the docs."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"
Table = dict[str, dict[str, float]]  # by line, then by column


def data_folder() -> Path:
    if "PARING_DATA" not in os.environ:
        sys.exit("Set PARING_DATA to the folder that the benchmarks' page in docs describes.")
    return Path(os.environ["PARING_DATA"])


def table(columns: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [columns, ["---"] * len(columns), *lines])


def write_section(page: Path, name: str, content: str) -> None:
    start, end = f"<!-- {name} start -->", f"<!-- {name} end -->"
    text = page.read_text()
    page.write_text(f"{text[: text.index(start)]}{start}\n{content}\n{text[text.index(end) :]}")
    print(content)


def _laid_out(result: dict[str, Any]) -> str:
    columns = list(dict.fromkeys(key for line in result["lines"].values() for key in line))
    lines = [[name, *(_cell(it.get(key)) for key in columns)] for name, it in result["lines"].items()]
    note = f"On {result['threads']} core{'s' * (result['threads'] > 1)}."
    if costs := result["costs"]:
        note += f" Paring's run took {costs['minutes']:.1f} minutes and {costs['peak_gb']:.1f} GB."
    return f"{table(['', *columns], lines)}\n\n{note}"


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:,.{3 if abs(value) < 1 else 2 if value < 100 else 0}f}"


def run_cases(cases: dict[str, Callable[[int], tuple[Table, dict[str, float]]]], results: Path, page: Path) -> None:
    """Those on the command line, or all that have no result yet. Each gives its table, and what Paring's run cost."""
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", help=", ".join(cases))
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    results.mkdir(parents=True, exist_ok=True)
    for name in arguments.cases or cases:
        if not (file := results / f"{name}.json").exists():
            lines, costs = cases[name](arguments.threads)
            file.write_text(json.dumps({"threads": arguments.threads, "costs": costs, "lines": lines}, indent=1) + "\n")
        write_section(page, name, _laid_out(json.loads(file.read_text())))
