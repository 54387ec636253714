"""From a compiled module to a library that can be run and saved."""

import json
import logging
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import tvm
from tvm.target import Target, codegen

from ..errors import BuildError
from ..runtime.interface import Interface
from ..runtime.library import Library, Manifest
from ..runtime.machine import Machine, this_architecture
from ..runtime.vm import libraries, tensors
from .cpu import units
from .cuda.toolkit import Object
from .options import Options
from .vm.pipeline import Compiled, compile_module

_log = logging.getLogger("tvm_tf_frontend")


def build(mod: tvm.IRModule, interface: Interface, target: Target, options: Options) -> Library:
    """By way of a linker where that is quicker. Without one that works, LLVM's JIT runs a CPU's code."""
    may_link = _linker(_machine(target).architecture) is not None
    compiled = compile_module(mod, target, options, may_link=may_link)
    library = to_library(compiled, interface, target)
    if compiled.cpu_code.needs_linking and target.kind.name == "llvm":
        try:
            _ = library.code
        except BuildError as error:
            _log.info("Compiling again, for LLVM's JIT: %s", error)
            return to_library(compile_module(mod, target, options), interface, target)
    return library


def to_library(compiled: Compiled, interface: Interface, target: Target) -> Library:
    machine = _machine(target)
    described = interface, json.loads(str(target)), machine, compiled.kernels, libraries.tvm_version()
    manifest = Manifest(*described, borrows_inputs=compiled.borrows_inputs)
    weights = [tensors.as_array(weight) for weight in compiled.weights]
    bytecode = _bytecode(compiled.executable.mod, _host(target))
    code = partial(_link, compiled.cpu_code.objects, bytecode, machine.architecture, compiled.gpu_code)
    in_memory = None if compiled.gpu_code or compiled.cpu_code.needs_linking else compiled.executable.mod
    return Library(manifest, weights, code, in_memory)


def _host(target: Target) -> Target:
    return target if target.kind.name == "llvm" else target.host or Target("llvm")


def _machine(target: Target) -> Machine:
    host = _host(target)
    triple = host.attrs.get("mtriple") or codegen.llvm_get_system_triple()
    device = "cuda" if target.kind.name == "cuda" else "cpu"
    return Machine.needed_by(str(triple), codegen.llvm_get_cpu_features(host), device)


def _bytecode(executable: tvm.runtime.Module, host: Target) -> tvm.runtime.Module:
    """A module that holds the bytecode and the small constants.

    This cannot wait for `save`: an executable that has run logs a warning for each constant that it writes.
    """
    return libraries.function("runtime.ModulePackImportsToLLVM")(executable, False, str(host), "")


def _link(
    kernels: Callable[[], Sequence[bytes]],
    bytecode: tvm.runtime.Module,
    architecture: str,
    gpu_code: Object | None,
) -> bytes:
    linker = _linker(architecture)
    if linker is None:
        package = "gcc" if architecture == this_architecture() else f"gcc-{architecture}-linux-gnu or lld"
        raise BuildError(
            f"Saving a model needs a linker for {architecture}, and none was found: install {package}."
        )
    try:
        return _run_linker(linker, [*kernels(), units.object_file(bytecode)], gpu_code)
    except OSError as error:
        raise BuildError(f"{linker[0]} could not link the model: {error}") from error


def _run_linker(linker: list[str], codes: list[bytes], gpu_code: Object | None) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "model.so")
        objects = [os.path.join(folder, f"{index}.o") for index in range(len(codes))]
        for code, path in zip(codes, objects, strict=True):
            Path(path).write_bytes(code)
        if gpu_code:
            Path(folder, "gpu.o").write_bytes(gpu_code.code)
            objects += [os.path.join(folder, "gpu.o"), *gpu_code.libraries]
        command = [*linker, "-shared", "-o", str(library), *objects, *_flags(linker)]
        linked = subprocess.run(command, capture_output=True, text=True)
        if linked.returncode:
            raise BuildError(f"{linker[0]} could not link the model: {linked.stderr.strip()}")
        return library.read_bytes()


def _flags(linker: list[str]) -> list[str]:
    """-Bsymbolic makes a call from one object to another direct, as it already is on macOS."""
    if Path(linker[0]).name.endswith("ld"):
        return ["-Bsymbolic-functions"]
    return ["-lm"] if sys.platform == "darwin" else ["-lm", "-Wl,-Bsymbolic-functions"]


def _linker(architecture: str) -> list[str] | None:
    """A C compiler's driver if there is one, since it knows where libm is. A bare linker also does."""
    names = [f"{architecture}-linux-gnu-gcc", f"{architecture}-linux-gnu-ld", "ld.lld"]
    if architecture == this_architecture():
        names = [os.environ.get("CC", ""), "cc", "gcc", "clang", *names, "ld"]
    commands = (shlex.split(name) for name in names if name)
    return next((command for command in commands if shutil.which(command[0])), None)
