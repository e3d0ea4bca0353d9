"""Pretraining beside ts3l's, and the time and memory of whole runs of `paring table fit`."""

import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
from commands import run_quietly
from table_cases import read
from tables import DOCS, data_folder, table, write_section

RESULTS = Path(__file__).parent / "results" / "tables" / "speed.json"
_TABLE = "optdigits"  # all numbers, so that both libraries build the very same first layer
_TURNS, _STEPS = 3, 40


def pretraining() -> dict[str, float]:
    """Rows a second in the paper's setting, in turns. ts3l runs without Lightning's overhead, batch norm or dropout."""
    import torch
    from ts3l.models import SCARF
    from ts3l.models.scarf import NTXentLoss
    from ts3l.utils.backbone_utils import MLPBackboneConfig
    from ts3l.utils.embedding_utils import IdentityEmbeddingConfig
    from ts3l.utils.scarf_utils import SCARFConfig, SCARFDataset

    from paring.tabular.corruption import Marginals
    from paring.tabular.pretraining import pretrain
    from paring.tabular.settings import PRESETS
    from paring.train.devices import working

    settings = replace(PRESETS["paper"], pretrain_steps=_STEPS)
    rows = read(_TABLE)[0].iloc[: _STEPS * settings.batch_size].astype(np.float32)
    rows, columns = (rows - rows.mean()) / (rows.std() + 1e-6), rows.shape[1]
    embedding = IdentityEmbeddingConfig(input_dim=columns)
    backbone = MLPBackboneConfig(input_dim=columns, hidden_dims=256, n_hiddens=4, use_batch_norm=False, dropout_rate=0)
    config = SCARFConfig("classification", embedding, backbone, 10, "CrossEntropyLoss", corruption_rate=0.6)
    dataset = SCARFDataset(rows, config=config, continuous_cols=list(rows.columns), category_cols=[])
    model, contrast = SCARF(embedding, backbone, 256, 10, dropout_rate=0), NTXentLoss(settings.temperature)
    model.pretraining_head = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256))
    model.set_first_phase()
    optimizer = torch.optim.Adam(model.parameters(), settings.learning_rate)

    def theirs() -> None:
        for batch in torch.utils.data.DataLoader(dataset, settings.batch_size, shuffle=True):
            optimizer.zero_grad()
            contrast(*model(*batch)).backward()
            optimizer.step()

    def ours() -> None:
        pretrain(Marginals(rows.to_numpy(), np.arange(columns), "frequency", 1), settings, np.random.default_rng(0))

    seconds = {ours: [], theirs: []}
    with working(None):  # its memory settings help both
        for _ in range(1 + _TURNS):
            for run, times in seconds.items():
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
    return {name: len(rows) / np.median(seconds[run][1:]) for name, run in (("paring", ours), ("ts3l", theirs))}


def _command(*arguments: object) -> dict[str, float]:
    costs = run_quietly(*arguments)
    return {"seconds": 60 * costs["minutes"], "gigabytes": costs["peak_gb"]}


def adult() -> dict[str, dict[str, float]]:
    rows = pd.read_csv(data_folder() / "tabular" / "adult.csv.gz").sample(frac=1, random_state=0, ignore_index=True)
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, labels in (("200 labels", 200), ("all labels", len(rows))):
            rows.assign(**{"class": rows["class"][:labels]}).to_csv(file := Path(scratch) / "adult.csv", index=False)
            results[f"Fit `adult`, {name}"] = _command(
                "table", "fit", file, "--target", "class", "-o", f"{scratch}/out"
            )
    return results


def made_up_rows(count: int) -> str:
    """A query for 40 columns of numbers, 10 of categories, and a label in every row."""
    numbers = ", ".join(f"round(random() * 100, 2) AS n{number}" for number in range(40))
    categories = ", ".join(f"'v' || floor(random() * 8)::INT AS c{number}" for number in range(10))
    label = (
        "CASE WHEN n0 * n1 / 50 + n2 + 30 * (c0 = 'v1')::INT + 40 * random() > 120 THEN 'yes' ELSE 'no' END AS label"
    )
    return f"SELECT *, {label} FROM (SELECT {numbers}, {categories} FROM range({count}))"


def million() -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        file, output = Path(scratch) / "million.csv", Path(scratch) / "out"
        duckdb.sql(made_up_rows(1_000_000)).write_csv(str(file))
        return {
            "Fit a million labelled rows of 50 columns": _command(
                "table", "fit", file, "--target", "label", "-o", output
            ),
            "Predict those rows": _command("predict", output, "--data", file),
        }


def main() -> None:
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    # Pretraining comes last: a child process starts with its parent's peak of memory.
    for part in (adult, million, pretraining):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            results[part.__name__] = part()
            RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    runs = results.get("adult", {}) | results.get("million", {})
    lines = [[name, f"{run['seconds']:.0f} s, {run['gigabytes']:.1f} GB"] for name, run in runs.items()]
    if speeds := results.get("pretraining"):
        ours, theirs = speeds["paring"], speeds["ts3l"]
        lines.append(["Pretrain, rows a second", f"{ours:,.0f}, which is {ours / theirs:.1f}x ts3l's {theirs:,.0f}"])
    write_section(DOCS / "tables-benchmarks.md", "speed", table(["Job", "Measured"], lines))


if __name__ == "__main__":
    main()
