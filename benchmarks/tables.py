"""What all benchmarks share: the data folder, and Markdown tables between markers in the docs."""

import os
import sys
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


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
