import models
import pytest
import torch
import transformers
from torch import nn

from paring import InputError
from paring.ir.capture.calling import Flat
from paring.ir.capture.program import capture
from paring.ir.stack import Stack


class BuiltInBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(width, heads, 128, batch_first=True)

    def forward(self, x, padding):
        return self.layer(x, src_key_padding_mask=padding)


def distilbert():
    config = transformers.DistilBertConfig(**models.SIZES, dim=96, n_layers=2, n_heads=4, hidden_dim=256)
    return transformers.DistilBertForSequenceClassification(config)


def roberta():
    return transformers.RobertaForSequenceClassification(transformers.RobertaConfig(**models.BERT_SIZES))


def assert_same_answers(network, model, inputs):
    expected = Flat(model, list(inputs)).first(inputs)
    torch.testing.assert_close(network(**inputs), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "neurons", "first_only"),
    [
        (models.bert, 256, True),
        (lambda: models.bert(attn_implementation="eager", hidden_act="gelu_new"), 256, True),
        (distilbert, 256, True),
        (roberta, 256, True),
        (models.HandWritten, 128, False),
        (lambda: models.HandWritten(BuiltInBlock), 128, False),
    ],
    ids=["bert", "bert-eager", "distilbert", "roberta", "hand-written", "torch.nn"],
)
def test_blocks_are_found_and_export_to_the_same_answers(make, neurons, first_only, tmp_path):
    model = models.stirred(make())
    network = models.captured(model)
    (stack,) = network.find(Stack).values()
    assert [(layer.attends, layer.units) for layer in stack.sublayers] == [(True, 4), (False, neurons)] * 2
    assert stack.first_only == first_only
    assert [note for note in network.untouched if not note.endswith("left out: features.")] == []
    file = models.exported(network, network, tmp_path)
    for inputs in (models.batch(17, 2, 9), models.batch(1)):
        assert_same_answers(network, model, inputs)
        assert_same_answers(lambda **given: models.run_file(file, given), model, inputs)


class CausalBlock(models.HandWrittenBlock):
    """With a layer scale."""

    def __init__(self, width, heads):
        super().__init__(width, heads)
        self.gain = nn.Parameter(torch.rand(width))

    def forward(self, x, padding):
        parts = self.c(self.a(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        context = nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + self.gain * self.d(context.transpose(1, 2).flatten(2))
        return x + self.f(self.e(self.b(x)).relu()) * 0.3


def classifier(family, **settings):
    config = getattr(transformers, f"{family}Config")(**models.BERT_SIZES | settings)
    return getattr(transformers, f"{family}ForSequenceClassification")(config)


@pytest.mark.parametrize(
    ("make", "units"),
    [
        (lambda: classifier("Qwen3", num_key_value_heads=2, head_dim=24, use_cache=False), 2),
        (lambda: classifier("StableLm", num_key_value_heads=4, use_cache=False), 4),
        (
            lambda: classifier(
                "ModernBert", local_attention=8, cls_token_id=2, sep_token_id=3, bos_token_id=2, eos_token_id=3
            ),
            4,
        ),
        (lambda: models.HandWritten(CausalBlock), 4),
        (lambda: classifier("DebertaV2", relative_attention=True, pos_att_type=["c2p"], pooler_hidden_size=96), 4),
    ],
    ids=["shared-keys", "partly-rotary", "window", "causal", "by-distance"],
)
def test_other_kinds_of_attention_are_the_same_block(make, units, tmp_path):
    model = models.stirred(make())
    network = models.captured(model)
    assert [layer.units for layer, _ in network.sublayers() if layer.attends] == [units] * 2
    file = models.exported(network, network, tmp_path)
    for inputs in (models.batch(17, 2, 9), models.batch(1)):
        assert_same_answers(network, model, inputs)
        assert_same_answers(lambda **given: models.run_file(file, given), model, inputs)


def test_attention_of_an_unknown_form_is_left_whole_and_named():
    model = models.stirred(classifier("RoFormer"))
    network = models.captured(model)
    assert [layer.attends for layer, _ in network.sublayers()] == [False, False]
    assert any("layer.0.attention" in note and "not pruned" in note for note in network.untouched)
    assert_same_answers(network, model, models.batch(17, 2, 9))


def test_tied_weights_are_left_whole_and_stored_once():
    model = models.stirred(models.HandWritten())
    model.blocks[1] = model.blocks[0]
    network = models.captured(model)
    assert not list(network.sublayers())
    assert any("shared" in note for note in network.untouched)
    stored = sum(tensor.numel() for tensor in network.state_dict().values())
    assert stored < 1.01 * sum(parameter.numel() for parameter in model.parameters())
    assert_same_answers(network, model, models.batch(17, 2, 9))


def test_padding_is_not_skipped_where_the_model_reads_it():
    class ReadsPadding(models.HandWritten):
        def forward(self, input_ids, *, attention_mask):
            return super().forward(input_ids, attention_mask=attention_mask)["features"].mean(1)

    model = models.stirred(ReadsPadding())
    assert_same_answers(models.captured(model), model, models.batch(17, 2, 9))


class BranchOnShape(nn.Module):
    def forward(self, ids):
        if ids.shape[1] > 20:
            return ids.float().mean(1)
        return ids.float().sum(1)


class BranchOnValue(nn.Module):
    def forward(self, ids):
        if ids.sum() > 20:
            return ids.float().mean(1)
        return ids.float().sum(1)


@pytest.mark.parametrize("model", [BranchOnShape(), BranchOnValue()])
def test_a_python_branch_is_refused_with_its_line(model):
    with pytest.raises(InputError, match=r"test_capture\.py:\d+ \(`if ids\..* > 20:`\).*Replace"):
        capture(model, {"ids": torch.randint(9, (3, 8))}, [])


def test_moving_a_network_moves_the_devices_named_in_its_graph():
    class Counting(models.HandWritten):
        def forward(self, input_ids, *, attention_mask):
            places = torch.arange(input_ids.shape[1], device=input_ids.device)
            return super().forward((input_ids + places) % 99, attention_mask=attention_mask)

    network = models.captured(Counting().eval()).to("meta")
    assert "'cpu'" not in network.body.code
    assert "'meta'" in network.body.code
