"""Writes files so that a reader sees a whole one or none, whatever happens to the writer."""

import contextlib
import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def local_path(path: PathLike) -> Path:
    """Returns `path` with `~` expanded. A URL is refused: `Path` would make it a local folder."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`path` must be a string or a Path. Received: {path!r}.")
    if not os.fspath(path) or "://" in os.fspath(path):
        raise ValueError(
            f"`path` must be a path on a mounted file system. Received: {path!r}. "
            "For a bucket, work in a local folder and copy it."
        )
    return Path(path).expanduser()


def version_folders(base: Path) -> list[Path]:
    """Returns the integer-named folders in `base`, oldest first."""
    return sorted(filter(Path.is_dir, _numbered(base)), key=lambda entry: int(entry.name))


def check_writable(folder: Path) -> None:
    """Raises unless `folder` can be made and written to. Leaves nothing behind."""
    nearest = next(filter(os.path.lexists, (folder, *folder.absolute().parents)))
    trial = _staging_path(nearest)
    try:
        trial.mkdir()
    except OSError as error:
        raise type(error)(
            f"Can't write to {folder} ({nearest}: {error.strerror}). Choose another folder."
        ) from None
    trial.rmdir()


def publish_version(base: Path, write: Callable[[Path], None]) -> Path:
    """Lets `write` fill a hidden folder, then renames that to the next version in `base`."""
    with _staged(base, write, f"a new version in {base}") as staging:
        return _rename_to_next_version(staging)


def replace_safely(path: Path, write: Callable[[Path], object]) -> None:
    """Lets `write` write a hidden path that is named like `path`, then moves the result in place.

    If writing fails, an earlier file stays as it was. `write` may also make a folder, or further
    files beside its path: none is moved until all are on the disk.
    """
    # Resolving keeps a symbolic link, and replaces the file that it points to.
    with _staged(path.resolve().parent, lambda folder: write(folder / path.name), path) as staging:
        for entry in sorted(staging.rglob("*")):
            target = (path.parent / entry.relative_to(staging)).resolve()
            if entry.is_dir():
                target.mkdir(exist_ok=True)
                continue
            if target.is_file():
                shutil.copymode(target, entry)
            entry.replace(target)


def write_atomically(path: Path, content: bytes) -> None:
    """Puts `content` at `path` in one step. If that fails, an earlier file stays as it was."""
    replace_safely(path, lambda staging: staging.write_bytes(content))


def check_room(folder: Path, byte_count: int) -> None:
    """Raises the operating system's error if `folder` has no room for a file of that size."""
    if hasattr(os, "posix_fallocate"):
        with tempfile.TemporaryFile(dir=folder) as trial:
            try:
                os.posix_fallocate(trial.fileno(), 0, byte_count)
            except OSError as error:
                if error.errno in _DISK_IS_FULL:  # Any other: this file system can't tell.
                    raise


def raise_if_disk_is_full(error: BaseException, subject: object) -> None:
    """Raises an OSError that blames the disk, if that is what caused `error`.

    TensorFlow and HDF5 give the operating system's reason only as text, in errors of their own.
    """
    for code in _DISK_IS_FULL:
        if os.strerror(code) in str(error):
            raise OSError(
                code,
                f"Can't write {subject}: {os.strerror(code)}. Earlier files are unchanged. Free "
                "some space on that disk, or choose another.",
            ) from error
    if cause := error.__cause__ or error.__context__:
        raise_if_disk_is_full(cause, subject)


@contextlib.contextmanager
def _staged(folder: Path, write: Callable[[Path], object], subject: object) -> Iterator[Path]:
    """Yields a hidden folder in `folder` once `write` has filled it, and removes what is left."""
    staging = _staging_path(folder)
    try:
        staging.mkdir(parents=True)
        write(staging)
        for entry in (*staging.rglob("*"), staging):
            _flush(entry)
        yield staging
    except Exception as error:
        raise_if_disk_is_full(error, subject)
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    _flush(folder)


def _numbered(base: Path) -> list[Path]:
    return [entry for entry in base.iterdir() if entry.name.isascii() and entry.name.isdigit()]


def _staging_path(folder: Path) -> Path:
    # Not `tempfile`: its owner-only permissions would hide the export from a model server's user.
    return folder / f".partial-{uuid.uuid4().hex}"


def _rename_to_next_version(staging: Path) -> Path:
    base = staging.parent
    while True:
        newest = max((int(entry.name) for entry in _numbered(base)), default=0)
        try:
            return staging.rename(base / str(newest + 1))
        except OSError as error:
            # A rename never replaces a folder that has content: another exporter took the number.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise


def _flush(path: Path) -> None:
    if os.name != "posix":  # Windows opens no folder, and flushes no read-only descriptor.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
