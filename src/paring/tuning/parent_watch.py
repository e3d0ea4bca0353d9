"""Child processes that end with their parent, even when it is killed."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

# It waits on a pipe that only the parent holds open, and then kills the child's process group. It puts itself
# in the background, so that whatever kills the parent's children doesn't kill it first.
_GUARD = 'exec 3<&0; (read _ <&3; kill -9 "-$0") &'


@contextmanager
def watching_parent(arguments: list[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """A process that is killed, with all that it has started, when this block or this process ends."""
    nowhere = subprocess.DEVNULL
    with (
        subprocess.Popen(arguments, stdin=nowhere, start_new_session=True, **options) as process,
        subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(process.pid)],
            stdin=subprocess.PIPE,
            stdout=nowhere,
            stderr=nowhere,
            start_new_session=True,
        ),
    ):
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
