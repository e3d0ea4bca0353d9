"""A cascade's file against its definition: each row through the stages by itself."""

import copy

import models
import numpy as np
import onnx
import pytest
import torch
import transformers

from paring.backends.onnx.exporter import OnnxExporter
from paring.ir.capture.program import capture
from paring.ir.cascade import Cascade, Gate
from paring.ir.first_stage import FirstStage
from paring.serve.cascade import Exit, FirstStageSizes
from paring.sources.cascade import put_cascade_together, take_cascade_apart
from paring.sources.edits import take_apart
from paring.tasks import Answers, Tokens
from paring.tasks.outputs import Outputs

HEADS = {
    "class": "SequenceClassification",
    "labels": "SequenceClassification",
    "tags": "TokenClassification",
    "span": "QuestionAnswering",
}
WEIGHTS = [(1.3, 0.0), (0.8, 0.3), (1.0, 0.0)]


def first_stage(by_token):
    stage = FirstStage(FirstStageSizes(len(models.VOCABULARY), 16, 2, 3, by_token, pairs=False))
    stage.words.integers.random_(-127, 127)
    stage.words.scale.fill_(0.01)
    return stage.eval()


def least_margin(kind, logits, row, deciding):
    """Of one row that has no padding."""
    logits = logits[0].numpy()
    if kind == "labels":
        return np.abs(logits).min()
    if kind == "tags":
        logits = logits[deciding[row["input_ids"][0]].numpy()]
    ordered = np.sort(logits.reshape(2, -1) if kind == "span" else logits.reshape(-1, 3))
    return (ordered[:, -1] - ordered[:, -2]).min(initial=np.inf)


def stage_logits(stages, row):
    found = [0.0]
    for stage, (scale, carry) in zip(stages, WEIGHTS, strict=True):
        found.append(scale * stage(**row) + carry * found[-1])
    return found[1:]


@pytest.fixture(scope="module", params=HEADS)
@torch.no_grad()
def made(request, tmp_path_factory):
    torch.manual_seed(0)
    kind, folder, example = request.param, tmp_path_factory.mktemp("cascade"), models.batch(8, 3, 5)
    config = transformers.BertConfig(**models.BERT_SIZES, num_labels=2 if kind == "span" else 3)
    model = models.stirred(getattr(transformers, f"BertFor{HEADS[kind]}")(config))
    tasks = {"span": Answers(outputs=Outputs("dict", ("start_logits", "end_logits"))), "tags": Tokens()}
    network = capture(model, example, [], tasks.get(kind))[0]
    others = [models.stirred(network.copy()) for _ in range(2)]
    stages = [others[0] if kind == "span" else first_stage(kind == "tags"), others[1], network]
    deciding = torch.rand(len(models.VOCABULARY)) < 0.7
    batch = models.batch(*range(3, 23), *range(3, 23))
    rows = [
        {name: values[[n], : int(mask.sum())] for name, values in batch.items()}
        for n, mask in enumerate(batch["attention_mask"])
    ]
    logits = [stage_logits(stages, row) for row in rows]
    margins = np.array(
        [[least_margin(kind, own, row, deciding) for own in each] for each, row in zip(logits, rows, strict=True)]
    )
    thresholds = [float(np.sort(margins[:, 0])[25:27].mean()), float(np.sort(margins[:, 1])[19:21].mean()), 0.0]
    answering = (margins >= thresholds).argmax(1)
    exits = [Exit(*weights, threshold) for weights, threshold in zip(WEIGHTS, thresholds, strict=True)]
    cascade = Cascade(stages, exits, Gate(kind, deciding if kind == "tags" else None))
    exporter = OnnxExporter(network, example, "logits")
    files = [exporter.write(stage, folder / f"{number}.onnx") for number, stage in enumerate(stages)]
    file = exporter.write_cascade(cascade, files, folder / "model.onnx")
    assert set(answering) == {0, 1, 2}
    return cascade, file, batch, rows, [each[stage] for each, stage in zip(logits, answering, strict=True)], files


def real_part(cascade, outputs, row):
    length = row["input_ids"].shape[1]
    if cascade.gate.kind == "span":
        return outputs.view(2, -1)[:, :length].reshape(1, -1)
    return outputs[None, :length] if cascade.gate.kind == "tags" else outputs[None]


@torch.no_grad()
def test_each_row_gets_the_first_sure_stages_logits_alone_or_in_a_padded_batch(made):
    cascade, file, batch, rows, expected, _ = made
    onnx.checker.check_model(file)
    for together in (models.run_file(file, batch), cascade.logits(batch)):
        for outputs, row, wanted in zip(together, rows, expected, strict=True):
            torch.testing.assert_close(real_part(cascade, outputs, row), wanted, atol=2e-4, rtol=0)
    for row, wanted in zip(rows, expected, strict=True):
        torch.testing.assert_close(models.run_file(file, row), wanted, atol=2e-4, rtol=0)


def test_a_table_that_stages_share_is_stored_once(made):
    cascade, file, *_, files = made
    table = cascade.last.word_table(len(models.VOCABULARY))
    assert file.stat().st_size < sum(path.stat().st_size for path in files) - 0.8 * table.nbytes


@torch.no_grad()
def test_it_is_stored_and_put_together_again(made):
    cascade, _, batch, *_ = made
    (stored, early), (edits, last) = take_cascade_apart(cascade), take_apart(cascade.last)
    blank = models.stirred(copy.deepcopy(cascade.last))
    again = put_cascade_together(blank, stored, edits, early | last, batch)
    torch.testing.assert_close(again.logits(batch), cascade.logits(batch), atol=0, rtol=0)
