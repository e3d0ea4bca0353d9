"""Opening an output folder safely, and filling one without ever losing what was there.

The folder itself is never replaced: it may be a mount point, or a shell's working directory. A save copies the new
files to `.paring-saving/new` in it, moves the earlier ones to `.paring-saving/old`, and moves the new ones up. The
manifest is the first to leave and the last to arrive. Until it has arrived, the save can be undone.
"""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from paring.errors import InputError, first_line
from paring.options import DistillOptions, Options
from paring.serve.manifest import MANIFEST_FILE, Manifest, read_manifest

_SAVING, _LOCK = ".paring-saving", ".paring-lock"
_NO_PART_OF_AN_OUTPUT = {_SAVING, _LOCK, "lost+found"}  # a fresh volume has the last


def is_inside(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def nearest_existing(path: Path) -> Path:
    path = path.resolve()
    return next(place for place in (path, *path.parents) if place.exists())


def open_folder(folder: Path) -> Manifest:
    """Its manifest, once it is clear that reading its files leads nowhere else."""
    _recover(folder)
    if (folder / MANIFEST_FILE).exists():
        _check_links(folder)
    return read_manifest(folder)


def _check_links(folder: Path) -> None:
    for path in folder.rglob("*"):
        if not is_inside(path, folder):
            raise InputError(f"{path} is a link to a place outside its folder. If you trust it, copy it with cp -rL.")


def source_folders(model: object, options: Options) -> list[Path]:
    """The folders that a job's model and its student are read from."""
    student = options.student if isinstance(options, DistillOptions) else None
    named = [(model, options.subfolder or ""), (student, "")]
    paths = [Path(name, subfolder) for name, subfolder in named if isinstance(name, str | os.PathLike)]
    return [path.resolve() for path in paths if path.is_dir()]


def check_destination(folder: Path, sources: Iterable[Path] = ()) -> None:
    """Refuse anything but a new folder, an empty one, or an earlier output with nothing added to it.

    `sources` are the folders of the models that the output is made from.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"The output {folder} is a file. Name a new or empty folder.")
    place = nearest_existing(folder)
    if not place.is_dir() or not os.access(place, os.W_OK):
        raise InputError(f"The output can't be written: {place} is not a writable folder.")
    if not folder.exists():
        return
    if any(source.exists() and source.samefile(folder) for source in sources):
        raise InputError(f"The output {folder} would replace the model that it is made from. Name another folder.")
    _recover(folder)
    own = _listed(folder) if (folder / MANIFEST_FILE).is_file() else set()
    if foreign := sorted(path.name for path in _entries(folder) if path.name not in own):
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
def claimed(folder: Path, sources: Iterable[Path] = ()) -> Iterator[None]:
    """The folder may be written, and no other run will write it meanwhile."""
    check_destination(folder, sources)
    place = folder.resolve()
    # Beside the folder if possible, so that a run which is killed leaves the folder as it was.
    can_write_beside = os.access(nearest_existing(place.parent), os.W_OK)
    with alone_in(folder, place.with_name(f".{place.name}.lock") if can_write_beside else place / _LOCK):
        yield


def publish(finished: Path, folder: Path) -> None:
    """Put copies of the files in `finished` in place of those in `folder`."""
    with claimed(folder):
        folder, is_new = folder.resolve(), not folder.exists()
        try:
            with alone_in(folder, folder / _LOCK):  # this makes a new folder
                _end_saving(folder)
                try:
                    _stage(finished, folder)
                    _swap(folder)
                finally:
                    _end_saving(folder)
        finally:
            if is_new and folder.exists() and not any(folder.iterdir()):
                folder.rmdir()


def _stage(finished: Path, folder: Path) -> None:
    new = folder / _SAVING / "new"
    new.parent.mkdir(mode=0o700)
    new.mkdir()
    for source in sorted(finished.rglob("*")):
        name = source.relative_to(finished)
        if source.is_dir():
            (new / name).mkdir()
        else:
            with shutil.copyfile(source, new / name).open("r+b") as file:
                os.fsync(file)
        # A name that the earlier output lacks gets the access of that output's manifest or folder.
        stand_in = folder if source.is_dir() else folder / MANIFEST_FILE
        if (earlier := folder / name).exists() or (earlier := stand_in).exists():
            _copy_access(earlier, new / name)


def _copy_access(earlier: Path, path: Path) -> None:
    wanted, given = earlier.stat(), path.stat()
    if (wanted.st_uid, wanted.st_gid) != (given.st_uid, given.st_gid):
        with suppress(OSError):  # it takes a member to give the group, and root to give the owner
            os.chown(path, -1, wanted.st_gid)
            os.chown(path, wanted.st_uid, -1)
    if wanted.st_mode != given.st_mode:
        path.chmod(stat.S_IMODE(wanted.st_mode))


def _swap(folder: Path) -> None:
    new, old = folder / _SAVING / "new", folder / _SAVING / "old"
    old.mkdir()
    _move(reversed(_entries(folder)), old)
    _move(_entries(new), folder)


def _is_half_swapped(folder: Path) -> bool:
    return (folder / _SAVING / "old").exists() and (folder / _SAVING / "new" / MANIFEST_FILE).exists()


def _end_saving(folder: Path) -> None:
    """Undo a save that isn't complete, and clear up. A kill in here leaves a state that it can go on from."""
    new, old = folder / _SAVING / "new", folder / _SAVING / "old"
    if _is_half_swapped(folder):
        arrived = _listed(new) - {path.name for path in _entries(new)}
        _move([path for path in _entries(folder) if path.name in arrived], new)
        _move(_entries(old), folder)
        old.rmdir()
    shutil.rmtree(folder / _SAVING, ignore_errors=True)


def _recover(folder: Path) -> None:
    """Put the earlier output back, if a kill came while the files changed places."""
    if not _is_half_swapped(folder):
        return
    if not os.access(folder, os.W_OK):
        raise InputError(f"Saving {folder} was interrupted. Open it once with the right to write, which restores it.")
    _check_links(folder)
    with alone_in(folder, folder.resolve() / _LOCK):
        _end_saving(folder)


def _listed(folder: Path) -> set[str]:
    return {MANIFEST_FILE, *read_manifest(folder).files}


def _entries(folder: Path) -> list[Path]:
    """What is in it, with the manifest last."""
    paths = [path for path in folder.iterdir() if path.name not in _NO_PART_OF_AN_OUTPUT]
    return sorted(paths, key=lambda path: (path.name == MANIFEST_FILE, path.name))


def _move(paths: Iterable[Path], folder: Path) -> None:
    for path in paths:
        path.rename(folder / path.name)
