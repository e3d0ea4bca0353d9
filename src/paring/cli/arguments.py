"""What the commands have in common."""

from pathlib import Path
from typing import Annotated, Any

import typer

BAD_INPUT, NOT_MET = 2, 3


def option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text)


Output = Annotated[Path, option("The folder to write.", "--output", "-o")]
Encoding = Annotated[str | None, option("The encoding of a text file, such as cp1252 or utf-16; by default UTF-8.")]
NoHeader = Annotated[bool, option("The file's first row is data. Its columns go by number, from 1.", "--no-header")]
KeepColumn = Annotated[list[str] | None, option("A column to copy to the output; may be repeated.")]
Json = Annotated[bool, option("Print the measurements as JSON.", "--json")]
