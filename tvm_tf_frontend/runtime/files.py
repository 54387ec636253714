"""Writing a file so that nobody ever sees a part of it."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import UsageError


@contextmanager
def atomic_writer(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """The file takes the place of `path` once the block has ended without an error."""
    with _draft(path) as (file, target):
        yield file
        file.flush()
        os.fsync(file.fileno())
        os.replace(file.name, target)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now what `atomic_writer` would raise on opening. Only trying tells, so this tries."""
    with _draft(path):
        pass


@contextmanager
def _draft(path: str | os.PathLike[str]) -> Iterator[tuple[BinaryIO, Path]]:
    """A new file, which is removed afterwards, and the real path beside which it lies."""
    try:
        target = _target(path)
        temporary = target.with_name(f".{os.urandom(8).hex()}.partial")
        try:
            with open(temporary, "xb") as file:
                yield file, target
        finally:
            with suppress(OSError):
                temporary.unlink()
    except OSError as error:
        raise _cannot_write(path, error.strerror or str(error)) from error


def _target(path: str | os.PathLike[str]) -> Path:
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = stat.S_IFREG
    except ValueError as error:
        raise _cannot_write(path, f"no file can have that name ({error})") from None
    folder, name = os.path.split(os.fspath(path))
    if stat.S_ISDIR(mode) or not name:
        raise _cannot_write(path, "it is a folder. Name a file")
    if not stat.S_ISREG(mode):
        raise _cannot_write(path, "it exists and is not a regular file")
    if folder and not os.path.isdir(folder):
        raise _cannot_write(path, f"there is no folder {folder!r}")
    return Path(os.path.realpath(path))


def _cannot_write(path: str | os.PathLike[str], reason: str) -> UsageError:
    return UsageError(f"Cannot write {os.fspath(path)!r}: {reason}.")
