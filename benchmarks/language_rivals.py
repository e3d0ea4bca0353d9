"""A language model's files beside llama.cpp's: perplexity on three kinds of text, and the time for a token."""

import gzip
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import llama_cpp
import numpy as np
import pandas as pd
import torch
from tables import data_folder

import paring
from paring.backends.onnx.backend import OnnxBackend
from paring.data.rows import text_rows
from paring.passes.original import export_original
from paring.serve.session import Session, file_megabytes
from paring.serve.timing import serving_feeds, time_in_turns
from paring.sources.opening import open_source

LENGTH = 512
KINDS = ("Q4_0", "IQ4_NL")
TIMING_SECONDS = 6


def _text(name: str) -> str:
    return gzip.decompress((data_folder() / "lm/wikitext2" / name).read_bytes()).decode()


def _passages(tokenizer: Any) -> dict[str, np.ndarray]:
    """The first passages of each text. None was calibrated on, and the last two are of other kinds."""
    queries = pd.read_csv(data_folder() / "text/banking77/test.csv.gz").text.sample(frac=1, random_state=0)
    texts = {
        "WikiText-2 test": (_text("test.txt.gz"), 12),
        "Python's reference": ("\n".join(topics.values()), 6),
        "Banking77": ("\n".join(queries), 6),
    }
    return {
        name: np.reshape(tokenizer(text[:60_000]).input_ids[: count * LENGTH], (count, 1, LENGTH))
        for name, (text, count) in texts.items()
    }


@torch.no_grad()
def _in_torch(model: Any, feed: dict[str, np.ndarray]) -> np.ndarray:
    return model(torch.from_numpy(feed["input_ids"])).logits.numpy()


def compare(name: str, outputs: dict[int, Path], work: Path) -> dict[str, Any]:
    source, predictor = open_source(name, None), paring.load(outputs[4], threads=1)
    model, task, encoder = source.module.model, predictor.task, predictor.encoder
    passages, rows = _passages(source.tokenizer), text_rows(["One two three."])

    def perplexities(runner: Any) -> dict[str, float]:
        rest = {"attention_mask": np.ones((1, LENGTH), np.int64)} | encoder.cache(1, 0)
        sums = {
            it: sum(task.digesting(runner)({"input_ids": ids} | rest)[0] for ids in passages[it]) for it in passages
        }
        return {it: float(np.exp(nll / tokens)) for it, (nll, tokens) in sums.items()}

    if not (float_file := work / "float/model.onnx").exists():
        export_original(OnnxBackend(), source, task, encoder, rows, float_file.parent)
    files = {"ORT float": float_file}
    files |= {f"Paring, {bits} bits": folder / "model.onnx" for bits, folder in outputs.items()}
    sessions = {label: Session(file, takes_turns=True) for label, file in files.items()}
    results = {
        label: {"megabytes": file_megabytes(files[label]), "token_ms": speed.mean_ms}
        | {"perplexities": perplexities(sessions[label])}
        for label, speed in time_in_turns(sessions, serving_feeds(encoder, rows, 1), TIMING_SECONDS).items()
    }
    for kind in KINDS:
        file = llama_cpp.quantize(model, source.tokenizer, _text("train_head.txt.gz"), kind, work)
        runner = partial(_in_torch, llama_cpp.in_torch(model, file))
        results[f"llama.cpp {kind}"] = {"megabytes": file_megabytes(file), "perplexities": perplexities(runner)}
    return results
