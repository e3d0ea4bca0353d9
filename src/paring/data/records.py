"""JSON Lines and JSON arrays: an object for each row."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, Any

import numpy as np
import pandas as pd

from paring.data import limits
from paring.data.chunks import CHUNK_ROWS, Chunk, check_columns, in_batches, in_groups, rows_in_chunk
from paring.data.lines import Lines, as_start_of_file, check_size
from paring.errors import InputError

_Record = dict[str, Any]
_BLANK_LINE: _Record = {}
_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_DECODER = json.JSONDecoder()
_BLOCK_CHARACTERS = 1 << 24


def read_json_lines(lines: Lines) -> Iterator[Chunk]:
    return _in_chunks(_records(lines), lines)


def read_json(file: IO[str]) -> Iterator[Chunk]:
    """An array of rows, alone or under one key; columns, as pandas writes them; or one row after another."""
    blocks, size = [], 0
    while block := file.read(_BLOCK_CHARACTERS):
        blocks.append(block)
        check_size(size := size + len(block), limits.LARGEST_JSON)
    text = as_start_of_file("".join(blocks))
    del blocks
    values, end = [], _after_space(text, 0)
    while end < len(text):
        value, end = _decode(text, end, 1)
        values.append(value)
        end = _after_space(text, end)
    rows = _rows_within(values[0]) if len(values) == 1 else values
    has_surrogates = bool(_SURROGATE.search(text))
    for number, row in enumerate(rows, 1):
        _check_nesting(row, f"row {number:,}")
        if has_surrogates:
            _check_characters(row, f"row {number:,}")
    return _in_chunks(map(_as_record, rows), None)


def _after_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


def _rows_within(value: Any) -> list[Any]:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    if len(lists) > 1:
        raise InputError(f"it holds several arrays of rows among {', '.join(list(value)[:10])}. Save one by itself")
    if lists:
        return lists[0]
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [dict(zip(map(str, value["columns"]), row, strict=True)) for row in value["data"]]
    if {type(item) for item in value.values()} not in ({dict}, {list}):
        return [value]
    if all(key.isdigit() for key in value):
        return list(value.values())
    rows: dict[Any, _Record] = {}
    for name, column in value.items():
        for index, cell in column.items() if isinstance(column, dict) else enumerate(column):
            rows.setdefault(index, {})[name] = cell
    return list(rows.values())


def _records(lines: Iterable[str]) -> Iterator[_Record]:
    blank_lines = 0
    for number, line in enumerate(lines, 1):
        if not (text := line.strip()):
            blank_lines += 1
            continue
        if blank_lines:
            yield from [_BLANK_LINE] * blank_lines if blank_lines < number - 1 else []
            blank_lines = 0
        value, end = _decode(text, 0, number)
        if end < len(text):
            raise InputError(f"line {number:,} goes on after its JSON object. Give each object a line of its own")
        if type(value) is list and value and isinstance(value[0], dict):
            raise InputError(f"line {number:,} is an array of objects. Give the file a name that ends in .json")
        if end > 2 * limits.DEEPEST_NESTING and text.count("{") + text.count("[") > limits.DEEPEST_NESTING:
            _check_nesting(value, f"line {number:,}")
        if "\\" in text and _SURROGATE.search(text):
            _check_characters(value, f"line {number:,}")
        yield value if type(value) is dict else _as_record(value)


def _decode(text: str, start: int, first_line: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        spans_lines = len(text) == 1 and text in "[{"
        fix = "Give a file whose JSON spans lines a name that ends in .json" if spans_lines else "Repair or remove it"
        near = text[max(start, error.pos - 20) : error.pos + 20]
        raise InputError(
            f"line {first_line + error.lineno - 1:,} isn't valid JSON near {near!r} ({error.msg}). {fix}"
        ) from error
    except RecursionError as error:
        raise _too_deep(f"the value on line {first_line:,}") from error


def _as_record(value: Any) -> _Record:
    return value if isinstance(value, dict) else {"0": value} if value is not None else {}


def _too_deep(place: str) -> InputError:
    return InputError(f"{place} is nested deeper than the limit of {limits.DEEPEST_NESTING} levels. Flatten it")


def _check_nesting(value: Any, place: str) -> None:
    level = [value]
    for _ in range(limits.DEEPEST_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [item for outer in containers for item in (outer.values() if isinstance(outer, dict) else outer)]
    raise _too_deep(place)


def _check_characters(value: Any, place: str) -> None:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise InputError(f"{place} holds {half}, half of an emoji or another character. Remove that half") from error


def _in_chunks(records: Iterable[_Record], lines: Lines | None) -> Iterator[Chunk]:
    """A key that earlier rows had stays a column."""
    names: dict[str, None] = {}
    fullest = 0
    for groups in in_batches(in_groups(records), CHUNK_ROWS, lines):
        batch = list(chain.from_iterable(groups))
        names |= dict.fromkeys(chain.from_iterable(batch))
        check_columns(len(names))
        fullest = max(fullest, *map(len, batch))
        if len(names) > fullest + limits.MOST_EXTRA_KEYS:
            raise InputError(
                f"its objects have {len(names):,} different keys, over the limit of {limits.MOST_EXTRA_KEYS:,} more "
                "than the fullest has. Give every row the same keys"
            )
        for some in in_groups(batch, rows_in_chunk(len(names))):
            columns = {name: np.fromiter([record.get(name) for record in some], object) for name in names}
            cells = pd.DataFrame(columns, index=pd.RangeIndex(len(some)), dtype=object)
            yield Chunk(cells, np.array([record is _BLANK_LINE for record in some]))
