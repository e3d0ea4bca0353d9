"""Runs `paring quantize` and its rivals, and writes the tables in docs/quantization-benchmarks.md.

    python benchmarks/quantization.py [CASE | images | language ...]

With nothing named, it runs whatever has no result yet. Delete a file in benchmarks/results/quantization to
measure it again, and a case's folder in benchmarks/work to quantize it again too. `language` needs
llama.cpp's programs on the PATH.
"""

import json
import sys
from dataclasses import dataclass
from typing import Any

from commands import DISTILBERT, HERE, PHOTOS, RESNET, SMOLLM, SST2, WIKITEXT, run_once
from tables import data_folder

ONE_CORE = "--threads 1 --serve-threads 1"
RESULTS = HERE / "results" / "quantization"


@dataclass(frozen=True)
class Case:
    model: str
    files: tuple[str, str]
    options: str


CASES = {
    "resnet18-w8a8": Case(RESNET, PHOTOS, "--weight-bits 8 --time 2m"),
    "resnet18-w4a8": Case(RESNET, PHOTOS, "--weight-bits 4 --time 570s"),
    **{f"resnet18-w{bits}a8": Case(RESNET, PHOTOS, f"--weight-bits {bits} --time 4m {ONE_CORE}") for bits in (3, 2)},
    "resnet18-w4a4": Case(RESNET, PHOTOS, "--weight-bits 4 --activation-bits 4 --time 6m"),
    "distilbert-w4a8": Case(DISTILBERT, SST2, "--weight-bits 4 --time 3m"),
    "distilbert-w2a8": Case(DISTILBERT, SST2, f"--weight-bits 2 --time 18m {ONE_CORE}"),
    "smollm2-w4": Case(SMOLLM, WIKITEXT, "--weight-bits 4 --time 11m"),
    "smollm2-w3": Case(SMOLLM, WIKITEXT, "--weight-bits 3 --time 11m"),
    "resnet50-5bits-a-weight": Case("microsoft/resnet-50", PHOTOS, "--size 16 --time 90s"),
    "vit-w4a8": Case("google/vit-base-patch16-224", PHOTOS, "--time 2m"),
    "distilgpt2-w4": Case("distilbert/distilgpt2", WIKITEXT, "--time 2m"),
}


def quantize(name: str) -> dict[str, Any]:
    case, data, work = CASES[name], data_folder(), HERE / "work" / name
    files = ["--data", data / case.files[0], "--eval", data / case.files[1]]
    costs = run_once(work, "quantize", case.model, *files, *case.options.split())
    report = json.loads((work / "output/paring.json").read_text())["report"]
    return costs | {
        "options": case.options,
        "calibrated": report["candidates"][0]["quality"],
        "retrained": report["candidates"][-1]["quality"] if report["candidates"][1:] else None,
        "final": report["quality"],
        "speedup": report["speedup"],
        "megabytes": report["compressed"]["megabytes"],
    }


def measure(name: str) -> dict[str, Any]:
    if name == "images":
        from image_rivals import compare

        return compare(RESNET, HERE / "work/resnet18-w8a8/output", *(data_folder() / file for file in PHOTOS))
    if name == "language":
        from language_rivals import compare

        return compare(SMOLLM, {bits: HERE / f"work/smollm2-w{bits}/output" for bits in (4, 3)}, HERE / "work/llama")
    return quantize(name)


def main(names: list[str]) -> None:
    known = [*CASES, "images", "language"]
    if unknown := set(names) - set(known):
        sys.exit(f"Unknown case {', '.join(unknown)}; the cases are {', '.join(known)}.")
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in names or known:
        if not (file := RESULTS / f"{name}.json").exists():
            file.write_text(json.dumps(measure(name), indent=1) + "\n")
    from quantization_tables import write_tables

    write_tables({name: json.loads(file.read_text()) for name in known if (file := RESULTS / f"{name}.json").exists()})


if __name__ == "__main__":
    main(sys.argv[1:])
