"""The time and memory of every command and Python entry point. It writes docs/interface-benchmarks.md.

python benchmarks/interfaces.py [CASE ...]    # `throughput` needs the outputs of run.py
"""

import gzip
import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from commands import BANKING77, HERE, PHOTOS, SST2, run_python, run_quietly
from tables import DOCS, Table, data_folder, run_cases

WORK, COMPRESSED = HERE / "work" / "interfaces", HERE / "work" / "compress"
MODEL, TIME = "intfloat/e5-small-v2", "50s"
ROWS = {"small": 1000, "large": 100_000}
TRIALS = {"small": 20, "large": 1000}
_STARTS, _LABELS = 9, 200
_TEXTS = "pandas.read_csv('{texts}').text.tolist()"
_ROWS = "(rows := pandas.read_csv('{table}')).drop(columns='label')"
_OBJECTIVE = "lambda trial: trial.suggest_float('x', 0, 1)"
# Each job as a command, and in Python.
MAKING = {
    name: (
        f"{name} {MODEL} --data {{texts}} --time {TIME} -o {{out}}-{name}",
        f"paring.{function}('{MODEL}', {_TEXTS}, time='{TIME}').save('{{out}}-python')",
    )
    for name, function in {**{it: it for it in ("compress", "distill", "quantize")}, "experts": "to_experts"}.items()
}
OTHERS = {
    "compress --dry-run": (f"compress {MODEL} --data {{texts}} --dry-run -o {{out}}-none", None),
    "predict": ("predict {model} --data {texts}", f"paring.load('{{model}}').predict({_TEXTS})"),
    "evaluate": ("evaluate {model} --data {texts}", f"paring.evaluate('{{model}}', {_TEXTS})"),
    "load_torch": (None, "paring.load_torch('{model}')"),
    "profile": ("profile -o {out}.json", "paring.profile()"),
    "table fit": (
        "table fit {table} --target label -o {out}-table",
        f"paring.ScarfClassifier().fit({_ROWS}, rows.label).save('{{out}}-python')",
    ),
    "table pretrain": (
        "table pretrain {table} --ignore label -o {out}-encoder",
        f"paring.ScarfEncoder().fit({_ROWS}).save('{{out}}-python')",
    ),
    "table embed": (
        "table embed {out}-encoder --data {table}",
        f"paring.ScarfEncoder.load('{{out}}-encoder').transform({_ROWS})",
    ),
    "tune": (
        "tune --space {space} --min-gain 0 --max-trials {trials} -o {out}-study -- echo {{x}}",
        f"paring.tune({_OBJECTIVE}, {{trials}}, min_gain=0)",
    ),
    "Stopper": (
        None,
        "import optuna; optuna.logging.set_verbosity(30); optuna.create_study(sampler=optuna.samplers.RandomSampler())"
        f".optimize({_OBJECTIVE}, {{trials}}, callbacks=[paring.Stopper(max_trials={{trials}}, min_gain=0)])",
    ),
}


def _elsewhere(call: str) -> str:
    """In a process of its own, or later runs would inherit its peak of memory."""
    return subprocess.check_output([sys.executable, "-c", f"import interfaces; interfaces.{call}"], cwd=HERE, text=True)


def write_inputs() -> None:
    import duckdb
    import pandas as pd
    from table_speed import made_up_rows

    data = data_folder()
    wiki = " ".join(gzip.decompress(it.read_bytes()).decode() for it in sorted((data / "lm/wikitext2").glob("*.gz")))
    others = [pd.read_csv(data / name).iloc[:, 0] for name in (SST2[0], *BANKING77)]
    texts = pd.concat([pd.Series(re.split(r"(?<= \.) |\n", wiki)), *others]).str.strip().drop_duplicates()
    WORK.mkdir(parents=True, exist_ok=True)
    for size, count in ROWS.items():
        texts.sample(count, random_state=0).to_frame("text").to_csv(WORK / f"{size}-texts.csv", index=False)
        rows = duckdb.sql(made_up_rows(count)).df()
        rows.assign(label=rows.label[:_LABELS]).to_csv(WORK / f"{size}-table.csv", index=False)
    duckdb.sql(made_up_rows(5 * ROWS["large"])).write_csv(str(WORK / "many-rows.csv"))
    duckdb.read_csv(str(WORK / "many-rows.csv")).write_parquet(str(WORK / "many-rows.parquet"))
    photos = pd.read_csv(data / PHOTOS[0]).iloc[:, 0].map((data / PHOTOS[0]).parent.joinpath)
    pd.concat([photos] * 20).to_csv(WORK / "photos.csv", index=False)
    (WORK / "space.toml").write_text("x = { low = 0.0, high = 1.0 }")


def _timed(jobs: dict[str, tuple[str | None, str | None]]) -> tuple[Table, dict[str, float]]:
    if not (WORK / "space.toml").exists():
        _elsewhere("write_inputs()")
    lines: Table = {}
    for size in ROWS:
        places = {"texts": WORK / f"{size}-texts.csv", "table": WORK / f"{size}-table.csv", "out": WORK / size}
        places |= {"model": WORK / "large-compress", "space": WORK / "space.toml", "trials": TRIALS[size]}
        shutil.rmtree(WORK / f"{size}-study", ignore_errors=True)
        for name, (command, code) in jobs.items():
            for interface, text in {"command": command, "Python": code}.items():
                if text and (size == "small" or re.search("{(texts|table|trials)}", text)):
                    if interface == "command":
                        costs = run_quietly(*(word.format(**places) for word in text.split()))
                    else:
                        costs = run_python("-c", f"import pandas, paring; {text.format(**places)}")
                    figures = {f"{size.title()}, s": 60 * costs["minutes"], f"{size.title()}, GB": costs["peak_gb"]}
                    lines.setdefault(f"`{name}`, {interface}", {}).update(figures)
    return lines, {}


def starting(threads: int) -> tuple[Table, dict[str, float]]:
    starts = {
        "`import paring`": lambda: run_python("-c", "import paring"),
        "`paring --help`": lambda: run_quietly("--help"),
        "`paring compress --help`": lambda: run_quietly("compress", "--help"),
    }
    times = {name: statistics.median(60 * run()["minutes"] for _ in range(_STARTS)) for name, run in starts.items()}
    return {name: {"Seconds": seconds} for name, seconds in times.items()}, {}


def bare(folder: str, file: str) -> None:
    """Prints the rows, and the seconds that the runtime takes on their batches, once those are ready."""
    import paring
    from paring.data.header import FileOptions
    from paring.data.parts import read_parts
    from paring.serve.encoding import SERVING_TOKENS
    from paring.serve.images import ImageEncoder
    from paring.serve.tables import TableEncoder

    model, rows, seconds = paring.load(folder), 0, 0.0
    if isinstance(model.encoder, TableEncoder):
        groups = ([feed] for feed in model.encoder.feeds(Path(file)))
    else:
        images = isinstance(model.encoder, ImageEncoder)
        parts = (part.rows for part in read_parts(Path(file), FileOptions(), images=images))
        size = 256 if images else 4096
        encoded = (model.encoder(it.take(slice(at, at + size))) for it in parts for at in range(0, len(it), size))
        groups = (list(map(it.feed, it.by_length(SERVING_TOKENS))) for it in encoded)
    for feeds in groups:
        start = time.perf_counter()
        rows += sum(len(model.session(feed)) for feed in feeds)
        seconds += time.perf_counter() - start
    print(json.dumps([rows, seconds]))


def throughput(threads: int) -> tuple[Table, dict[str, float]]:
    cases = {
        "DistilBERT, classes": (COMPRESSED / "sst2-short/output", WORK / "large-texts.csv"),
        "e5-small-v2, embeddings": (WORK / "large-compress", WORK / "large-texts.csv"),
        "ResNet-18, JPEG files": (COMPRESSED / "cifar10/output", WORK / "photos.csv"),
        "A table model, CSV": (WORK / "large-table", WORK / "many-rows.csv"),
        "A table model, Parquet": (WORK / "large-table", WORK / "many-rows.parquet"),
    }
    lines = {}
    for name, (folder, file) in cases.items():
        rows, alone = json.loads(_elsewhere(f"bare({str(folder)!r}, {str(file)!r})"))
        costs = run_quietly("predict", folder, "--data", file)
        whole = 60 * costs["minutes"]
        lines[name] = {"Rows": rows, "Runtime alone, rows/s": rows / alone, "`predict`, rows/s": rows / whole}
        lines[name] |= {"Share": alone / whole, "GB": costs["peak_gb"]}
    return lines, {}


if __name__ == "__main__":
    cases = {"starting": starting, "making": lambda _: _timed(MAKING), "others": lambda _: _timed(OTHERS)}
    run_cases(cases | {"throughput": throughput}, HERE / "results" / "interfaces", DOCS / "interface-benchmarks.md")
