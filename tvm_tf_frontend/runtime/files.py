"""Writing a file so that nobody ever sees a part of it."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import UsageError


@contextmanager
def atomic_writer(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """The file takes the place of `path` once the block has ended without an error."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise UsageError(f"Cannot write {os.fspath(path)}: it exists and is not a regular file.")
    temporary = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise UsageError(f"Cannot write {os.fspath(path)}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            temporary.unlink()
