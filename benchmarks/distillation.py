"""Runs `paring distill`, `paring compress` and their rivals, and writes the tables in docs/distillation-benchmarks.md.

    python benchmarks/distillation.py [--threads N] [CASE ...]

With no case named, it runs whatever has no result yet. Delete a file in benchmarks/results/distillation to measure
it again, and its folder in benchmarks/work to make the model again too.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

from commands import HERE, run_once
from tables import DOCS, EmbeddingTable, data_folder, run_cases

NER = "dslim/bert-base-NER"
TIMING_SECONDS = 16


def _threads(threads: int) -> list[str]:
    return ["--threads", str(threads), "--serve-threads", str(threads)]


def _side_by_side(runners: dict[str, Any], predictor: Any, rows: Any, score: Callable[[Any], dict]) -> EmbeddingTable:
    from paring.serve.encoders import run_rows
    from paring.serve.timing import time_serving

    models = {name: model for name, (model, _) in runners.items()}
    scores = {
        name: score(run_rows(predictor.task.digesting(it), predictor.encoder, rows)) for name, it in models.items()
    }
    return {
        name: scores[name]
        | {"Batch 1, ms": one.mean_ms, "Batch 32, rows/s": many.rows_per_second, "MB": runners[name][1]}
        for name, (one, many) in time_serving(models, predictor.encoder, rows, [1, 32], TIMING_SECONDS).items()
    }


def _on_cifar(output: Path, threads: int, rivals: Callable[[Path, list], dict[str, Any]]) -> EmbeddingTable:
    import paring  # before the rivals, as it turns the runtime's telemetry off

    # isort: split
    from rivals import onnx_runner
    from teachers import cifar_file, cifar_teacher

    from paring.backends.onnx.backend import OnnxBackend
    from paring.data.rows import read_rows
    from paring.passes.original import export_original
    from paring.sources.opening import open_source

    predictor = paring.load(output, threads=1)
    rows, train = (read_rows(cifar_file(part), images=True) for part in ("test", "train"))
    with tempfile.TemporaryDirectory() as scratch:
        file = export_original(
            OnnxBackend(), open_source(cifar_teacher(), None), predictor.task, predictor.encoder, train, Path(scratch)
        ).file
        runners = rivals(file, [predictor.encoder(train).feed([row]) for row in range(300)])
        runners["Paring"] = onnx_runner(output / "model.onnx", threads)
        return _side_by_side(
            runners, predictor, rows, lambda it: {"Accuracy": 100 * (it.argmax(1) == rows.labels).mean()}
        )


def _run_on_cifar(name: str, command: str, *options: str) -> tuple[Path, dict[str, float]]:
    from teachers import cifar_file, cifar_teacher

    files = ["--data", cifar_file("train"), "--eval", cifar_file("dev")]
    return HERE / "work" / name / "output", run_once(HERE / "work" / name, command, cifar_teacher(), *files, *options)


def cifar_compress(threads: int) -> tuple[EmbeddingTable, dict[str, float]]:
    output, costs = _run_on_cifar(
        "cifar-compress", "compress", "--max-drop", "1.5", "--time", "30m", *_threads(threads)
    )

    def rivals(file: Path, calibration: list) -> dict[str, Any]:
        from rivals import static_rivals

        return static_rivals(file, calibration, threads)

    return _on_cifar(output, threads, rivals), costs


def cifar_torch_pruning(threads: int) -> tuple[EmbeddingTable, dict[str, float]]:
    output, costs = _run_on_cifar("cifar-distill", "distill", "--speedup", "4", "--time", "5m", *_threads(threads))

    def rivals(file: Path, _: list) -> dict[str, Any]:
        from pruning_rivals import torch_pruned
        from rivals import onnx_runner
        from teachers import cifar_teacher

        rival = output.with_name("rival.onnx")
        if not rival.exists():
            torch_pruned(cifar_teacher(), output / "model.onnx", 60 * costs["minutes"], threads, rival)
        return {"ORT float": onnx_runner(file, threads), "Torch-Pruning, fine-tuned": onnx_runner(rival, threads)}

    return _on_cifar(output, threads, rivals), costs


def _on_fashion(threads: int, **options: Any) -> tuple[Any, dict[str, float]]:
    from teachers import fashion, fashion_teacher

    import paring

    data, start = (fashion("train"), fashion("test")), time.monotonic()
    result = paring.distill(fashion_teacher(), *data, threads=threads, serve_threads=threads, **options)
    report = result.report
    return result, {
        "Accuracy": report.quality.compressed,
        "Points lost": report.quality.drop,
        "Thousand parameters": sum(int(it.count_nonzero()) for it in result.model.state_dict().values()) / 1e3,
        "Times smaller": report.original.megabytes / report.compressed.megabytes,
        "Speed-up, batch 1": report.speedup,
        "Minutes": (time.monotonic() - start) / 60,
    }


def fashion_attention(threads: int) -> tuple[EmbeddingTable, dict[str, float]]:
    return {
        "`--student attention --keep 0.095`": _on_fashion(threads, student="attention", keep=0.095, time="12m")[1]
    }, {}


def fashion_sparse(threads: int) -> tuple[EmbeddingTable, dict[str, float]]:
    from pruning_rivals import with_fixed_mask

    def run() -> dict[str, float]:
        return _on_fashion(threads, sparsity=0.9, time="70s")[1]

    return {"`--sparsity 0.9`": run()} | with_fixed_mask(run), {}


def fashion_one_pass(threads: int) -> tuple[EmbeddingTable, dict[str, float]]:
    import torch
    from teachers import convolutional

    torch.manual_seed(0)
    student = convolutional(16, 128)
    lines = {"One pass": _on_fashion(threads, student=student, keep=0.02, time="60s")[1]}
    result, lines["Distil"] = _on_fashion(threads, student=student, time="60s")
    with patch("paring.pruning.budget_guide._REACHED_AT", 1e-9):  # all cuts come before the training
        lines["Then prune, and retrain"] = _on_fashion(threads, student=result.model, keep=0.02, time="60s")[1]
    return lines, {}


def parts(threads: int) -> tuple[EmbeddingTable, dict[str, float]]:
    from distillation_parts import VARIANTS, Trials
    from teachers import cifar_file, cifar_teacher

    from paring.options import DistillOptions

    options = DistillOptions(keep=0.15, time="60s", alpha=0, threads=threads, serve_threads=threads)
    trials = Trials(cifar_teacher(), cifar_file("train"), cifar_file("dev"), options)
    return {name: trials.run(*variant) for name, variant in VARIANTS.items()}, {}


def _sentences(name: str, file: Path) -> Path:
    import gzip

    text = gzip.decompress((data_folder() / "lm/wikitext2" / name).read_bytes()).decode()
    found = (it.strip() for line in text.splitlines() if not line.startswith(" =") for it in line.split(" . "))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{it.removesuffix(' .')} .\n" for it in found if len(it.split()) > 4))
    return file


def ner(threads: int) -> tuple[EmbeddingTable, dict[str, float]]:
    work = HERE / "work" / "ner"
    data, judged = (_sentences(f"{name}.txt.gz", work / f"{name}.txt") for name in ("train_head", "test"))
    costs = run_once(work, "compress", NER, "--data", data, "--max-drop", "8", "--time", "16m", *_threads(threads))
    import numpy as np

    import paring  # before the rivals, as it turns the runtime's telemetry off

    # isort: split
    from rivals import INT8_RIVAL, dynamic_int8, onnx_runner

    from paring.backends.onnx.backend import OnnxBackend
    from paring.data.rows import read_rows
    from paring.passes.original import export_original
    from paring.serve.encoders import run_rows
    from paring.sources.opening import open_source

    predictor, rows = paring.load(work / "output", threads=1), read_rows(judged)
    task, rows = predictor.task, rows.take(np.random.default_rng(0).permutation(len(rows))[:1000])
    with tempfile.TemporaryDirectory() as scratch:
        file = export_original(OnnxBackend(), open_source(NER, None), task, predictor.encoder, rows, Path(scratch)).file
        wanted = run_rows(task.digesting(onnx_runner(file, threads)[0]), predictor.encoder, rows)
        runners = {
            INT8_RIVAL: dynamic_int8(file, "reduced", threads, per_channel=True, reduce_range=True),
            "Paring": onnx_runner(work / "output/model.onnx", threads),
        }

        def score(outputs: Any) -> dict[str, float]:
            return {
                "Entity F1 against the original": 100 * task.agreement().scorer(outputs, wanted)(np.arange(len(rows)))
            }

        return _side_by_side(runners, predictor, rows, score), costs


CASES = {
    case.__name__.replace("_", "-"): case
    for case in (cifar_compress, cifar_torch_pruning, fashion_attention, fashion_sparse, fashion_one_pass, ner, parts)
}


if __name__ == "__main__":
    run_cases(CASES, HERE / "results" / "distillation", DOCS / "distillation-benchmarks.md")
