"""Whatever pandas writes reads back with the same rows and cells."""

import random

import duckdb
import numpy as np
import pandas as pd
import pytest

from paring.data import cells, chunks
from paring.data.files import read_every_row
from paring.errors import InputError

PIECES = [
    *"abc XYZ 019",
    *",;|'\"\\#=-",
    '""',
    "\t",
    "\n",
    "\r\n",
    "é",
    "日本",
    "🙂",
    "\u2028",
    "NA",
    "null",
    "good film",
]
NAMES = ["text", "label", "Review body", "a,b", 'say "so"', "größe", "notes; more", "x|y", "kind"]


def random_frame(chance, pieces):
    """A column of IDs or texts, and up to four more. Any cell may be missing, but not all of the last row."""

    def text():
        return "".join(chance.choices(pieces, k=chance.randint(0, 6))).join(chance.choice([("a", ""), ("", "z")]))

    def number():
        return chance.choice([chance.randint(-999, 999), chance.randint(-9999, 9999) / 4 + 0.125])

    count = chance.choice([1, 2, 5, 40, 150])
    names = [chance.choice(["id", "sentence"]), *chance.sample(NAMES, chance.randint(0, 4))]
    chance.shuffle(names)
    columns = {}
    for name in names:
        make, share_missing = chance.choice([text, text, number]), chance.choice([0, 0, 0.3])
        columns[name] = [None if chance.random() < share_missing else make() for _ in range(count - 1)] + [make()]
    return pd.DataFrame(columns, dtype=object)


def as_texts(frame):
    return [[None if pd.isna(cell) else str(cell) for cell in row] for row in frame.to_numpy(object)]


def write_parquet(frame, path):
    duckdb.from_df(pd.DataFrame(as_texts(frame), columns=frame.columns, dtype=object)).write_parquet(str(path))


def without(*left_out):
    return [piece for piece in PIECES if piece not in left_out]


WRITERS = {
    "commas.csv": (lambda frame, path: frame.to_csv(path, index=False), PIECES, 150),
    "semicolons.csv.gz": (lambda frame, path: frame.to_csv(path, index=False, sep=";"), PIECES, 100),
    "windows.csv": (lambda frame, path: frame.to_csv(path, index=False, lineterminator="\r\n"), PIECES, 50),
    # A cell with both tabs and line breaks can make lines that are each a whole row, and those are read as rows.
    "breaks.tsv": (lambda frame, path: frame.to_csv(path, index=False, sep="\t"), without("\t"), 100),
    "tabs.tsv": (lambda frame, path: frame.to_csv(path, index=False, sep="\t"), without("\n", "\r\n"), 50),
    "lines.jsonl": (lambda frame, path: frame.to_json(path, orient="records", lines=True), PIECES, 50),
    "array.json": (lambda frame, path: frame.to_json(path, orient="records", force_ascii=False), PIECES, 20),
    "columns.json": (lambda frame, path: frame.to_json(path), PIECES, 20),
    "a.parquet": (write_parquet, PIECES, 15),
    "a.xlsx": (lambda frame, path: frame.to_excel(path, index=False), without("=", "\r\n"), 20),
}


@pytest.mark.parametrize("name", WRITERS)
def test_any_frame_reads_back_with_the_same_rows_and_cells(tmp_path, monkeypatch, name):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 64)
    write, pieces, tries = WRITERS[name]
    for seed in range(tries):
        frame = random_frame(random.Random(seed), pieces)
        write(frame, tmp_path / name)
        read = pd.concat([chunk.cells for chunk in read_every_row(tmp_path / name)])
        assert (list(read.columns), as_texts(read)) == (list(frame.columns), as_texts(frame)), f"seed {seed}"


def test_any_cell_gives_a_value_or_a_message():
    chance = random.Random(0)
    pieces = [*"0123456789,.-+/:e %$()'T_", "jan", "13", "2024", "\u0663", "\u00b2", "9" * 400]
    others = [None, True, 10**400, [1], {"a": 1}, np.array([1, 2]), b"x", pd.NaT, "13/01/2024"]
    for _ in range(150):
        typed = ["".join(chance.choices(pieces, k=chance.randint(1, 7))), *chance.sample(others, 3)]
        column = pd.Series(np.fromiter(typed, object), name="cell")
        spelling = cells.Spelling().seen_in(column.to_frame())
        for read in (cells.numbers, cells.days):
            try:
                assert read(column, spelling).shape == (4,)
            except InputError as error:
                assert "'cell'" in str(error)


@pytest.mark.parametrize("typed", ["5'11", "1 2", "5%5", "1$2", "2020_01"])
@pytest.mark.parametrize("beside", ["1", "n/a"])
def test_a_mark_between_digits_makes_no_number(typed, beside):
    assert np.isnan(cells.numbers(pd.Series([typed, beside], dtype=object), cells.Spelling())[0])
