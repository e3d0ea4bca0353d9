"""Runs `paring experts` and its rivals, and writes the tables in docs/experts-benchmarks.md.

    python benchmarks/experts.py [--threads N] [CASE ...]

With no case named, it runs whatever has no result yet. Delete a file in benchmarks/results/experts to measure it
again, and its folders in benchmarks/work to make the models again too.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from commands import DISTILBERT, HERE, SST2, run_once
from tables import DOCS, EmbeddingTable, data_folder, run_cases

WORK = HERE / "work" / "experts"


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    files: tuple[str, str]  # to learn from, and to judge on
    options: dict[str, Any]
    routers: tuple[str, ...] = ("flat",)
    most_rows: int = 1000
    prompt: dict[str, str] = field(default_factory=dict)  # for T5: its prefix, and the word for each label

    def data(self) -> list[Path]:
        files = [data_folder() / name for name in self.files]
        if not self.prompt:
            return files
        import pandas as pd

        WORK.mkdir(parents=True, exist_ok=True)
        for file in files:
            rows = pd.read_csv(file, dtype=str, keep_default_na=False)
            rows = {"text": self.prompt["prefix"] + rows.sentence, "label": rows.label.map(self.prompt)}
            pd.DataFrame(rows).to_csv(WORK / file.name, index=False)
        return [WORK / file.name for file in files]

    def __call__(self, threads: int) -> tuple[EmbeddingTable, dict[str, float]]:
        (data, judged), options = self.data(), self.options | {"threads": threads, "serve_threads": threads}
        flags = [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", str(value))]
        works = {router: WORK / f"{self.name}-{router}" for router in self.routers}
        costs = [
            run_once(work, "experts", self.model, "--data", data, "--eval", judged, "--router", router, *flags)
            for router, work in works.items()
        ]
        from expert_rivals import Comparison

        comparison = Comparison(self.model, data, judged, options, self.most_rows)
        return comparison.table({name: it / "output" for name, it in works.items()}, 60 * costs[0]["minutes"]), costs[0]


CASES = [
    Case(
        "distilbert",
        DISTILBERT,
        SST2,
        {"active": 0.25, "refine": "0s", "batch_size": 32, "time": "2m"},
        ("flat", "tree", "chain"),
    ),
    Case("distilbert-refined", DISTILBERT, SST2, {"active": 0.25, "batch_size": 32, "time": "4m"}),
    Case(
        "t5",
        "google-t5/t5-small",
        SST2,
        {"active": 0.2, "refine": "0s", "metric": "exact-match", "time": "5m"},
        prompt={"prefix": "sst2 sentence: ", "0": "negative", "1": "positive"},
    ),
    Case(
        "vit",
        "google/vit-base-patch16-224",
        ("images/photos/calibration.csv", "images/photos/eval.csv"),
        {"active": 0.5, "time": "11m"},
    ),
    Case(
        "smollm2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        ("lm/wikitext2/train_head.txt.gz", "lm/wikitext2/valid.txt.gz"),
        {"active": 0.5, "time": "12m"},
        most_rows=16,
    ),
]

if __name__ == "__main__":
    run_cases({case.name: case for case in CASES}, HERE / "results" / "experts", DOCS / "experts-benchmarks.md")
