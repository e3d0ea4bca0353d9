"""Files as people save them give their rows, or a message that names the cause."""

import gzip
import io
import json
import tempfile
import tracemalloc

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

from paring import InputError
from paring.data import limits
from paring.data.files import read_every_row, read_sample
from paring.data.header import FileOptions
from paring.data.images import Picture
from paring.data.rows import read_rows


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(gzip.compress(data, 1) if name.endswith(".gz") else data)
        return tmp_path / name

    return save


def texts_of(path, **reading):
    return list(read_rows(path, **reading).inputs["text"])


def refusal(path, **reading):
    with pytest.raises(InputError) as caught:
        read_rows(path, **reading)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "header", "ending", "texts"),
    [
        ("a.csv", "text,label", ",1", ["so fine", "'twas brillig", "too long", "the players'", "the end"]),
        ("a.csv", "text", "", [*(f"parcel {number} is late" for number in range(30)), "oh no ;(", "why ;(", "help ;("]),
        ("a.csv", "text", "", ["Rain today|Times", "Sun tomorrow|Post", "Snow at last|Mail"]),
        ("a.csv", "headline", "", ["Rain today | Times", "Sun tomorrow | Post", "Snow at last | Mail"]),
        ("a.csv", "review", "", ["good, but long", "short, and dull", "fine, I think"]),
        ("a.csv", "text,label", ",1", ['a 5" disk', "#1 in sales", "back\\", 'a 7" single']),
        ("a.csv", "text,id,", ",1,x", ["one fine day", "two dull days", "three more"]),
        ("a.csv", "review,", ",7", ["one fine day", "two dull days", "three more"]),
        ("a.tsv", "text\tlabel", "\t0", ["so fine", '"Never, said he.', "too long", 'and left."', "the end"]),
        ("a.tsv", "text\tlabel", "\t0", ['"Jaws" is long', '"never closed', *["too long"] * 40]),
        ("a.txt", "Text\tLabel", "\t0", ["one fine day", "two dull days"]),
        ("a.txt", "text,label", ",0", ["one fine day", "two dull days"]),
    ],
)
def test_punctuation_loses_no_row_and_cuts_no_text(saved, name, header, ending, texts):
    path = saved(name, "\r\n".join([header, *(text + ending for text in texts)]))
    assert texts_of(path) == texts


@pytest.mark.parametrize(
    "above", ["Survey\n", "Survey, May\n\n", "Survey;;\n;;\n", "sep=;\n", "# made: today\n", "By;me\nOn;Monday\n\n"]
)
def test_a_title_above_unknown_names_is_passed_over(saved, above):
    table = read_sample(saved("a.csv", f"{above}what;where;cost\nred tea;Rome;1,5\nold ale;Bath;2,25\nrum;Oslo;3\n"))
    assert (list(table.columns), list(table.cost)) == (["what", "where", "cost"], ["1,5", "2,25", "3"])


def test_a_line_that_could_be_a_title_or_a_header_is_named_and_can_be_told(saved):
    path = saved("a.csv", "Tags\nred|blue\ngreen|black\npink|grey\n")
    assert "'Tags', which could be a title" in refusal(path)
    assert texts_of(path, text_column="Tags") == ["red|blue", "green|black", "pink|grey"]


def test_years_and_places_can_name_columns(saved):
    assert list(read_sample(saved("a.csv", "land,2020,2021\nPeru,1,2\nChad,3,4\n"))) == ["land", "2020", "2021"]
    assert list(read_sample(saved("b.csv", "0,1\n0,1\n1,1\n"))) == ["0", "1"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,text\n1,"two\nlines"\n2,good, but long\n3,fine\n', "line 4 has 3 cells"),
        ("a.csv", "id,text\n1,good, but long\n2,bad, and long\n3,so, so\n", "line 2 has 3 cells"),
        ("a.csv", "Title\n\nid,text\n" + "1,fine\n" * 9000 + "2,good, but long\n", "line 9,004 has 3 cells"),
        ("a.csv", "text\nso fine,1\ntoo long,0\n", "line 2 has 2 cells"),
        ("a.tsv", 'id\ttext\n1\t"two\nlines"\n2\tgood\tbut long\n', "line 4 has 3 cells"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,"never closed\n3,fine\n', "line 4 has a quote"),
        ("a.csv", 'id,text\n1,"Jaws" is long\n', "line 2 has a quote"),
        ("a.jsonl", '{"text": "fine"}\n{"text": "cut \\uD83D"}\n', "line 2 holds '\\ud83d', half"),
        ("a.json", '[{"text": "fine"}, {"text": "cut \\ud83d"}]', "row 2 holds '\\ud83d', half"),
        ("a.jsonl", '{"text": "fine"}\n{"text": "cut', "line 2 isn't valid JSON"),
        ("a.jsonl", '[{"text": "fine"}]', "ends in .json"),
        ("a.jsonl", '{"text": {"en": "so fine"}}', "which is no text"),
        ("a.csv", "body,text\nso fine,\ntoo long,\n", "'text' of a.csv is empty. Choose among 'body', 'text'"),
        ("a.conll", "Oslo B-LOC\nis\n", "line 2 has 1 fields"),
        ("a.xlsx", "text\nso fine\n", "can't be read as xlsx"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_refused_with_its_line(saved, name, content, message):
    assert message in refusal(saved(name, content))


@pytest.mark.parametrize(
    ("name", "line", "labels"),
    [
        ("a.csv", "{text},{number}", ["0", "1"] * 2),
        ("a.csv", "{row};{text};{word}", ["pos", "neg"] * 2),
        ("a.txt", "{word}\t{text}", ["pos", "neg"] * 2),
        ("a.csv", "{text}", None),
    ],
)
def test_a_file_without_a_header_loses_no_row(saved, name, line, labels):
    texts = ["so fine", "too long", "well made", "badly cut"]
    lines = [line.format(row=row, text=texts[row], number=row % 2, word=["pos", "neg"][row % 2]) for row in range(4)]
    path = saved(name, "\n".join(lines))
    assert "--no-header" in refusal(path)
    rows = read_rows(path, no_header=True)
    assert (list(rows.inputs["text"]), labels and list(rows.labels)) == (texts, labels)


def test_columns_without_names_go_by_number(saved):
    path = saved("a.csv", "a b,c d,7\ne f,g h,8\n")
    rows = read_rows(path, no_header=True, text_column="2", label_column="3")
    assert (list(rows.inputs["text"]), list(rows.labels)) == (["c d", "g h"], ["7", "8"])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv.gz", "text,id\n{},1\n"), ("a.txt", "{}\n"), ("a.jsonl", '{{"text": "{}"}}'), ("a.json", '["{}"]')],
)
def test_another_encoding_is_named_and_then_read(saved, encoding, name, content):
    text = "plain words" if encoding == "utf-16-le" else "un café à 2 €"
    path = saved(name, content.format(text).encode(encoding))
    assert "encoding UTF-8. Name its own with --encoding" in refusal(path)
    assert texts_of(path, encoding=encoding) == [text]
    assert "got 'latin-99'" in refusal(path, encoding="latin-99")


RECORDS = [{"text": "so fine", "label": True}, {"text": "too long", "label": False}]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS, indent=1),
        json.dumps({"version": 2, "data": RECORDS}),
        "\n".join(map(json.dumps, RECORDS)),
        pd.DataFrame(RECORDS).to_json(orient="split"),
        pd.DataFrame(RECORDS).to_json(orient="index"),
    ],
)
def test_json_in_its_usual_shapes(saved, content):
    rows = read_rows(saved("a.json", content))
    assert (list(rows.inputs["text"]), list(rows.labels)) == (["so fine", "too long"], [True, False])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll.gz", "Ada B-PER\nwon O\n\n# O\n1 O\n"),
        ("train.txt", "-DOCSTART- -X- O\n\nAda NNP B-PER\nwon VBD O\n\n\n# # O\n1 CD O"),
        ("a.tsv", "Ada\tB-PER\r\nwon\tO\r\n\t\r\n#\tO\r\n1\tO\r\n\r\n"),
        (
            "a.conllu",
            "# text = x\n1 Ada _ B-PER{0}\n2 won _ O{0}\n\n1-2 #1 _ _{0}\n1 # _ O{0}\n2 1 _ O{0}".format(" _" * 6),
        ),
    ],
)
def test_conll_is_read_as_tagged_sentences(saved, name, content):
    rows = read_rows(saved(name, content), usual_labels=["ner_tags"])
    assert (list(rows.inputs["text"]), list(rows.labels)) == (["Ada won", "# 1"], ["B-PER O", "O O"])


def test_prose_with_short_lines_or_a_tab_stays_prose(saved):
    lines = ["good morning", "thank you", "\tan indented line", "one\ttab"]
    assert texts_of(saved("a.txt", "\n\n".join(lines))) == lines


def test_the_first_visible_sheet_is_read(tmp_path):
    book = openpyxl.Workbook()
    for sheet, word in ((book.active, "hidden"), (book.create_sheet(), "shown")):
        for row in ["text", *[f"{word} row"] * 12]:
            sheet.append([row])
    book.active.sheet_state = "hidden"
    book.active = 1
    book.save(tmp_path / "a.xlsx")
    assert texts_of(tmp_path / "a.xlsx") == ["shown row"] * 12


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.jsonl.gz", "a.parquet.gz", "a.xlsx.gz"])
def test_no_copy_lies_in_the_temporary_folder_while_a_file_is_read(saved, tmp_path, monkeypatch, name):
    table, plain = pd.DataFrame(RECORDS), tmp_path / f"plain.{name.split('.')[1]}"
    {
        ".csv": table.to_csv,
        ".jsonl": lambda path: table.to_json(path, orient="records", lines=True),
        ".parquet": lambda path: duckdb.from_df(table).write_parquet(str(path)),
        ".xlsx": table.to_excel,
    }[plain.suffix](plain)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    chunks = read_every_row(saved(name, plain.read_bytes()), FileOptions())
    assert (list(next(chunks).cells["text"]), list(scratch.iterdir())) == (["so fine", "too long"], [])


def image_bytes(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize(("kind", "dtype", "white"), [("PNG", "u2", 65535), ("PPM", "u2", 65535), ("TIFF", "f4", 1)])
def test_a_deep_grey_image_equals_its_8_bit_twin(kind, dtype, white):
    greys = np.arange(256).reshape(16, 16)
    opened = Picture(image_bytes((greys * white / 255).astype(dtype), kind), "deep").open()
    np.testing.assert_array_equal(opened, np.stack([greys] * 3, 2))


def test_an_image_past_a_limit_is_refused_before_it_is_decoded(monkeypatch):
    with pytest.raises(InputError, match=r"1 x 20,000 pixels, and the limit"):
        Picture(image_bytes(np.zeros((20_000, 1), np.uint8))[:60], "thin").open()
    monkeypatch.setattr(limits, "MOST_PIXELS", 9999)
    with pytest.raises(InputError, match="over the limit of 9,999 pixels"):
        Picture(image_bytes(np.zeros((100, 100), np.uint8))[:60], "large").open()


@pytest.mark.parametrize("name", ["a.csv.gz", "a.txt.gz", "a.jsonl.gz", "a.conll.gz"])
def test_an_endless_line_is_refused_in_a_bounded_memory(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(b"text\n") + gzip.compress(b"word " * 200_000) * 1000)
    tracemalloc.start()
    try:
        message, (_, peak) = refusal(tmp_path / name), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "line 2 is over the limit of 10,000,000 characters" in message
    assert peak < 100e6


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", lambda: "text\nfine\n" + "a " * 2_500_001, "Row 2 of a.csv has a text of 5,000,002 characters"),
        ("a.csv", lambda: ",".join(f"c{place}" for place in range(100_000)) + "\n1\n", "limit of 10,000"),
        ("a.jsonl", lambda: "".join(f'{{"c{place}": 1}}\n' for place in range(20_000)), "limit of 2,000 more"),
        ("a.jsonl", lambda: '{"text": ' + "[" * 101 + "]" * 101 + "}", "limit of 100 levels"),
        ("a.jsonl", lambda: '{"text": ' + "[" * 20_000 + "]" * 20_000 + "}", "limit of 100 levels"),
        ("a.json", lambda: '[{"text": ' + "[" * 101 + "]" * 101 + "}]", "limit of 100 levels"),
    ],
)
def test_what_is_past_a_limit_is_refused_by_that_limit(saved, name, content, message):
    assert message in refusal(saved(name, content()))


@pytest.mark.parametrize(
    ("name", "start", "line"),
    [
        ("a.txt", "", "\n"),
        ("a.csv", "text\nso fine\n", "\n"),
        ("a.csv", "text,id\n", '"a\n",'),
        ("a.conll", "", "a O\n"),
    ],
)
def test_endless_lines_that_make_no_row_are_refused(saved, monkeypatch, name, start, line):
    monkeypatch.setattr(limits, "MOST_LINES_WITHOUT_A_ROW", 40_000)
    assert "limit of 40,000 lines" in refusal(saved(name, start + line * 100_000))
    assert len(read_sample(saved("b.csv", "text\n" + "so fine\n" * 100_000))) == 100_000


def test_a_book_in_one_cell_is_read_whole(saved):
    book = 'He said "no", twice.\n' * 160_000
    assert texts_of(saved("a.csv", pd.DataFrame({"id": [1], "text": [book]}).to_csv(index=False))) == [book]
