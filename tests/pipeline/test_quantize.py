import copy
import json

import models
import numpy as np
import pandas as pd
import pytest
import torch

import paring


@pytest.fixture(scope="module")
def narrow(classifier_folder, review_files):
    return paring.quantize(classifier_folder, *review_files, weight_bits=3, effort="low", time="2m")


def test_the_report_gives_each_modules_bits_and_errors_and_names_the_wider_kernel(narrow, tmp_path):
    report = narrow.report
    assert [module.weight_bits for module in report.modules] == [3] * 9 + [8]
    assert [candidate.name for candidate in report.candidates] == ["calibrated", "retrained"]
    assert all(0 < module.error_before < 0.3 and 0 < module.error_after < 0.3 for module in report.modules)
    assert any("3-bit weights" in note and "run in the 8-bit one" in note for note in report.notes)
    page = (narrow.save(tmp_path / "o") / "report.html").read_text()
    assert all(f"{100 * module.error_after:.3f}%" in page and module.name in page for module in report.modules)


def test_the_saved_file_has_the_reported_quality_and_reopens_in_torch(narrow, review_files, tmp_path):
    folder, rows = narrow.save(tmp_path / "o"), pd.read_csv(review_files[1])
    assert 100 * (paring.load(folder).predict(rows) == rows.Label).mean() == pytest.approx(
        narrow.report.quality.compressed
    )
    assert narrow.report.quality.drop <= 1
    inputs = models.tokenizer()(list(rows.Review[:9]), padding=True, return_tensors="pt")
    torch.testing.assert_close(paring.load_torch(folder)(**inputs), narrow.model(**inputs), atol=0, rtol=0)


def test_labels_change_nothing_unless_fine_tuning_is_asked_for():
    model, inputs = models.perceptron(16, 64, 64, 2), torch.randn(1500, 16)
    margin = model(inputs).detach().diff()[:, 0]
    model[-1].bias.data[1] -= margin.mean()
    known = (margin - margin.mean()) / margin.std()  # the part of the labels that the model has learned
    labelled = {"input": inputs, "labels": (inputs[:, 0] + 0.6 * known > 0).long()}
    plain = paring.quantize(model, labelled, weight_bits=8, effort="none", time="40s").report
    tuned = paring.quantize(model, labelled, weight_bits=8, effort="none", time="40s", fine_tune="6s").report
    assert abs(plain.quality.drop) < 3
    assert tuned.quality.original == plain.quality.original < 75
    assert tuned.quality.compressed > 90
    assert "fine-tuned" in tuned.steps[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_goes_in_and_the_model_is_unchanged(dtype):
    model, inputs = models.perceptron(16, 64, 64, 3).to(dtype), torch.randn(200, 16).to(dtype)
    before = copy.deepcopy(model.state_dict())
    result = paring.quantize(model, inputs, weight_bits=6, activation_bits="float", effort="none", time="40s")
    torch.testing.assert_close(result.model(inputs.float()), model(inputs).float(), atol=0.3, rtol=0)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_size_holds_to_the_byte_and_is_used(tmp_path):
    result = paring.quantize(
        models.perceptron(64, 256, 256, 256, 10), torch.randn(300, 64), size=0.1, effort="none", time="40s"
    )
    assert 85_000 < (result.save(tmp_path / "o") / "model.onnx").stat().st_size <= 100_000
    assert len({module.weight_bits for module in result.report.modules}) > 1
    assert result.report.unmet is None


def test_a_size_that_cannot_be_met_still_writes_the_smallest_model(command, classifier_folder, review_files, tmp_path):
    arguments = [
        "--data",
        review_files[0],
        "--size",
        "0.01",
        "--effort",
        "none",
        "--time",
        "40s",
        "--json",
        "-o",
        tmp_path / "o",
    ]
    status, text, _ = command("quantize", classifier_folder, *arguments)
    report = json.loads(text)
    assert (status, {module["weight_bits"] for module in report["modules"]}) == (3, {2})
    assert "--size 0.01 can't be met" in report["unmet"]
    assert len(paring.load(tmp_path / "o").predict(["good1 word2"])) == 1


def test_no_loss_allowed_at_2_bits_is_a_clear_miss():
    model, inputs = models.perceptron(32, 64, 64, 20), torch.randn(400, 32)
    report = paring.quantize(model, inputs, weight_bits=2, activation_bits=2, max_drop=0, time="10s").report
    assert report.verdict == "missed"
    assert "--max-drop 0 isn't met" in report.unmet


def test_an_output_folder_can_be_quantized_again(narrow, review_files, tmp_path):
    again = paring.quantize(narrow.save(tmp_path / "o"), *review_files, weight_bits=2, effort="none", time="40s")
    assert again.report.compressed.megabytes < again.report.original.megabytes
    assert (
        paring.load_torch(again.save(tmp_path / "again"))(
            **models.tokenizer()(["good1 good2 word3"], return_tensors="pt")
        ).argmax()
        == 1
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--weight-bits", "1"], "--weight-bits must be a whole number from 2 to 8; got 1"),
        (["--weight-bits", "9"], "got 9"),
        (["--activation-bits", "16"], "--activation-bits must be a whole number from 2 to 8, or float; got 16"),
        (["--group-size", "50"], "--group-size must be one of 16"),
        (["--effort", "lots"], "got lots"),
        (["--size", "0"], "--size"),
        (["--fine-tune", "1h"], "a part of --time"),
        (["--task", "generation"], "causal language models"),
    ],
)
def test_a_bad_option_is_named(command, classifier_folder, review_files, tmp_path, options, message):
    status, _, error = command("quantize", classifier_folder, "--data", review_files[0], "-o", tmp_path / "o", *options)
    assert status == 2
    assert message in error


def test_a_sample_that_is_not_finite_is_named():
    inputs = torch.randn(100, 16)
    inputs[41, 3] = np.nan
    with pytest.raises(paring.InputError, match="Row 41"):
        paring.quantize(models.perceptron(16, 8, 2), inputs)


@pytest.mark.parametrize(("first", "cause"), [(0, "on rows of the data"), (50, "after 0")])
def test_a_model_that_overflows_on_a_sample_is_refused(first, cause):
    model, inputs = models.perceptron(16, 32, 32, 2), torch.randn(200, 16)
    inputs[first:] *= 1e37
    model[0].weight.data *= 100
    with pytest.raises(paring.InputError, match=f"NaN or infinity {cause}"):
        paring.quantize(model, inputs, torch.randn(30, 16), time="40s")


def test_fine_tuning_without_labels_is_refused():
    with pytest.raises(paring.InputError, match="--fine-tune needs labels"):
        paring.quantize(models.perceptron(16, 8, 2), torch.randn(100, 16), fine_tune="1s")
