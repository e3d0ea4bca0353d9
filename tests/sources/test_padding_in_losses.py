"""What fills the padded positions of a batch has no part in quantization's losses."""

import models
import pytest
import torch
import transformers

from paring.ir.blocks import split_into_blocks
from paring.ir.capture.program import capture
from paring.quantization.block_training import BlockTraining
from paring.quantization.influence import measure_influence
from paring.tasks import Answers, Generation
from paring.tasks.outputs import Outputs
from paring.train.layerwise import Pair, Sample


def answerer():
    config = transformers.BertConfig(**models.BERT_SIZES | {"num_hidden_layers": 1})
    task = Answers(outputs=Outputs("dict", ("start_logits", "end_logits")))
    return models.stirred(transformers.BertForQuestionAnswering(config)), task


def language_model():
    model = models.language_model("gpt2")
    model.config.use_cache = False
    return model, Generation()


@torch.no_grad()
def losses(pair, task, batch):
    blocks, sample, found = split_into_blocks(pair.float_model), Sample(batch), []
    influences = measure_influence(pair.float_model, blocks, task, [batch])
    for block, influence in zip(blocks, [*influences, None], strict=True):
        found.append(BlockTraining(pair, block, influence, task).loss(sample))
        pair.advance(block, [] if block.last else [sample])
    return torch.stack(found)


def test_a_language_models_losses_do_not_follow_its_padding():
    model, task = language_model()
    batch = models.batch(20, 3, 5)
    twin = capture(model, batch, [], task)[0].requires_grad_(False)
    pair = Pair(models.stirred(twin.copy()), twin)
    other = batch | {"input_ids": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 77)}
    torch.testing.assert_close(losses(pair, task, other), losses(pair, task, batch))


def test_an_answerers_start_and_end_each_have_their_own_softmax():
    model, task = answerer()
    batch = models.batch(20, 3, 5)
    twin = capture(model, batch, [], task)[0].requires_grad_(False)
    shifted = twin.copy()
    (bias,) = (parameter for parameter in shifted.parameters() if parameter.shape == (2,))
    bias[0] += 5  # every start logit rises alike, so no answer changes
    blocks, sample = split_into_blocks(twin), Sample(batch)
    pair = Pair(shifted, twin)
    for block in blocks[:-1]:
        pair.advance(block, [sample])
    layers = 0.1 * torch.stack(list(pair.compare(blocks[-1], sample).errors.values())).mean()
    assert float(losses(pair, task, batch)[-1] - layers) == pytest.approx(0, abs=1e-5)
