"""Sparse momentum at three strengths, in equal time, on the rows that are for choosing settings.

python benchmarks/regrowth.py
"""

import json

from commands import HERE
from compress_cases import CASES, files_of
from distillation_parts import Trials
from tables import DOCS, table, write_section

from paring.options import DistillOptions
from paring.pruning.shaping import ExchangeConfig

FRACTIONS = (0.0, 0.03, 0.3)
RUNS = {"banking77": DistillOptions(keep=0.1, time="50s"), "cifar10": DistillOptions(keep=0.04, time="60s")}
RESULTS = HERE / "results" / "regrowth.json"


def main() -> None:
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name, options in RUNS.items():
        if name not in results:
            files = files_of(CASES[name])
            trials = Trials(files.model, files.data, files.test, options)
            settings = ({"paring.pruning.shaping.CONFIG": ExchangeConfig(fraction)} for fraction in FRACTIONS)
            results[name] = [trials.run(patches, {}) for patches in settings]
            RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    lines = [
        [
            f"{CASES[name].title}, `--keep {RUNS[name].keep}`",
            f"{fraction:g}",
            *(f"{value:.3g}" for value in run.values()),
        ]
        for name, runs in results.items()
        for fraction, run in zip(FRACTIONS, runs, strict=True)
    ]
    columns = ["Case", "First fraction", *results["banking77"][0]]
    write_section(DOCS / "distillation-benchmarks.md", "regrowth", table(columns, lines))


if __name__ == "__main__":
    main()
