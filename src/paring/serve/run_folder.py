"""The private folder of a run, for all that holds the user's rows or isn't shipped. Nothing needs it to serve."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paring.errors import InputError
from paring.serve.folder import is_inside
from paring.serve.manifest import MANIFEST_FILE

CHECKPOINTS, DISAGREEMENTS_FILE = "checkpoints", "disagreements.html"
_SUFFIX, _GIT_IGNORE = ".paring-run", ".gitignore"
_USER = os.geteuid() if hasattr(os, "geteuid") else 0  # Windows gives 0 as every file's owner


@contextmanager
def run_folder_of(output: Path) -> Iterator[Path]:
    """The first place that can be had, which only its owner can read. It is removed again if nothing is put in it."""
    output = output.resolve()
    folder = next((place for place in _places(output) if not _is_shipped(place, output) and _take(place)), None)
    if folder is None:
        raise InputError(
            f"A run needs a private folder outside {output}, and none can be made beside it, in the home folder or "
            "in the temporary one. Name a subfolder as the output, or set TMPDIR to a writable folder."
        )
    is_new = not (folder / _GIT_IGNORE).exists()
    try:
        (folder / _GIT_IGNORE).write_text("*\n")
        yield folder
    finally:
        with suppress(OSError):  # it may have been deleted, or be a mount point
            if is_new and [path.name for path in folder.iterdir()] == [_GIT_IGNORE]:
                (folder / _GIT_IGNORE).unlink()
                folder.rmdir()


def _places(output: Path) -> Iterator[Path]:
    """Beside the output; else in the user's cache; else in the temporary folder."""
    yield output.with_name(output.name + _SUFFIX)
    digest = hashlib.sha256(os.fsencode(f"{_USER}:{output}")).hexdigest()[:12]
    name = f"{output.name}-{digest}{_SUFFIX}"
    with suppress(RuntimeError):  # a container's user may have no home
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paring" / name
    with suppress(FileNotFoundError):
        yield Path(tempfile.gettempdir()) / name


def _is_shipped(place: Path, output: Path) -> bool:
    """Whether it is in this output, or in another one."""
    return is_inside(place, output) or any(os.access(parent / MANIFEST_FILE, os.F_OK) for parent in place.parents)


def _take(place: Path) -> bool:
    """Make the folder or find it. One that is a link, or another user's, isn't private."""
    try:
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = place.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != _USER:
            return False
        place.chmod(0o700)
    except OSError:
        return False
    return True


def write_private(file: Path, text: str) -> None:
    """The file stays its owner's alone if it is moved out of the folder."""
    file.touch(mode=0o600)
    file.write_text(text, encoding="utf-8")
