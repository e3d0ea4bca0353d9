import models
import numpy as np
import pandas as pd
import pytest

import paring
from paring import InputError
from paring.data.rows import text_rows
from paring.data.split import split_rows, without_duplicates
from paring.options import CompressOptions, QuantizeOptions
from paring.passes.job import prepare
from paring.pipeline.evidence import evidence


def reviews(count, seed=0):
    return pd.DataFrame(dict(zip(("text", "label"), models.reviews(count, seed), strict=True)))


def job_of(folder, data, given, options=None):
    return prepare(folder, data, given, options or CompressOptions())


def test_duplicates_count_once(classifier_folder):
    few = reviews(20, 1)
    job = job_of(classifier_folder, reviews(100), pd.concat([few, few.assign(text=few.text.str.upper() + "!")] * 25))
    assert len(job.test) == 20
    assert "980 duplicates" in evidence(job, 20)


def test_running_text_keeps_its_repeated_lines_unless_most_of_it_is_copies():
    lines = [line for text in reviews(20).text for line in (text, "", "}")]
    assert len(without_duplicates(text_rows(lines), running_text=True)) == 60
    assert len(without_duplicates(text_rows(lines * 50), running_text=True)) == 22


def test_cut_texts_are_counted(classifier_folder):
    given = reviews(100, 1)
    assert "maximum length" not in evidence(job_of(classifier_folder, reviews(100), given), 100)
    given.loc[:6, "text"] += " filler" * 50
    job = job_of(classifier_folder, reviews(100), given, CompressOptions(max_length=32))
    assert "7 of the checked texts and 0 of the others reach the maximum length of 32" in evidence(job, 100)


def test_rows_sampled_from_large_files_are_counted(classifier_folder, review_files, monkeypatch):
    monkeypatch.setattr("paring.data.files.SAMPLE_BYTES", 80_000)
    monkeypatch.setattr("paring.data.split.MOST_GIVEN_ROWS", 150)
    said = evidence(job_of(classifier_folder, *review_files), 150)
    assert "Of the 1,500 rows of train.csv, a random sample" in said
    assert "Of the 400 rows of eval.csv, a random sample of 150" in said


def test_compress_trains_on_labels_that_fit_and_leaves_others(classifier_folder):
    data, given = reviews(100), reviews(100, 1)
    assert job_of(classifier_folder, data, given).trains_on_labels
    assert not job_of(classifier_folder, data, given, QuantizeOptions()).trains_on_labels
    job = job_of(classifier_folder, data.assign(label="five stars"), given)
    assert not job.trains_on_labels
    assert "weren't used" in evidence(job, 100)
    renamed = given.rename(columns={"label": "mood"})
    assert not job_of(classifier_folder, data[["text"]], renamed, CompressOptions(label_column="mood")).trains_on_labels


@pytest.mark.parametrize(("rows", "validation", "test"), [(50, 12, 25), (1000, 150, 300), (25_000, 1200, 2000)])
def test_the_sizes_of_the_held_out_sets(rows, validation, test):
    split = split_rows(text_rows(f"word{number}" for number in range(rows)), None, np.random.default_rng(0))
    assert (len(split.validation), len(split.test)) == (validation, test)


def test_swapped_labels_stop_a_run_and_an_evaluation(classifier_folder, output):
    given = reviews(200, 1)
    given["label"] = (given.label == "sour").astype(int)
    with pytest.raises(InputError, match="in the order sweet, sour"):
        paring.quantize(classifier_folder, reviews(100), given)
    with pytest.raises(InputError, match="in the order sweet, sour"):
        paring.evaluate(output, given)
