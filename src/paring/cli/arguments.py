"""What the commands have in common, and their flags, which are made from the options' declarations."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from paring.options import Flag, flag_of

BAD_INPUT, NOT_MET = 2, 3


def option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text)


def with_flags(options_type: Any = None) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Lets a command's parameters be declared as options are, and adds those of the `options_type` as `**flags`."""

    def with_signature(command: Callable[..., None]) -> Callable[..., None]:
        own = [given for given in inspect.signature(command).parameters.values() if given.kind != given.VAR_KEYWORD]
        declared = inspect.signature(options_type).parameters.values() if options_type else ()
        parameters = [_for_typer(given) for given in (*own, *filter(_flag_in, declared))]
        vars(command)["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {given.name: given.annotation for given in parameters}
        return command

    return with_signature


def _flag_in(parameter: inspect.Parameter) -> Flag | None:
    return next((part for part in get_args(parameter.annotation) if isinstance(part, Flag)), None)


def _for_typer(parameter: inspect.Parameter) -> inspect.Parameter:
    if (flag := _flag_in(parameter)) is None:
        return parameter
    typed, names = flag.typed or get_args(parameter.annotation)[0], filter(None, [flag_of(parameter.name), flag.also])
    return parameter.replace(annotation=Annotated[typed, option(flag.help, *names)])


Output = Annotated[Path, option("The folder to write.", "--output", "-o")]
KeepColumn = Annotated[list[str] | None, option("A column to copy to the output; may be repeated.")]
Json = Annotated[bool, option("Print the measurements as JSON.", "--json")]
