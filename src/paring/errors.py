"""The one error that Paring raises for something the user can fix."""


class InputError(ValueError):
    """Bad input. The message is one line: the rule, the value received and the fix."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, short enough to quote in an `InputError`."""
    lines = str(error).strip().splitlines()
    return lines[0][:240] if lines else type(error).__name__
