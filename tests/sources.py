"""Opening a model as a run does, and its answers by Paring's float path."""

import json
from dataclasses import dataclass
from typing import Any

import models
import torch
import transformers

from paring.backends.onnx.backend import OnnxBackend
from paring.data.rows import text_rows
from paring.ir.capture.calling import Flat
from paring.ir.network import to_batch
from paring.passes.original import captured, choose_task
from paring.serve.encoders import run_rows
from paring.sources.opening import open_source

SMALL = models.SIZES | {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXTS = ["good1 word2", "bad3 word4 word5 word6 word7 good0", " ".join(models.FILLER[:60]), "word9"]


def small(architecture, **settings):
    model_class = getattr(transformers, architecture)
    return models.stirred(model_class(model_class.config_class(**SMALL | settings)))


def saved(folder, model, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or models.tokenizer()).save_pretrained(folder)
    return folder


def change(file, **entries):
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


@dataclass
class Opened:
    source: Any
    task: Any
    encoder: Any
    rows: Any

    @torch.no_grad()
    def outputs(self, encoder=None):
        """In batches, from the module that a run would capture."""

        def run(feed):
            batch = to_batch(feed)
            return Flat(self.source.module, list(batch), self.task.outputs).first(batch).numpy()

        return run_rows(self.task.digesting(run), encoder or self.encoder, self.rows)

    def predict(self):
        return self.task.predict(self.outputs())

    def captured(self):
        """With the parity check."""
        return captured(OnnxBackend(), self.source, self.task, self.encoder, self.rows)[0]


def opened(model, *texts, task=None, max_length=None, **options):
    source, rows = open_source(model, task, **options), text_rows(*texts or [TEXTS])
    encoder = source.encoder(rows, max_length)
    return Opened(source, choose_task(source, task, encoder, rows), encoder, rows)
