"""A data file to a data frame, whole or in chunks."""

import csv
import glob
import gzip
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from paring.data import conll, limits
from paring.data.chunks import Chunk, check_columns, in_chunks, in_groups, rows_in_chunk
from paring.data.delimited import read_delimited
from paring.data.header import FileOptions
from paring.data.lines import Lines, check_size, is_gzipped, open_text
from paring.data.records import read_json, read_json_lines
from paring.data.workbooks import read_workbook
from paring.errors import InputError, first_line

_CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".bio")
SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx", ".txt", *_CONLL_SUFFIXES)
AS_USUAL = FileOptions()

SAMPLE_BYTES = 300_000_000
_VECTOR_ROWS = 2048  # DuckDB's unit
_DUCKDB_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "enable_external_file_cache": False,
    "temp_directory": "",  # nothing spills to a disk
    "threads": 1,
}
# What a damaged file raises. The last three are openpyxl's, for a part that is missing or isn't XML.
_DAMAGE = (OSError, EOFError, ValueError, csv.Error, zlib.error, zipfile.BadZipFile, KeyError, SyntaxError, TypeError)


def suffix_of(path: Path) -> str:
    """In lower case, and without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_file(path: Path) -> None:
    """Refuse what can't be a data file."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, which only an image model takes as data. Give a file.")
    if not path.is_file():
        raise InputError(f"There is no file at {path}. Give a CSV, TSV, JSON, Parquet, Excel, CoNLL or text file.")
    if suffix_of(path) not in SUFFIXES:
        raise InputError(f"{path} must end in one of {', '.join(SUFFIXES)}, with or without .gz.")


def read_sample(path: Path, options: FileOptions = AS_USUAL) -> pd.DataFrame:
    """The file's rows in their order; of a large file, a random sample that takes a bounded memory."""
    generator, share = np.random.default_rng(0), 1.0
    kept: list[tuple[pd.DataFrame, int]] = []

    def thinned(chunk: pd.DataFrame, share: float) -> tuple[pd.DataFrame, int]:
        some = chunk if share == 1 else chunk[generator.random(len(chunk)) < share].copy()
        return some, _size(some)

    count = 0
    for chunk in read_chunks(path, options):
        count += len(chunk)
        kept.append(thinned(chunk, share))
        while sum(size for _, size in kept) > SAMPLE_BYTES:
            share /= 2
            for index, (some, _) in enumerate(kept):
                kept[index] = thinned(some, 0.5)
    sample = pd.concat([some for some, _ in kept], ignore_index=True)
    sample.attrs["sampled_from"] = count if share < 1 else None
    return sample


def _size(chunk: pd.DataFrame) -> int:
    """In bytes, with the images that cells hold."""
    size = int(chunk.memory_usage(deep=True).sum())
    for _, column in chunk.items():
        if column.dtype == object and dict in set(map(type, cells := column.tolist())):
            size += sum(len(cell.get("bytes") or b"") for cell in cells if isinstance(cell, dict))
    return size


def read_chunks(path: Path, options: FileOptions = AS_USUAL) -> Iterator[pd.DataFrame]:
    """The rows that aren't empty, a few thousand at a time. Cells of a text format stay as they were typed."""
    is_empty = True
    for chunk in read_every_row(path, options):
        if len(filled := chunk.filled_rows()):
            is_empty = False
            yield filled
    if is_empty:
        raise InputError(f"{path} has no rows that hold anything.")


def read_every_row(path: Path, options: FileOptions = AS_USUAL) -> Iterator[Chunk]:
    """With the empty rows and the blank lines between the others, so that results can line up with the file."""
    check_file(path)
    is_empty = True
    try:
        check_size(path.stat().st_size, limits.LARGEST_FILE)
        for chunk in _read(path, options):
            is_empty = False
            yield chunk
    except UnicodeError as error:
        raise InputError(
            f"{path} isn't in the encoding {options.encoding or 'UTF-8'}. Name its own with --encoding: Excel on "
            "Windows writes cp1252, or utf-16 for Unicode text."
        ) from error
    except InputError as error:
        raise InputError(f"{path} can't be read: {error}.") from error
    except _DAMAGE as error:
        raise InputError(f"{path} can't be read as {suffix_of(path)[1:]} data: {first_line(error)}") from error
    if is_empty:
        raise InputError(f"{path} has no rows.")


def _read(path: Path, options: FileOptions) -> Iterator[Chunk]:
    suffix = suffix_of(path)
    if suffix == ".parquet":
        with _unpacked(path, limits.LARGEST_FILE) as file:
            yield from _read_parquet(f"/dev/fd/{file.fileno()}" if is_gzipped(path) else str(path.resolve()))
    elif suffix == ".xlsx":
        with _unpacked(path, limits.LARGEST_WORKBOOK) as file:
            yield from read_workbook(file, options)
    else:
        with open_text(path, options.encoding) as text:
            yield from read_json(text) if suffix == ".json" else _read_lines(Lines(text), suffix, options)


@contextmanager
def _unpacked(path: Path, limit: int) -> Iterator[IO[bytes]]:
    """For the formats that are read from their end. The unpacked file has no name, so it goes with the process."""
    if not is_gzipped(path):
        with path.open("rb") as file:
            yield file
        return
    with gzip.open(path) as packed, tempfile.TemporaryFile() as plain:
        while block := packed.read(1 << 20):
            plain.write(block)
            check_size(plain.tell(), limit)
        plain.seek(0)
        yield plain


def _read_parquet(name: str) -> Iterator[Chunk]:
    import duckdb

    try:
        with duckdb.connect(config=_DUCKDB_SETTINGS) as connection:
            connection.execute("SET enable_progress_bar = false")  # it would be drawn among the results
            schema = connection.execute("SELECT num_children FROM parquet_schema(?) LIMIT 1", [glob.escape(name)])
            check_columns(columns := schema.fetchall()[0][0])
            result = connection.execute("FROM read_parquet(?, hive_partitioning=false)", [glob.escape(name)])
            while len(cells := result.fetch_df_chunk(max(1, rows_in_chunk(columns) // _VECTOR_ROWS))):
                yield Chunk.of(cells.rename(columns=str.strip))
    except duckdb.Error as error:
        raise ValueError(first_line(error)) from error


def _read_lines(lines: Lines, suffix: str, options: FileOptions) -> Iterator[Chunk]:
    if suffix in (".jsonl", ".ndjson"):
        return read_json_lines(lines)
    if suffix in _CONLL_SUFFIXES or (suffix != ".csv" and conll.looks_like_conll(lines.head)):
        return in_chunks(in_groups(conll.sentences(lines)), conll.COLUMNS, lines)
    if suffix != ".txt" or _has_columns(lines.head, options):
        return read_delimited(lines, options, "," if suffix == ".csv" else "\t")
    rows = ([line.rstrip("\r\n")] if line.strip() else [] for line in lines)
    return in_chunks(in_groups(dropwhile(lambda row: not row, rows)), ["text"], lines)


def _has_columns(head: list[str], options: FileOptions) -> bool:
    """Whether a text file is a table: most of its lines have a tab between cells, or its first names columns."""
    filled = [line.strip() for line in head if line.strip()]
    if sum("\t" in line for line in filled) > len(filled) / 2:
        return True
    headers = [line.replace('"', "").split(separator) for line in filled[:1] for separator in ",\t;|"]
    return any(
        len(names) > 1 and options.count_known(names) and not any(" " in name.strip() for name in names)
        for names in headers
    )
