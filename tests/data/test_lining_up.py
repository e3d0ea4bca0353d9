"""`predict` gives a result for each row of its input, and commands say what they read."""

import io
import json
from pathlib import Path

import duckdb
import models
import numpy as np
import pandas as pd
import pytest
import transformers
from PIL import Image

import paring
from paring import InputError
from paring.cli.csv_output import write_csv
from paring.data.header import FileOptions
from paring.data.parts import Part, read_parts
from paring.options import Options
from paring.passes.job import prepare
from paring.serve.results import Predictions
from paring.tasks import Embedding

STORED = Path(__file__).parents[1] / "stored/format-1"
TEXTS = ["good1 word1", "bad1 word2 word3", "good2"]


@pytest.fixture(scope="module")
def classifier():
    return paring.load(STORED / "classifier", threads=1)


@pytest.fixture
def predicted(command, tmp_path):
    """The lines that `predict` prints for a file with this content."""

    def predict(name, content, *options, folder=STORED / "classifier"):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        status, text, said = command("predict", folder, "--data", tmp_path / name, *options)
        assert status == 0, said
        return text.split("\n")[:-1]

    return predict


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("a.csv", "text\n", "{}"),
        ("a.csv", "id,text\n", "1,{}"),
        ("a.txt", "", "{}"),
        ("a.jsonl", "", '{{"text":"{}"}}'),
    ],
)
def test_a_blank_line_between_rows_gives_a_blank_line(predicted, name, header, line):
    lines = [line.format(text) for text in TEXTS]
    names, *clean = predicted(name, header + "\n".join(lines))
    assert len(set(clean)) == 3
    spaced = predicted(name, "\n{}{}\n\n{}\n  \n\n{}\n\n\n".format(header, *lines))
    assert spaced == [names, clean[0], "", clean[1], "", "", clean[2]]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.parquet", "a.xlsx"])
def test_a_missing_text_gives_empty_cells(predicted, classifier, tmp_path, name):
    table, path = pd.DataFrame({"text": [None, TEXTS[0], None, TEXTS[1]]}), tmp_path / name
    {
        ".csv": lambda: table.to_csv(path, index=False),
        ".jsonl": lambda: table.to_json(path, orient="records", lines=True),
        ".json": lambda: table.to_json(path, orient="records"),
        ".parquet": lambda: duckdb.from_df(table).write_parquet(str(path)),
        ".xlsx": lambda: table.to_excel(path, index=False),
    }[path.suffix]()
    names, first, second = predicted("clean.txt", "\n".join(TEXTS[:2]))
    assert predicted(name, None) == [names, ",", first, ",", second]
    for given in (path, table, table.text):
        assert list(classifier.predict(given)[::2]) == [None, None]
        np.testing.assert_array_equal(classifier.outputs(given)[1::2], classifier.outputs(TEXTS[:2]))


def test_kept_columns_line_up_across_chunks_that_hold_no_text(predicted, monkeypatch):
    monkeypatch.setattr("paring.data.chunks.CHUNK_ROWS", 32)
    texts = [TEXTS[row % 3] if 70 < row < 90 or row == 170 else None for row in range(250)]
    table = pd.DataFrame({"ID": [f"{row:04}" for row in range(250)], "text": texts, "label": 'a "b",\rc'})
    lines = predicted("a.csv", table.to_csv(index=False), "--keep-column", "id", "--keep-column", "label")
    printed = pd.read_csv(io.StringIO("\n".join(lines)), dtype={"ID": str})
    assert list(printed.columns) == ["label", "score", "ID", "input_label"]
    assert (list(printed.ID), list(printed.input_label)) == (list(table.ID), list(table.label))
    scores = {text: float(line.split(",")[1]) for text in TEXTS for line in predicted("b.txt", text)[1:]}
    np.testing.assert_allclose(printed.score, table.text.map(scores), rtol=1e-3)


def test_python_keeps_columns_and_takes_the_options_of_a_file(classifier, tmp_path):
    (tmp_path / "a.csv").write_text("7;good1 café\n8;\n9;bad1 word2\n", "cp1252")
    (columns,) = classifier.columns(tmp_path / "a.csv", keep_column="1", encoding="cp1252", no_header=True)
    assert list(columns["column 1"]) == ["7", "8", "9"]
    assert list(np.isnan(columns["score"])) == [False, True, False]


def test_a_table_model_lines_up_and_takes_columns_by_place(predicted):
    folder = STORED / "table"
    order = paring.load(folder).encoder.inputs.order
    rows = [{"spend": spend, "plan": "a", "joined": "2024-01-31"} for spend in ("1", "-2.5")]
    first, second = (",".join(row.get(name, "0") for name in order) for row in rows)
    _, *clean = predicted("a.csv", "\n".join([",".join(order), first, second]), folder=folder)
    content = "\n".join([first, "", "," * (len(order) - 1), second]).encode("utf-16")
    options = ["--no-header", "--encoding", "utf-16", "--keep-column", order.index("spend") + 1]
    assert predicted("a.csv", content, *options, folder=folder)[1:] == [f"{clean[0]},1", "", ",,", f"{clean[1]},-2.5"]


def test_a_folder_of_images_names_each_file(tmp_path):
    (tmp_path / "cats").mkdir()
    for name in ("b.png", "cats/a.png"):
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    (part,) = read_parts(tmp_path, FileOptions(), images=True)
    assert {name: list(cells) for name, cells in part.kept.items()} == {"file": ["b.png", "cats/a.png"]}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("reviews.csv", r"name of a file\. Give pathlib\.Path"),
        ([None, "x"], r"row 0 is missing \(None\)"),
        (["x", float("nan")], "row 1 is missing"),
        (["x", "cut \ud83d"], "Row 1 .* half of an emoji"),
        (pd.DataFrame({"body": ["so fine", "too long"], "text": ""}), "'text' of the data is empty.* 'body', 'text'"),
    ],
)
def test_an_input_that_is_no_text_is_named(classifier, inputs, message):
    with pytest.raises(InputError, match=message):
        classifier.predict(inputs)


def test_a_sentence_that_ends_like_a_file_is_a_text(classifier):
    assert len(classifier.predict("I lost my notes.txt")) == 1


def test_commands_show_the_columns_and_a_row_and_the_library_is_silent(command, classifier, tmp_path, capsys):
    (file := tmp_path / "a.csv").write_text("id,Body,Label\n1,good1 \x1b[2J,True\n2,bad1 word2,False\n3,a b,True\n")
    shown = "Reading a.csv: text from 'Body'{}. First row: 'good1 \\x1b[2J'{}\n"
    assert command("predict", STORED / "classifier", "--data", file)[2] == shown.format("", "")
    status, text, said = command("evaluate", STORED / "classifier", "--data", file, "--json")
    assert (status, said) == (0, shown.format("; labels from 'Label'", ", 'True'"))
    is_true = classifier.outputs(file).argmax(1) == 1
    assert json.loads(text)["score"] == pytest.approx(100 * np.mean(is_true == [True, False, True]))
    assert capsys.readouterr() == ("", "")


def test_an_embedder_takes_the_texts_of_pairs_singly(tmp_path):
    firsts, seconds = models.reviews(150, 1)[0], models.reviews(150, 2)[0]
    file = tmp_path / "a.csv"
    pd.DataFrame({"sentence1": firsts, "sentence2": seconds, "score": 2.5}).to_csv(file, index=False, encoding="utf-16")
    encoder = transformers.BertModel(transformers.BertConfig(**models.BERT_SIZES))
    job = prepare(encoder, file, None, Options(task="embedding", encoding="utf-16", tokenizer=models.tokenizer()))
    assert (job.encoder.inputs.pairs, job.labels, list(job.train.inputs)) == (False, None, ["text"])
    assert all(set(texts) & set(job.train.inputs["text"]) for texts in (firsts, seconds))

    model = paring.load(STORED / "classifier", threads=1)
    model.task = Embedding()  # its logits will do for embeddings
    (columns,) = model.columns(file, encoding="utf-16")
    for name, texts in (("sentence1", firsts), ("sentence2", seconds)):
        np.testing.assert_allclose(columns[f"{name}_embedding_1"], model.predict(texts)[:, 1], atol=1e-4)


def printed_results(capsys, *chunks):
    rows = len(next(iter(chunks[0].values())))
    write_csv(Predictions(chunk, Part(None, np.ones(rows, bool), np.zeros(rows, bool))) for chunk in chunks)
    return capsys.readouterr().out


def test_a_text_cannot_become_a_formula(capsys):
    columns = {"label": np.array(["=1+1", "-1", "-1+A1"], object), "score": np.array([-0.5, 1, 0])}
    assert printed_results(capsys, columns) == "label,score\n'=1+1,-0.5\n-1,1.0\n'-1+A1,0.0\n"


def test_numbers_alone_are_printed_exactly(capsys):
    values = np.random.default_rng(0).normal(size=(3, 50)).astype(np.float32) ** 9
    text = printed_results(capsys, *(dict(zip("abc", part, strict=True)) for part in np.split(values, 2, 1)))
    np.testing.assert_array_equal(pd.read_csv(io.StringIO(text), dtype=np.float32), values.T)


def test_table_commands_and_estimators_take_the_options_of_a_file(command, tmp_path):
    rows = [f"{row % 7};{'é' if row % 2 else 'a'};{row % 2}" for row in range(40)]
    (file := tmp_path / "a.csv").write_text("\n".join(rows), "cp1252")
    encoder = paring.ScarfEncoder(encoding="cp1252", no_header=True, pretrain_steps=1, width=8, depth=1).fit(file)
    assert len(encoder.transform(file)) == 40
    options = ["table", "fit", file, "--encoding", "cp1252", "-o", tmp_path / "out", "--target"]
    assert "--no-header" in command(*options, "3")[2]
    assert "it has 'column 1', 'column 2', 'column 3'" in command(*options, "4", "--no-header")[2]
