"""The columns that were chosen and one row as it was read, for a command to show. The library prints nothing."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_MOST_COLUMNS = 12
_MOST_CHARACTERS = 80

_listener: ContextVar[Callable[[str, str], None] | None] = ContextVar("listener", default=None)


@contextmanager
def previews_to(show: Callable[[str], None]) -> Iterator[None]:
    """`show` gets a line for each choice of columns, however often the file is read."""
    shown: set[str] = set()

    def listener(choice: str, row: str) -> None:
        if choice not in shown:
            shown.add(choice)
            show(f"{choice} First row: {row}")

    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def preview(origin: str, table: "pd.DataFrame", roles: Mapping[str, list[str]]) -> None:
    """`roles` are the table's columns by what they are read as, such as "text" or "labels"."""
    if (listener := _listener.get()) is None or not len(table):
        return
    choices = [f"{role} from {_listed(list(map(repr, names)))}" for role, names in roles.items() if names]
    choices += [f"no {role}" for role, names in roles.items() if not names]
    chosen = [name for names in roles.values() for name in names]
    row = int(table[chosen[0]].notna().to_numpy().argmax())
    first = [table[name].iloc[row : row + 1] for name in chosen[:_MOST_COLUMNS]]
    cells = [_shown(cell.iloc[0]) if cell.count() else "(empty)" for cell in first]
    listener(f"Reading {origin}: {'; '.join(choices)}.", ", ".join(cells) + ", ..." * (len(chosen) > len(cells)))


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_COLUMNS
    return ", ".join(names[:_MOST_COLUMNS]) + (f" and {more:,} more" if more > 0 else "")


def _shown(cell: Any) -> str:
    """On one line, and with nothing that a terminal would act on."""
    if isinstance(cell, Mapping) and cell.get("bytes"):
        cell = cell["bytes"]
    if isinstance(cell, bytes | bytearray):
        return f"({len(cell):,} bytes)"
    text = str(cell)
    return repr(text[:_MOST_CHARACTERS]) + "..." * (len(text) > _MOST_CHARACTERS)
