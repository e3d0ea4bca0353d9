"""What the commands have in common."""

from pathlib import Path
from typing import Annotated, Any

import typer

BAD_INPUT, NOT_MET = 2, 3


def option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text)


Output = Annotated[Path, option("The folder to write.", "--output", "-o")]
Json = Annotated[bool, option("Print the measurements as JSON.", "--json")]
