"""From object files to a shared library, with the system's C compiler or linker."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path

from .. import runtime
from ..errors import BuildError
from ..runtime.machine import this_architecture
from .cache import Cache

RUNTIME = Path(runtime.__file__).with_name("c")
_DEVICES = ("cpu.c", "cuda.c")

Command = tuple[str, ...]


def c_compiler(architecture: str) -> Command | None:
    names = [f"{architecture}-linux-gnu-gcc"]
    if architecture == this_architecture():
        names = [os.environ.get("CC", ""), "cc", "gcc", "clang", *names]
    return _first_found(names)


def linker(architecture: str) -> Command | None:
    """A C compiler's driver if there is one, since it knows where libm is. A bare linker also does."""
    own = ["ld"] if architecture == this_architecture() else []
    return c_compiler(architecture) or _first_found([f"{architecture}-linux-gnu-ld", "ld.lld", *own])


def _first_found(names: Sequence[str]) -> Command | None:
    commands = (shlex.split(name) for name in names if name.strip())
    return next(
        ((os.path.abspath(path), *rest) for name, *rest in commands if (path := shutil.which(name))), None
    )


def start_runtime(compiler: Command, device: str) -> Future[bytes]:
    """The C runtime's object file. It is compiled on a thread, and only once on each machine."""
    return _runtime(compiler, device, os.getpid())


@cache
def _runtime(compiler: Command, device: str, process: int) -> Future[bytes]:
    """A thread does not survive a fork, so each process has its own."""
    pool = ThreadPoolExecutor(1, "tvm-tf-cc")
    try:
        return pool.submit(_compile_runtime, compiler, device, Cache.from_environment())
    finally:
        pool.shutdown(wait=False)


def _compile_runtime(compiler: Command, device: str, stored: Cache) -> bytes:
    files, program = sorted(RUNTIME.iterdir()), os.stat(compiler[0])
    described = [compiler, device, program.st_size, program.st_mtime_ns, *(x.read_bytes() for x in files)]
    if code := stored.get(key := hashlib.sha256(repr(described).encode()).hexdigest()):
        return code
    names = [*(x.name for x in files if x.suffix == ".c" and x.name not in _DEVICES), f"{device}.c"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "runtime.c").write_text("".join(f'#include "{name}"\n' for name in names))
        flags = ["-std=gnu11", "-O1", "-fPIC", "-fvisibility=hidden", f"-I{RUNTIME}"]
        _run([*compiler, *flags, "-c", "runtime.c"], folder, "compile the runtime")
        stored.put(key, code := Path(folder, "runtime.o").read_bytes())
    return code


def standalone(compiler: Command, objects: Sequence[bytes], libraries: Sequence[str] = ()) -> bytes:
    """A library that needs only the C library, and exports only its API."""
    # With -Bsymbolic, two models in one program do not call each other's functions.
    flags = [
        "-Bsymbolic",
        "--build-id",
        "--as-needed",
        "--strip-debug",
        "-z",
        "defs",
        f"--version-script={RUNTIME}/exports.map",
    ]
    passed = [word for flag in flags for word in ("-Xlinker", flag)]
    return _link(compiler, objects, [*passed, *libraries, "-lm", "-ldl", "-pthread"])


def for_tvm(architecture: str, objects: Sequence[bytes], libraries: Sequence[str] = ()) -> bytes:
    """A library for TVM's runtime to load."""
    command = linker(architecture)
    if command is None:
        package = "gcc" if architecture == this_architecture() else f"gcc-{architecture}-linux-gnu or lld"
        raise BuildError(
            f"Saving a model needs a linker for {architecture}, and none was found: install {package}."
        )
    # -Bsymbolic makes a call from one object to another direct, as it already is on macOS.
    if Path(command[0]).name.endswith("ld"):
        return _link(command, objects, [*libraries, "-Bsymbolic-functions"])
    return _link(
        command, objects, [*libraries, "-lm", *["-Wl,-Bsymbolic-functions"] * (sys.platform != "darwin")]
    )


def _link(command: Command, objects: Sequence[bytes], flags: Sequence[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        names = [f"{index}.o" for index in range(len(objects))]
        for code, name in zip(objects, names, strict=True):
            Path(folder, name).write_bytes(code)
        _run([*command, "-shared", "-o", "model.so", *names, *flags], folder, "link the model")
        return Path(folder, "model.so").read_bytes()


def _run(command: Sequence[str], folder: str, purpose: str) -> None:
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"{command[0]} could not {purpose}: {error}") from error
    if done.returncode:
        raise BuildError(f"{command[0]} could not {purpose}: {done.stderr.strip()}")
