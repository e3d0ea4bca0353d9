import numpy as np
import pytest

from paring import InputError
from paring.data.rows import text_rows
from paring.data.split import split_rows


def family(number):
    words = [f"w{number}x{place}" for place in range(12)]
    return [" ".join(words), " ".join(words).upper() + "!", " ".join(words[2:8]), " ".join([*words[:-1], "else"])]


def families(rows):
    return {text.lower().split("x")[0] for text in rows.inputs["text"]}


def test_duplicates_phrases_and_small_edits_stay_on_one_side():
    split = split_rows(text_rows([t for n in range(200) for t in family(n)]), None, np.random.default_rng(0))
    train, steer, check = map(families, (split.train, split.validation, split.test))
    assert (len(train), len(steer), len(check)) == (70, 30, 100)
    assert len(train | steer | check) == 200


def test_rows_like_the_evaluation_rows_are_not_trained_on():
    evaluation = text_rows([family(n)[2] for n in range(40)])
    split = split_rows(text_rows([t for n in range(200) for t in family(n)]), evaluation, np.random.default_rng(0))
    assert split.test is evaluation
    assert not families(evaluation) & (families(split.train) | families(split.validation))


def test_a_shared_template_does_not_make_rows_duplicates():
    texts = [f"please tell me what the price is of item {number}" for number in range(100)]
    assert len(split_rows(text_rows(texts), None, np.random.default_rng(0)).train) == 35


@pytest.mark.parametrize("texts", [["a few rows", "only"], ["the same row"] * 500])
def test_too_few_different_rows_are_refused(texts):
    with pytest.raises(InputError, match="Too few rows"):
        split_rows(text_rows(texts), None, np.random.default_rng(0))
