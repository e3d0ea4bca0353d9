import gzip
import json

import duckdb
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from paring import InputError
from paring.data import files, limits
from paring.data.chunks import CHUNK_ROWS
from paring.data.header import FileOptions
from paring.data.parts import read_parts
from paring.data.rows import read_rows

TEXTS = ["a fine, warm film", 'he said "no"; twice', "two\nlines of café", "NA"]
LABELS = ["yes", "no", "007", "yes"]
TABLE = pd.DataFrame({"id": [1, 2, 3, 4], "text": TEXTS, "label": LABELS})


def assert_read(path):
    rows = read_rows(path)
    assert (list(rows.inputs["text"]), list(rows.labels)) == (TEXTS, LABELS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", TABLE.to_csv(index=False)),
        ("SEMICOLONS.CSV", TABLE.to_csv(index=False, sep=";")),
        ("tabs.tsv", TABLE.to_csv(index=False, sep="\t")),
        ("it's [1]*.csv", TABLE.rename(columns=str.upper).to_csv(index=False)),
        ("marked.csv", "\ufeff" + TABLE.to_csv(index=False, lineterminator="\r\n")),
        ("appended.csv", TABLE.to_csv(index=False).replace("\n", "\r\n", 2)),
        ("titled.csv", "Reviews\n\n" + TABLE.to_csv(index=False)),
        ("titled-by-a-spreadsheet.csv", "Reviews,,\n,,\n" + TABLE.to_csv(index=False)),
        ("noted.csv", "# Exported: today\n# By: me\n" + TABLE.to_csv(index=False)),
        ("spaces.csv", TABLE.to_csv(index=False).replace("\n2,", "\n  \n2,")),
        ("gaps.csv", TABLE.to_csv(index=False).replace("\n2,", "\n,,\n\n2,") + ",,\n"),
        ("lines.jsonl", "\n".join(map(json.dumps, TABLE.to_dict("records"))) + "\n\n"),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_files_as_people_save_them_read_alike(tmp_path, name, content, packed):
    path = tmp_path / (f"{name}.gz" if packed else name)
    path.write_bytes(gzip.compress(content.encode()) if packed else content.encode())
    assert_read(path)


def test_parquet_and_excel_with_a_title(tmp_path):
    duckdb.from_df(TABLE).write_parquet(str(tmp_path / "a.parquet"))
    assert_read(tmp_path / "a.parquet")
    with pd.ExcelWriter(tmp_path / "a.xlsx") as writer:
        TABLE.to_excel(writer, index=False, startrow=2, startcol=1)
        writer.book.active["A1"] = "Reviews"
    assert_read(tmp_path / "a.xlsx")


def test_plain_text_is_a_row_a_line(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one, two\r\n\r\nthree\r\n")
    assert list(read_rows(tmp_path / "a.txt").inputs["text"]) == ["one, two", "three"]


def test_a_single_column_is_not_split_at_its_punctuation(tmp_path):
    texts = ["one; two", "a | b; c", "#plain", "x, y"]
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "a.csv", index=False)
    assert list(read_rows(tmp_path / "a.csv").inputs["text"]) == texts


def test_quotes_that_first_come_late_in_a_large_file_are_understood(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "a b,1\n" * 50_000 + '"x, ""y""",2\n"z",3\n')
    assert list(read_rows(tmp_path / "a.csv").inputs["text"][-3:]) == ["a b", 'x, "y"', "z"]


def test_a_streamed_file_gives_every_row_from_the_column_that_its_start_picked(tmp_path):
    texts = [f"row number {number}" for number in range(20_000)]
    pd.DataFrame({"body": texts, "note": [""] * 9000 + texts[9000:]}).to_csv(tmp_path / "a.csv", index=False)
    parts = [part.rows for part in read_parts(tmp_path / "a.csv", FileOptions())]
    assert max(map(len, parts)) <= CHUNK_ROWS
    assert [text for part in parts for text in part.inputs["text"]] == texts


def test_a_workbook_is_limited_by_its_unpacked_size(tmp_path, monkeypatch):
    pd.DataFrame({"text": ["the same words"] * 5000}).to_excel(tmp_path / "a.xlsx")
    monkeypatch.setattr(limits, "LARGEST_WORKBOOK", 2 * (tmp_path / "a.xlsx").stat().st_size)
    with pytest.raises(InputError, match="over the limit"):
        read_rows(tmp_path / "a.xlsx")


def test_an_empty_text_keeps_its_row(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n,1\nfine,0\n")
    assert list(read_rows(tmp_path / "a.csv").inputs["text"]) == ["", "fine"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"x,y\n1,2\n3,4\n", "no column of text among 'x', 'y'.*--text-column"),
        ("a.csv", b"title,body\nan old film,it was long\na new film,it was short\n", "several columns.*--text-column"),
        ("a.csv", b"text,class,score\na film,1,2\n", "several possible label.*--label-column"),
        ("a.csv", b"text,label\n", "no rows"),
        ("a.csv", b"a fine and warm film,1\nit was too long,0\n", "no header"),
        ("a.csv", "text,label\ncafé noir,1\n".encode("latin-1"), "UTF-8"),
        ("a.csv.gz", gzip.compress(b"text\n" * 99, mtime=0)[:20], "can't be read"),
        ("a.parquet", b"nonsense", "can't be read"),
        ("a.doc", b"", "must end in"),
    ],
)
def test_an_unusable_file_is_refused_in_one_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as refusal:
        read_rows(tmp_path / name)
    assert "\n" not in str(refusal.value)


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LARGEST_FILE", 1_000_000)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"some text\n" * 500_000))
    with pytest.raises(InputError, match="over the limit of 1 MB"):
        read_rows(tmp_path / "a.txt.gz")


def test_pairs_are_found_by_name_or_chosen_in_order():
    table = pd.DataFrame({"Hypothesis": ["b b"], "Premise": ["a a"], "other": ["c c"]})
    assert read_rows(table).text_columns == ("Premise", "Hypothesis")
    assert read_rows(table, text_column=["other", "premise"]).text_columns == ("other", "Premise")
    assert list(read_rows([("a", "b")]).inputs["text_pair"]) == ["b"]


def test_a_loader_gives_inputs_and_labels():
    inputs, labels = torch.randn(10, 4), torch.arange(10)
    rows = read_rows(DataLoader(TensorDataset(inputs, labels), batch_size=3))
    np.testing.assert_array_equal(next(iter(rows.inputs.values())), inputs)
    np.testing.assert_array_equal(rows.labels, labels)


def test_a_nan_sample_is_named():
    inputs = np.zeros((10, 4))
    inputs[7, 2] = np.nan
    with pytest.raises(InputError, match=r"Row 7 .* NaN"):
        read_rows(inputs)


def test_a_large_file_is_sampled_evenly_in_its_order_within_a_bounded_memory(tmp_path, monkeypatch):
    (tmp_path / "rows.txt").write_text("".join(f"{number}\n" for number in range(100_000)))
    assert len(files.read_sample(tmp_path / "rows.txt")) == 100_000
    monkeypatch.setattr(files, "SAMPLE_BYTES", 400_000)
    sample = files.read_sample(tmp_path / "rows.txt")
    numbers = sample.text.astype(int)
    assert 150_000 < sample.memory_usage(deep=True).sum() <= 400_000
    assert numbers.is_monotonic_increasing
    assert 0.47 < (numbers < 50_000).mean() < 0.53
