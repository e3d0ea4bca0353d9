"""Opening an output folder safely, and putting a finished one in place without ever losing what was there."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from paring.errors import InputError, first_line
from paring.runtime.manifest import MANIFEST_FILE, Manifest, read_manifest


def beside(folder: Path, role: str) -> Path:
    """A hidden name next to the folder."""
    return folder.resolve().with_name(f".{folder.resolve().name}.{role}")


def is_inside(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def open_folder(folder: Path) -> Manifest:
    """Its manifest, once it is clear that reading its files leads nowhere else."""
    if not folder.exists() and (waiting := _left_by_a_kill(folder)):
        raise InputError(f"Saving {folder} was interrupted. The model is whole in {waiting}: move it to {folder}.")
    for path in folder.rglob("*") if (folder / MANIFEST_FILE).exists() else ():
        if not is_inside(path, folder):
            raise InputError(f"{path} is a link to a place outside its folder. If you trust it, copy it with cp -rL.")
    return read_manifest(folder)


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


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Around the libraries that read its files, whose errors have no common base."""
    try:
        yield
    except (InputError, ImportError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{folder} is damaged: {first_line(error).rstrip('.')}. Copy or make it again.") from error


@contextmanager
def alone_in(folder: Path, lock_file: Path) -> Iterator[None]:
    """Refuses at once if another run holds the lock. The same thread may take it again."""
    lock = FileLock(lock_file, blocking=False, is_singleton=True)
    try:
        held = lock.acquire()
    except Timeout:
        raise InputError(f"Another run is using {folder}. Wait for it, or name another folder.") from None
    with held:
        try:
            yield
        finally:
            if lock.lock_counter == 1:
                lock_file.unlink(missing_ok=True)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """The folder may be written, and no other run will write it meanwhile."""
    check_destination(folder)
    with alone_in(folder, beside(folder, "lock")):
        _end_saving(folder)
        yield


def publish(finished: Path, folder: Path) -> None:
    """Copy `finished` beside `folder`, and only then let it take that name."""
    folder = folder.resolve()
    with claimed(folder):
        new, old = beside(folder, "saving") / "new", beside(folder, "saving") / "old"
        try:
            new.mkdir(parents=True)
            for file in finished.rglob("*"):
                _copy_to_disk(file, new / file.relative_to(finished))
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
            _end_saving(folder)


def _copy_to_disk(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    if source.is_file():
        with shutil.copyfile(source, target).open("r+b") as file:
            os.fsync(file)


def _left_by_a_kill(folder: Path) -> Path | None:
    """The new output, if the old one had already made way for it."""
    saving = beside(folder, "saving")
    return saving / "new" if (saving / "old").exists() and (saving / "new").exists() else None


def _end_saving(folder: Path) -> None:
    if not folder.exists() and (waiting := _left_by_a_kill(folder)):
        waiting.rename(folder.resolve())
    shutil.rmtree(beside(folder, "saving"), ignore_errors=True)
