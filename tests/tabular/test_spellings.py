import json

import numpy as np
import pandas as pd
import pytest

import paring
from paring import InputError
from paring.data import cells
from paring.data.chunks import CHUNK_ROWS
from paring.data.tables import Table, sample_rows
from paring.tabular.targets import read_targets


def read(kind, typed, known=None):
    column = pd.Series(typed, name="cell", dtype=object)
    return kind(column, (known or cells.Spelling()).seen_in(column.to_frame()))


@pytest.mark.parametrize(
    "typed",
    [
        ["1234", "-0.5", "1000000.25", "NA"],
        ["1,234", "(0.50)", "$1,000,000.25", "-"],
        ["1.234", "\u22120,5", "1.000.000,25 \u20ac", "n/a"],
        [" 1 234", "0,5-", "1'000'000,25", None],
        ["1.234e3", "-.5", "10,00,000.25", "#N/A"],
    ],
)
def test_numbers_are_read_however_they_are_spelled(typed):
    np.testing.assert_array_equal(read(cells.numbers, typed), [1234, -0.5, 1000000.25, np.nan])


@pytest.mark.parametrize(
    "typed",
    [
        ["2024-02-01", "2024-01-31T12:00:00Z"],
        ["01/02/2024", "31/01/2024 12:00"],
        ["2/1/24", "1/31/24 12:00 PM"],
        ["01.02.2024", "2024/01/31 14:00+02:00"],
        ["1-Feb-24", "January 31, 2024 12:00"],
    ],
)
def test_dates_are_read_however_they_are_spelled(typed):
    np.testing.assert_array_equal(read(cells.days, [*typed, ""]), [19754, 19753.5, np.nan])


@pytest.mark.parametrize("mark", ",.")
def test_thousands_are_told_by_the_hundreds_among_them(mark):
    typed = [text.replace(",", mark) for text in ("950", "1,200", "12,345", "3,000", "50%")]
    assert list(read(cells.numbers, typed)) == [950, 1200, 12345, 3000, 0.5]


def test_what_could_mean_two_things_follows_the_training_file_or_is_refused():
    known = cells.Spelling(decimal_comma=True, day_first=True)
    assert (read(cells.numbers, ["1,234"], known)[0], read(cells.days, ["01/02/2024"], known)[0]) == (1.234, 19754)
    with pytest.raises(InputError, match=r"'1,234'.*decimals or thousands"):
        read(cells.numbers, ["1,234"])
    with pytest.raises(InputError, match=r"'01/02/2024'.*day or the month"):
        read(cells.days, ["01/02/2024"])


def test_a_file_from_a_german_spreadsheet_is_predicted_as_the_frame_is(table_folder, customers, tmp_path):
    rows, model = customers(50, 1)[0], paring.load(table_folder)
    typed = rows.assign(Plan=rows.Plan.str.upper() + " ").rename(columns=str.lower)
    text = typed.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y", na_rep="N/A", lineterminator="\r\n")
    (tmp_path / "a.csv").write_bytes(f"\ufeffKunden;;;;\r\n;;;;\r\n{text};;;;\r\n".encode())
    np.testing.assert_array_equal(model.outputs(tmp_path / "a.csv"), model.outputs(rows))
    with pytest.warns(UserWarning, match="No value of 'Plan'"):
        model.predict(rows.assign(Plan=1))
    with pytest.raises(InputError, match=r"'Spend' takes numbers, and row 4 of the data has '12 kg'"):
        model.predict(rows.assign(Spend=rows.Spend.astype(object).mask(rows.index == 3, "12 kg")))


def test_units_and_totals_are_named_and_a_fence_or_a_sheet_of_notes_is_passed_over(tmp_path):
    rows = pd.DataFrame({"name": list("abcdefg"), "mass": range(7), "length": range(7)}).astype(str)
    header, body = rows.to_csv(index=False).split("\n", 1)
    for text, cause in ((f"{header}\n,kg,m\n{body}", "units"), (f"{header}\n{body}Total,21,21\n", "totals")):
        (tmp_path / "a.csv").write_text(text)
        with pytest.raises(InputError, match=cause):
            next(Table.of(tmp_path / "a.csv").chunks())
    (tmp_path / "a.csv").write_text(f"```csv\n{header}\n{body}```\n")
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"Exported": ["today"]}).to_excel(book, sheet_name="Notes")
        rows.to_excel(book, sheet_name="Rows", index=False)
    for name in ("a.csv", "a.xlsx"):
        assert next(Table.of(tmp_path / name).chunks()).to_dict() == rows.to_dict()


def test_labels_keep_their_usual_spelling_and_amounts_are_told_from_classes():
    def targets(typed, task=None):
        return read_targets(Table.of({"y": typed}), "Y", task)

    found = targets(["Yes", "yes ", "Yes", "-", None, "NA", " "])
    assert (found.classes, list(found.values), found.present.sum()) == (("-", "Yes"), [1, 1, 1, 0], 4)
    assert targets(["007", "1", "1.0"]).classes == ("007", "1")
    assert list(targets(["1,5", "2", ""]).values) == [1.5, 2]
    assert targets(["1", "2", "3"], "regression").task == "regression"
    with pytest.raises(InputError, match=r"row 3 of the data has 'about 3'"):
        targets(["1.5", "2.5", "about 3"])


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_long_file_comes_in_chunks_and_is_sampled_evenly(tmp_path, name):
    rows = pd.DataFrame({"n": np.arange(3 * CHUNK_ROWS).astype(str), "day": "2024-01-31"})
    text = rows.to_csv(index=False) if name == "a.csv" else "\n".join(map(json.dumps, rows.to_dict("records")))
    (tmp_path / name).write_text(text)
    chunks = list(Table.of(tmp_path / name).chunks())
    assert max(map(len, chunks)) <= CHUNK_ROWS
    assert pd.concat(chunks).to_numpy().tolist() == rows.to_numpy().tolist()
    sample = sample_rows(chunks, 900).n.astype(int)
    assert (len(sample), sample.is_monotonic_increasing) == (900, True)
    np.testing.assert_allclose(np.bincount(sample // CHUNK_ROWS), 300, rtol=0.15)


def test_a_table_past_the_limit_of_columns_is_refused():
    with pytest.raises(InputError, match="can have 2,000 columns; X has 2,001"):
        paring.ScarfEncoder().fit(np.zeros((3, 2001)))
