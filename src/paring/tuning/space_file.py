"""A search space written in TOML."""

import math
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optuna.trial import BaseTrial

from paring.errors import InputError, first_line

MOST_BYTES = 1_000_000
_LARGEST = 1e100
_MOST_STEPS = 1e12  # beyond this, a float can't tell neighbouring values apart reliably
_KEYS = ("type", "low", "high", "log", "step", "choices", "when")
_TYPES = {"float": "float", "int": "int", "integer": "int", "categorical": "categorical"}
_NAME = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True, kw_only=True)
class Parameter:
    name: str
    type: str
    low: float = 0
    high: float = 0
    log: bool = False
    step: float | None = None
    choices: Sequence[Any] = ()
    when: tuple[str, Sequence[Any]] | None = None  # it is used only if that parameter has one of these values


def suggest(parameters: Sequence[Parameter], trial: BaseTrial) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for parameter in parameters:
        if parameter.when and values.get(parameter.when[0]) not in parameter.when[1]:
            continue
        if parameter.type == "categorical":
            values[parameter.name] = trial.suggest_categorical(parameter.name, parameter.choices)
        elif parameter.type == "int":
            values[parameter.name] = trial.suggest_int(
                parameter.name,
                int(parameter.low),
                int(parameter.high),
                step=int(parameter.step or 1),
                log=parameter.log,
            )
        else:
            values[parameter.name] = trial.suggest_float(
                parameter.name, parameter.low, parameter.high, step=parameter.step, log=parameter.log
            )
    return values


def read_space(path: Path) -> list[Parameter]:
    """The parameters, each after the one that it depends on."""
    if not path.is_file() or path.stat().st_size > MOST_BYTES:
        raise InputError(f"--space must be a TOML file of at most 1 MB, and {path} isn't.")
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} isn't TOML in UTF-8: {first_line(error)}.") from error
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. A parameter is one list or one table.") from None
    if not tables:
        raise InputError(f"{path} has no parameters. Write one as: rate = {{ low = 0.001, high = 1.0, log = true }}")
    left: dict[str, Parameter] = {}
    for name, table in tables.items():
        try:
            left[name] = _parameter(name, table)
        except ValueError as error:
            raise InputError(f"In {path}, {name!r:.80} {error!s:.200}.") from None
    ordered: dict[str, Parameter] = {}
    while ready := [parameter for parameter in left.values() if not parameter.when or parameter.when[0] in ordered]:
        for parameter in ready:
            if parameter.when and (
                never := [value for value in parameter.when[1] if not _can_be(ordered[parameter.when[0]], value)]
            ):
                raise InputError(
                    f"In {path}, {parameter.name!r} needs {parameter.when[0]} to be {never[0]!r}, which it never is."
                )
            ordered[parameter.name] = left.pop(parameter.name)
    if left:
        raise InputError(f"In {path}, the `when` of {next(iter(left))!r} names no parameter, or goes in a circle.")
    return list(ordered.values())


def _can_be(parameter: Parameter, value: Any) -> bool:
    if parameter.type == "int":
        return type(value) is int and value in range(
            int(parameter.low), int(parameter.high) + 1, int(parameter.step or 1)
        )
    return value in parameter.choices


def _parameter(name: str, table: Any) -> Parameter:
    _require(bool(_NAME.fullmatch(name)), "must be named with letters, digits, '_', '-' and '.'")
    _require(isinstance(table, list | dict), "must be a list of choices, or a table with low and high")
    table = {"choices": table} if isinstance(table, list) else table
    fields: dict[str, Any] = {key.lower(): value for key, value in table.items()}
    _require(len(fields) == len(table), "has a key twice")
    unknown = [key for key in fields if key not in _KEYS]
    _require(not unknown, f"has the unknown key {''.join(unknown[:1])!r}; the keys are {', '.join(_KEYS)}")
    said = fields.pop("type", None)
    kind = _TYPES.get(str(said).lower())
    _require(said is None or kind is not None, f"has the type {said!r}; the types are float, int and categorical")
    when = _when(fields.pop("when", None))
    if "choices" in fields or kind == "categorical":
        _require(list(fields) == ["choices"], "must have choices alone, or low and high")
        _require(_are_values(fields["choices"]), "needs a list of choices that are texts, numbers or booleans")
        _require(len(set(fields["choices"])) == len(fields["choices"]), "has a choice twice")
        return Parameter(name=name, type="categorical", when=when, **fields)
    _require("low" in fields and "high" in fields, "needs low and high, or choices")
    numbers = [fields[key] for key in ("low", "high", "step") if key in fields]
    _require(all(type(number) in (int, float) for number in numbers), f"needs numbers; got {numbers}")
    _require(
        all(abs(number) <= _LARGEST for number in numbers), f"needs numbers within {_LARGEST:g} of 0; got {numbers}"
    )
    whole = all(type(number) is int for number in numbers)
    _require(
        bool(kind) or not whole or numbers != [0, 1], "could be 0 or 1, or all between. Give its type: int or float"
    )
    _require(kind != "int" or all(number == int(number) for number in numbers), f"is an int, but has {numbers}")
    _require(fields["low"] <= fields["high"], "has a low above its high")
    _require(fields.get("step", 1) > 0, "needs a step above 0")
    is_int = kind == "int" or (kind is None and whole)
    if step := fields.get("step", 1 if is_int else None):
        span, farthest = fields["high"] - fields["low"], max(abs(fields["low"]), abs(fields["high"]))
        _require(step <= span or not span, "has a step that is larger than its range")
        _require(
            farthest <= _MOST_STEPS * step, f"must lie within {_MOST_STEPS:g} steps of 0. Make it a float with no step"
        )
    _require(type(fields.get("log", False)) is bool, "needs log to be true or false")
    if fields.get("log"):
        _require(fields["low"] > 0 and "step" not in fields, "is on a log scale, so needs a low above 0 and no step")
    return Parameter(name=name, type="int" if is_int else "float", when=when, **fields)


def _when(table: Any) -> tuple[str, Sequence[Any]] | None:
    if table is None:
        return None
    form = 'needs `when` to name one parameter and its values, as in when = { optimizer = ["sgd"] }'
    _require(isinstance(table, dict) and len(table) == 1, form)
    ((name, values),) = table.items()
    values = values if isinstance(values, list) else [values]
    _require(_are_values(values), form)
    return name, values


def _are_values(values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(map(_is_value, values))


def _is_value(value: Any) -> bool:
    if isinstance(value, str):
        return "\0" not in value  # which no program's argument can hold
    return isinstance(value, int) or (isinstance(value, float) and not math.isnan(value))


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
