"""Putting a finished output folder in place without ever losing what was there."""

import os
import shutil
import tempfile
from pathlib import Path

from paring.errors import InputError
from paring.runtime.manifest import MANIFEST_FILE, read_manifest


def check_destination(folder: Path) -> None:
    """Refuse anything but a new folder, an empty one, or an earlier output with nothing added to it."""
    parent = next(path for path in folder.resolve().parents if path.exists()) if folder.resolve().parents else folder
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"The output can't be written: {parent} is not a writable folder.")
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"The output {folder} is a file. Name a new or empty folder.")
    own = {MANIFEST_FILE, *read_manifest(folder).files} if (folder / MANIFEST_FILE).is_file() else set()
    if foreign := sorted(path.name for path in folder.iterdir() if path.name not in own):
        raise InputError(f"The output folder {folder} already holds {', '.join(foreign[:3])}. Name a new or empty one.")


def publish(finished: Path, folder: Path) -> None:
    """Copy `finished` beside `folder`, and only then let it take that name."""
    check_destination(folder)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as beside:
        new, old = Path(beside) / "new", Path(beside) / "old"
        shutil.copytree(finished, new, copy_function=shutil.copyfile)
        try:
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
