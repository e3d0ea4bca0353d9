"""A data file to a data frame, whole or in chunks."""

import glob
import gzip
import json
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd

from paring.data import conll
from paring.errors import InputError, first_line

LARGEST_FILE_BYTES = 20_000_000_000
LARGEST_WORKBOOK_BYTES = 500_000_000  # unpacked; it is read whole
_SAMPLE_BYTES = 300_000_000
CHUNK_ROWS = 8192
_MOST_CELLS_IN_A_NOTE = 10
_VECTOR_ROWS = 2048  # DuckDB's unit
_SETTINGS: dict[str, Any] = {"autoinstall_known_extensions": False, "enable_external_file_cache": False, "threads": 1}
_WHOLLY_SNIFFED_BYTES = 30_000_000

_Chunks = Iterator[pd.DataFrame]


def check_file(path: Path) -> Path:
    """Refuse what can't be a data file. Returns its name in lower case, without `.gz`."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, which only an image model takes as data. Give a file.")
    if not path.is_file():
        raise InputError(f"There is no file at {path}. Give a CSV, TSV, JSON Lines, Parquet, Excel or text file.")
    name = Path(path.name.lower().removesuffix(".gz"))
    if name.suffix not in _READERS:
        raise InputError(f"{path} must end in one of {', '.join(_READERS)}, with or without .gz.")
    return name


def read_sample(path: Path) -> pd.DataFrame:
    """The file's rows in their order; of a large file, a random sample that takes a bounded memory."""
    generator, share = np.random.default_rng(0), 1.0
    kept: list[tuple[pd.DataFrame, int]] = []

    def thinned(chunk: pd.DataFrame, share: float) -> tuple[pd.DataFrame, int]:
        some = chunk if share == 1 else chunk[generator.random(len(chunk)) < share].copy()
        images = sum(len(cell.get("bytes") or b"") for cell in some.to_numpy(object).flat if isinstance(cell, dict))
        return some, int(some.memory_usage(deep=True).sum()) + images

    count = 0
    for chunk in read_chunks(path):
        count += len(chunk)
        kept.append(thinned(chunk, share))
        while sum(size for _, size in kept) > _SAMPLE_BYTES:
            share /= 2
            for index, (some, _) in enumerate(kept):
                kept[index] = thinned(some, 0.5)
    sample = pd.concat([some for some, _ in kept], ignore_index=True)
    sample.attrs["sampled_from"] = count if share < 1 else None
    return sample


def read_chunks(path: Path) -> _Chunks:
    """The rows that aren't empty, a few thousand at a time. Cells of a text format stay as they were typed."""
    name, rows = check_file(path), 0
    try:
        with tempfile.TemporaryDirectory() as folder:
            plain = _unpack(path, Path(folder) / name) if path.suffix.lower() == ".gz" else path
            _check_size(plain.stat().st_size, LARGEST_FILE_BYTES)
            for chunk in _READERS[name.suffix](plain):
                if len(filled := _without_empty_rows(chunk)):
                    rows += len(filled)
                    yield filled.rename(columns=lambda column: str(column).strip())
    except (duckdb.Error, OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        kind = name.suffix[1:] if name.suffix in (".xlsx", ".parquet") else f"UTF-8 {name.suffix[1:]}"
        raise InputError(f"{path} can't be read as {kind} data: {_cause(error)}") from error
    if not rows:
        raise InputError(f"{path} has no rows.")


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"it is over the limit of {limit / 1e6:,.0f} MB, unpacked; give a part of it")


def _without_empty_rows(cells: pd.DataFrame) -> pd.DataFrame:
    return cells if cells.size and cells.iloc[:, 0].notna().all() else cells.dropna(how="all")


def _cause(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if "unicode" in line.lower()]
    hint = "Check that its lines all end alike and its quotes are closed." if "sniffing" in str(error) else ""
    return f"{first_line(error)} {lines[0] if lines else hint}".strip()


def _unpack(path: Path, target: Path) -> Path:
    with gzip.open(path) as packed, target.open("wb") as plain:
        while plain.tell() <= LARGEST_FILE_BYTES and (block := packed.read(1 << 20)):
            plain.write(block)
    return target


def _query(reader: str, options: str, path: Path) -> _Chunks:
    sql = f"FROM {reader}(?, hive_partitioning=false{options and ', '}{options})"
    with duckdb.connect(config=_SETTINGS) as connection:
        connection.execute("SET enable_progress_bar = false")  # it would be drawn among the results
        result = connection.execute(sql, [glob.escape(str(path.resolve()))])
        while len(chunk := result.fetch_df_chunk(CHUNK_ROWS // _VECTOR_ROWS)):
            yield chunk


def _delimited(path: Path) -> _Chunks:
    if path.stat().st_size > _WHOLLY_SNIFFED_BYTES:
        # DuckDB holds all the lines that it works the dialect out from. Quotes may first come after those.
        quote = ", quote='\"'" if path.suffix.lower() == ".csv" else ""
        yield from _sniffed(path, f"buffer_size=8000000{quote}")
        return
    with tempfile.TemporaryDirectory() as folder:
        # DuckDB takes one kind of line end, and a file that two systems wrote to has both.
        (alike := Path(folder) / path.name).write_bytes(path.read_bytes().replace(b"\r\n", b"\n"))
        yield from _sniffed(alike, "sample_size=-1")


def _sniffed(path: Path, dialect: str) -> _Chunks:
    options = f"header=false, all_varchar=true, allow_quoted_nulls=false, comment='', {dialect}"
    chunks = _query("read_csv", options, path)
    if (cells := next(chunks, None)) is None:
        return
    # A line with too few cells makes the whole file look like one column. Short lines can't be allowed from
    # the start, or a real single column would be split wherever a text has a semicolon.
    if cells.shape[1] == 1 and not re.fullmatch(r"[\w -]+", str(cells.iloc[0, 0])):
        chunks = _query("read_csv", f"{options}, null_padding=true, parallel=false", path)
        cells = next(chunks)
    yield (first := _below_header(_without_blank_lines(cells)))
    for cells in chunks:
        yield _without_blank_lines(cells).set_axis(first.columns, axis=1)


def _without_blank_lines(cells: pd.DataFrame) -> pd.DataFrame:
    """Nor the fence of a code block that the table was copied from."""
    spaces = cells.iloc[:, 0].astype("string").str.fullmatch(r"\s+|```\w*").fillna(False)
    return cells[~(spaces & cells.iloc[:, 1:].isna().all(axis=1))] if spaces.any() else cells


def _parquet(path: Path) -> _Chunks:
    return _query("read_parquet", "", path)


def _json_lines(path: Path) -> _Chunks:
    """A key that earlier lines had stays a column."""
    names: dict[str, None] = {}
    with path.open(encoding="utf-8-sig") as lines:
        records = (_record(line, number) for number, line in enumerate(lines, 1) if line.strip())
        while batch := list(islice(records, CHUNK_ROWS)):
            chunk = pd.DataFrame(batch, dtype=object)
            names |= dict.fromkeys(chunk.columns)
            yield chunk.reindex(columns=list(names))


def _record(line: str, number: int) -> dict[str, object]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"line {number} isn't a whole JSON object ({error.msg})") from error
    return record if isinstance(record, dict) else {"0": record}


def _text(path: Path) -> _Chunks:
    with path.open(encoding="utf-8-sig") as file:
        lines = (line.removesuffix("\n") for line in file if line.strip())
        while batch := list(islice(lines, CHUNK_ROWS)):
            yield pd.DataFrame({"text": batch})


def _conll(path: Path) -> _Chunks:
    with path.open(encoding="utf-8-sig") as lines:
        sentences = conll.sentences(lines)
        while batch := list(islice(sentences, CHUNK_ROWS)):
            yield pd.DataFrame(batch, columns=conll.COLUMNS)


def _excel(path: Path) -> _Chunks:
    """The first sheet that holds more than a note; or else the fullest."""
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(part.file_size for part in archive.infolist()), LARGEST_WORKBOOK_BYTES)
    sheets = []
    with pd.ExcelFile(path, engine="openpyxl") as book:
        for name in book.sheet_names:
            sheets.append(pd.read_excel(book, name, header=None, dtype=object, keep_default_na=False, na_values=[""]))
            if sheets[-1].count().sum() > _MOST_CELLS_IN_A_NOTE:
                break
    yield _below_header(max(sheets, key=lambda cells: cells.count().sum()))


def _below_header(cells: pd.DataFrame) -> pd.DataFrame:
    """The table under the first row that reaches its last column. A title above it stops short of that."""
    cells = cells.dropna(how="all")
    if cells.empty:
        return cells
    filled = cells.notna().sum()
    last = filled.index[filled * 2 >= filled.max()][-1]
    header = int(cells[last].notna().to_numpy().argmax())
    names = cells.iloc[header].fillna("").map(lambda name: str(name).strip())
    if (repeated := names[names.duplicated() & (names != "")]).size:
        raise InputError(f"two columns are named {repeated.iloc[0]!r}")
    unique = [name or f"column {number}" for number, name in enumerate(names, 1)]
    return cells.iloc[header + 1 :].set_axis(unique, axis=1)


_READERS: dict[str, Callable[[Path], _Chunks]] = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".parquet": _parquet,
    ".xlsx": _excel,
    ".txt": _text,
    ".conll": _conll,
}
