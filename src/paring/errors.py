"""The one error that Paring raises for something the user can fix, and words for those of other libraries."""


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

    needed = [it for it in requires("paring") or () if ";" not in it]
    if find_spec("onnxruntime"):  # it may be onnxruntime-gpu, which installing the other would break
        needed = [requirement for requirement in needed if not requirement.startswith("onnxruntime")]
    lacking = [f'"{it}"' for it in needed if not any(Distribution.discover(name=re.split(r"[<>=]", it)[0]))]
    if not lacking:
        return str(error)
    return f"This needs more than is installed ({first_line(error)}). Run: pip install {' '.join(lacking)}"
