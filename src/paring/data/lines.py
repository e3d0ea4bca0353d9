"""A file, gzipped or not, to lines of text."""

import gzip
import io
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

from paring.data import limits
from paring.errors import InputError

_BLOCK_CHARACTERS = 1 << 15
_HEAD_LINES = 100
_HEAD_CHARACTERS = 1_000_000


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def open_text(path: Path, encoding: str | None) -> IO[str]:
    """Line ends are left as they are."""
    opener = gzip.open if is_gzipped(path) else open
    try:
        return opener(path, "rt", encoding=encoding or "utf-8", newline="")
    except LookupError as error:
        raise InputError(f"--encoding takes a name such as utf-8, utf-16 or cp1252; got {encoding!r}") from error


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"it is over the limit of {limit / 1e6:,.0f} MB, unpacked. Give a part of it")


def as_start_of_file(text: str) -> str:
    """Without a byte-order mark."""
    if "\0" in text[:2]:
        raise UnicodeError("every other byte is zero")  # UTF-16 without a mark can be valid UTF-8
    return text.removeprefix("\ufeff")


class Lines:
    """A file's lines, to go through once. `head` holds the first ones, and `characters` counts those read so far."""

    def __init__(self, file: IO[str]) -> None:
        self.characters = 0
        self._count = self._count_at_last_row = 0
        self._rest = chain.from_iterable(self._blocks(file))
        self.head = [as_start_of_file(line) for line in islice(self._rest, 1)]
        while len(self.head) < _HEAD_LINES and self.characters < _HEAD_CHARACTERS and (line := next(self._rest, "")):
            self.head.append(line)

    def __iter__(self) -> Iterator[str]:
        return chain(self.head, self._rest)

    def note_row(self) -> None:
        """Called as rows come of the lines, so that endless empty lines, or an endless row, can be refused."""
        self._count_at_last_row = self._count

    def _blocks(self, file: IO[str]) -> Iterator[list[str]]:
        """Only a block's last line can be long, and no more of that is read than the limit."""
        while text := file.read(_BLOCK_CHARACTERS):
            text += file.readline(limits.LONGEST_LINE)
            lines = io.StringIO(text, newline="").readlines()
            self._count += len(lines)
            self.characters += len(text)
            if len(lines[-1]) > limits.LONGEST_LINE:
                raise InputError(
                    f"line {self._count:,} is over the limit of {limits.LONGEST_LINE:,} characters. Split or remove it"
                )
            if self._count - self._count_at_last_row > limits.MOST_LINES_WITHOUT_A_ROW:
                raise InputError(
                    f"it goes on without a whole row for over the limit of {limits.MOST_LINES_WITHOUT_A_ROW:,} lines. "
                    "Remove its empty lines, or close the quote that is open"
                )
            check_size(self.characters, limits.LARGEST_FILE)
            yield lines
