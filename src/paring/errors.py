"""The one error that Paring raises for something the user can fix, and words for those of other libraries."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input. The message is one line: the rule, the value received and the fix."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, short enough to quote in an `InputError`."""
    lines = str(error).strip().splitlines()
    return lines[0][:240] if lines else type(error).__name__


def how_to_install(error: ImportError) -> str:
    """What a light install lacks, as a command. If it lacks nothing, the error's own words."""
    import re
    from importlib.metadata import Distribution, requires
    from importlib.util import find_spec

    needed = [requirement for requirement in requires("paring") or () if ";" not in requirement]
    if find_spec("onnxruntime"):  # it may be onnxruntime-gpu, which installing the other would break
        needed = [requirement for requirement in needed if not requirement.startswith("onnxruntime")]
    lacking = [
        f'"{package}"' for package in needed if not any(Distribution.discover(name=re.split(r"[<>=]", package)[0]))
    ]
    if not lacking:
        return str(error)
    return f"This needs more than is installed ({first_line(error)}). Run: pip install {' '.join(lacking)}"


def check_format(what: object, version: int, newest: int) -> None:
    """Of something that a release has stored."""
    if version > newest:
        raise InputError(f"{what} has format {version}, and this release reads up to {newest}. Upgrade Paring.")


@contextmanager
def read_as(problem: str, fix: str) -> Iterator[None]:
    """Turn a stored file's damage into one line."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{problem}: {first_line(error)}. {fix}.") from error
