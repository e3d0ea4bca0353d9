"""`compress` beside each single method and plain int8, in the same time. It writes docs/planner-benchmarks.md.

python benchmarks/planner.py [CASE ...]
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from commands import BANKING77, DISTILBERT, HERE, MINILM, PHOTOS, RESNET, SMOLLM, SST2, WIKITEXT, run_once
from tables import DOCS, Table, data_folder, run_cases

WORK = HERE / "work" / "planner"
_JUDGING_SECONDS, _TIMING_SECONDS = 15, 12
_LATENCY_SHARE, _FRESH_TIMINGS = 0.6, 5


def _shared(names: tuple[str, str]) -> list[Path]:
    return [data_folder() / name for name in names]


def _queries() -> list[Path]:
    """Each question with three sentences of its paragraph. The two files share no article."""
    import pandas as pd

    rows = pd.read_json(data_folder() / "text/squad/xquad_en.jsonl.gz", lines=True)
    rows = rows.assign(passage=rows.context.str.split(r"(?<=[.?!]) (?=[A-Z])", regex=True)).explode("passage")
    pairs = rows.sample(frac=1, random_state=0).groupby("id").head(3).rename(columns={"question": "query"})
    judged = pairs.title.isin(sorted(set(pairs.title))[::4])
    WORK.mkdir(parents=True, exist_ok=True)
    for name, chosen in (("queries.csv", ~judged), ("other-queries.csv", judged)):
        pairs.loc[chosen, ["query", "passage"]].to_csv(WORK / name, index=False)
    return [WORK / "queries.csv", WORK / "other-queries.csv"]


@dataclass(frozen=True)
class Case:
    model: str
    files: Callable[[], list[Path]]
    minutes: float
    methods: tuple[str, ...] = ("compress", "quantize", "distill")

    def arguments(self, threads: int) -> list[str]:
        data, evaluation = map(str, self.files())
        cores = ["--threads", str(threads), "--serve-threads", str(threads)]
        return [self.model, "--data", data, "--eval", evaluation, "--time", f"{self.minutes}m", *cores]


CASES = {
    "distilbert": Case(DISTILBERT, partial(_shared, SST2), 3),
    "minilm": Case(MINILM, partial(_shared, BANKING77), 2),
    "cross-encoder": Case("cross-encoder/ms-marco-MiniLM-L6-v2", _queries, 2),
    "resnet18": Case(RESNET, partial(_shared, PHOTOS), 2),
    "smollm2": Case(SMOLLM, partial(_shared, WIKITEXT), 5, ("compress", "quantize")),
}


def compare(name: str, threads: int) -> tuple[Table, dict[str, float]]:
    case = CASES[name]
    costs = {it: run_once(WORK / name / it, it, *case.arguments(threads)) for it in case.methods}
    # In a process of its own, or the next case's runs would inherit its peak of memory.
    code = f"import planner; planner.measure({name!r}, {threads})"
    subprocess.run([sys.executable, "-c", code], cwd=HERE, check=True)
    lines = json.loads((WORK / name / "measured.json").read_text())
    for method, cost in costs.items():
        lines[f"`{method}`"]["Share of `--time`"] = cost["minutes"] / case.minutes
    return lines, costs["compress"]


def measure(name: str, threads: int) -> None:
    import paring  # noqa: F401  (before the rivals, as it turns the runtime's telemetry off)

    # isort: split
    from rivals import dynamic_int8, onnx_runner, static_int8

    from paring.evaluation.verdict import Judge
    from paring.options import Options
    from paring.pipeline.job import prepare
    from paring.pipeline.original import export_original
    from paring.runtime.encoders import run_rows, run_within
    from paring.runtime.timing import serving_feeds, time_in_turns

    case = CASES[name]
    job = prepare(case.model, *case.files(), Options(), None, None)
    with tempfile.TemporaryDirectory() as scratch:
        file = export_original(job.source, job.task, job.encoder, job.train, Path(scratch)).file
        runners = {"ORT float": onnx_runner(file, threads)}
        runners["ORT int8"] = (
            static_int8(file, serving_feeds(job.encoder, job.train, 4), threads)
            if job.train.is_images
            else dynamic_int8(file, "reduced", threads, per_channel=True, reduce_range=True)
        )
    runners |= {f"`{it}`": onnx_runner(WORK / name / it / "output/model.onnx", threads) for it in case.methods}
    models = {label: model for label, (model, _) in runners.items()}
    original = run_within(job.task.digesting(models["ORT float"]), job.encoder, job.test, _JUDGING_SECONDS)
    used = slice(len(original))
    judge = Judge(job.task, job.metric, job.floor, original, None if job.labels is None else job.labels[used])
    speeds = time_in_turns(models, serving_feeds(job.encoder, job.test, 1), _TIMING_SECONDS)
    lost = f"Lost, {job.metric.name} (floor {job.floor:g}, {len(original):,} rows)"
    lines = {
        label: {
            lost: judge.drop(run_rows(job.task.digesting(model), job.encoder, job.test.take(used))),
            "Batch 1, ms": speeds[label].median_ms,
            "Against int8": speeds["ORT int8"].median_ms / speeds[label].median_ms,
            "MB": megabytes,
        }
        for label, (model, megabytes) in runners.items()
    }
    (WORK / name / "measured.json").write_text(json.dumps(lines))


def latency(threads: int) -> tuple[Table, dict[str, float]]:
    """A budget that takes pruning, and the result's time in fresh processes."""
    case, work = CASES["minilm"], WORK / "latency"
    int8 = json.loads((WORK / "minilm/measured.json").read_text())["ORT int8"]["Batch 1, ms"]
    budget = round(_LATENCY_SHARE * int8, 2)
    costs = run_once(work, "compress", *case.arguments(threads), "--latency", str(budget))
    evaluate = [sys.executable, "-m", "paring.cli", "evaluate", work / "output", "--data", case.files()[1], "--json"]
    models = {"In the report": json.loads((work / "output/paring.json").read_text())["report"]["compressed"]} | {
        f"Afresh, run {run}": json.loads(subprocess.check_output([*evaluate, f"--serve-threads={threads}"]))["model"]
        for run in range(1, 1 + _FRESH_TIMINGS)
    }
    times = {label: model["speeds"][0]["median_ms"] for label, model in models.items()}
    return {it: {"Batch 1, ms": ms, f"Share of `--latency {budget}`": ms / budget} for it, ms in times.items()}, costs


if __name__ == "__main__":
    cases = {name: partial(compare, name) for name in CASES} | {"latency": latency}
    run_cases(cases, HERE / "results" / "planner", DOCS / "planner-benchmarks.md")
