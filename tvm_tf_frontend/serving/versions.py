"""Which version of a model is served."""

import contextlib
import logging
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import Error, LoadError
from ..runtime.model import Function, Model, load
from .protocol import signatures_of

_log = logging.getLogger("tvm_tf_frontend.serve")

# A file as it was seen: its path, inode, size and time of change.
Stamp = tuple[Path, int, int, int]


@dataclass(frozen=True, eq=False)
class Version:
    number: int
    stamp: Stamp
    model: Model
    signatures: dict[str, Function]


class Versions:
    """A library, which is version 1, or a folder of `<number>/*.so` or `<number>.so`.

    A request keeps the `current` that it found, so an old version lives until its last call ends.
    """

    current: Version

    def __init__(self, path: Path, threads: int | None, memory_limit: int | None) -> None:
        self._path, self._threads, self._memory_limit = path, threads, memory_limit
        # The versions above the current one, each with why it did not load.
        self.failures: dict[int, tuple[Stamp, str]] = {}
        if not (first := self._highest(None)):
            reasons = [reason for _, reason in self.failures.values()]
            raise LoadError(
                reasons[0]
                if reasons
                else f"'{path}' is not a compiled library, nor a folder with one such as 1/model.so. "
                "Make it with `tvm-tf compile`."
            )
        self.current = first

    def refresh(self) -> None:
        """Change to the highest version that loads. With none, the current one stays."""
        self.current = self._highest(self.current) or self.current

    def _highest(self, current: Version | None) -> Version | None:
        failures, found = {}, None
        for number, stamp in sorted(self._stamps().items(), reverse=True):
            if number in self.failures and self.failures[number][0] == stamp:
                failures[number] = self.failures[number]
                continue
            try:
                found = current if current and current.stamp == stamp else self._load(number, stamp)
                break
            except (Error, MemoryError) as error:
                if current:
                    _log.warning("Version %d does not load: %s", number, error)
                failures[number] = stamp, str(error)
        self.failures = failures
        return found

    def _load(self, number: int, stamp: Stamp) -> Version:
        model = load(stamp[0], threads=self._threads, memory_limit=self._memory_limit)
        _log.info("Version %d is loaded from %s", number, stamp[0])
        return Version(number, stamp, model, signatures_of(model))

    def _stamps(self) -> dict[int, Stamp]:
        stamps = {}
        for number, path in self._files():
            with contextlib.suppress(OSError):  # It has just been removed.
                status = path.stat()
                stamps[number] = path, status.st_ino, status.st_size, status.st_mtime_ns
        return stamps

    def _files(self) -> list[tuple[int, Path]]:
        try:
            if not self._path.is_dir():
                return [(1, self._path)]
            files = sorted([*self._path.glob("*.so"), *self._path.glob("*/*.so")])
        except OSError:
            return []
        named = ((re.fullmatch(r"([0-9]+)(/[^.].*)?\.so", str(x.relative_to(self._path))), x) for x in files)
        return [(int(name[1]), path) for name, path in named if name]
