"""From TIR to machine code. Each unit becomes an object file of its own, on a thread or from the cache."""

import hashlib
import os
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tvm
import tvm_ffi
from tvm.target import Target, codegen

from .. import tracing
from ..cache import Cache

# TVM and LLVM recurse deeply, and a thread's default stack may be far smaller than the main thread's.
_STACK_BYTES = 64 << 20


def _source_digest() -> str | None:
    """None where the package is installed without its source."""
    digest, package = hashlib.sha256(), Path(__file__).parents[2]
    try:
        for path in [Path(__file__), *sorted(package.rglob("*.py"))]:
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    except OSError:
        return None
    return digest.hexdigest() if __file__.endswith(".py") else None


# Read on import: by the time of a compilation, an upgrade may have replaced the files of the running code.
_SOURCE = _source_digest()


@dataclass(frozen=True)
class Unit:
    """Functions that go through LLVM together."""

    name: str
    # From `Builder.key`, or None for a unit that is not to be cached.
    key: str | None
    # Lowered as far as the code generator needs. None if `Builder.find` has found the unit.
    functions: tvm.IRModule | None
    # One line that is kept with the code.
    note: bytes = b""
    is_optimised: bool = True


def to_llvm(name: str, functions: tvm.IRModule, target: Target) -> tvm.runtime.Module:
    """All of a CPU's code passes through here, on any thread, unless the cache has it."""
    tracing.dump(f"{name}.tir", functions.script)
    module = tvm.get_global_func("target.build.llvm")(functions, target)
    tracing.dump(f"{name}.s", lambda: module.inspect_source("asm"))
    return module


def object_file(module: tvm.runtime.Module) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        module.write_to_file(str(path := Path(folder, "unit.o")))
        return path.read_bytes()


class Builder:
    """Makes the object files of one compilation."""

    def __init__(self, target: Target, settings: object) -> None:
        """`settings` shows in its repr whatever else decides the code."""
        self._target, self._settings = target, settings
        self._salt: str | None = None
        self._opened: Cache | None = None
        self._pool: ThreadPoolExecutor | None = None
        # By a unit's key, or else its name.
        self._objects: dict[str, bytes | Future[bytes]] = {}

    def key(self, content: str) -> str:
        self._salt = self._salt or repr([_SOURCE, _toolchain(self._target), self._settings])
        return hashlib.sha256(f"{self._salt}\n{content}".encode()).hexdigest()

    def find(self, key: str) -> bytes | None:
        """The note of a unit that the cache has. Its code is then held, whatever becomes of the cache."""
        entry = self._cache().get(key)
        if entry is None:
            return None
        note, _, self._objects[key] = entry.partition(b"\n")
        return note

    def start(self, unit: Unit) -> None:
        if (unit.key or unit.name) in self._objects or (unit.key and self.find(unit.key) == unit.note):
            return
        self._cache()  # opened here, so that the threads share one
        self._pool = self._pool or ThreadPoolExecutor(_thread_count(self._target), "tvm-tf-llvm")
        before = threading.stack_size(_STACK_BYTES)
        try:
            self._objects[unit.key or unit.name] = self._pool.submit(self._build, unit)
        finally:
            threading.stack_size(before)

    def objects(self, units: Sequence[Unit]) -> list[bytes]:
        """They must have been started."""
        found = [self._objects[unit.key or unit.name] for unit in units]
        return [code if isinstance(code, bytes) else code.result() for code in found]

    def __enter__(self) -> "Builder":
        return self

    def __exit__(self, *_: object) -> None:
        """Drop the work that has not begun, and let the threads end."""
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._cache().trim()

    def _cache(self) -> Cache:
        is_used = _SOURCE and not tracing.is_dumping()  # a unit that is found has no TIR to show
        self._opened = self._opened or (Cache.from_environment() if is_used else Cache(None))
        return self._opened

    def _build(self, unit: Unit) -> bytes:
        target = self._target if unit.is_optimised else Target({**self._target.export(), "opt-level": 0})
        code = object_file(to_llvm(unit.name, unit.functions, target))
        if unit.key:
            self._cache().put(unit.key, unit.note + b"\n" + code)
        return code


def _toolchain(target: Target) -> list[object]:
    """Builds of TVM from source share a version, so its library's size and date count too."""
    files = (path.stat() for path in sorted(Path(tvm.__file__).parent.glob("lib/*compiler*")))
    return [
        [tvm.__version__, tvm_ffi.__version__, codegen.llvm_version_major()],
        [(file.st_size, file.st_mtime_ns) for file in files],
        # A target that names no triple gets the system's.
        [str(target), str(codegen.llvm_get_system_triple())],
    ]


def _thread_count(target: Target) -> int:
    if "cl-opt" in target.attrs:  # TVM sets these in LLVM's global state
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
