"""From a module to a library that can be run and saved: native code if possible, and else for TVM's VM."""

import gc
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import tvm
from tvm.target import Target, codegen

from ..errors import BuildError
from ..runtime.interface import Interface
from ..runtime.library import Library, Manifest
from ..runtime.machine import Machine
from ..runtime.vm import libraries
from . import link
from .cpu.backend import CpuBackend
from .cuda.backend import CudaBackend
from .host.program import compile_program
from .importer.legalize import legalize
from .importer.objects import NeedsTheVm
from .importer.program import import_program
from .options import Options
from .vm import pipeline as vm

_log = logging.getLogger("tvm_tf_frontend.compiler")


@contextmanager
def without_collecting() -> Iterator[None]:
    """With TensorFlow loaded, each full garbage collection is slow. And when one runs would decide the age of
    an expression that is made twice, by which the algebra may order it.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def prepare(target: Target) -> None:
    """Start on what does not depend on the module."""
    machine = _machine(target)
    if sys.platform == "linux" and (compiler := link.c_compiler(machine.architecture)):
        link.start_runtime(compiler, machine.device)


@without_collecting()
def compile_module(mod: tvm.IRModule, interface: Interface, target: Target, options: Options) -> Library:
    prepare(target)
    interface = replace(interface, signatures=interface.all_signatures())
    manifest = Manifest(interface, json.loads(str(target)), _machine(target), {}, libraries.tvm_version())
    with _host(target):
        mod = legalize(mod)
        try:
            return _native(mod, manifest, target, options)
        except NeedsTheVm as reason:
            _log.info("The model is left to TVM's VM: %s.", reason)
        return vm.compile_module(mod, manifest, target, options)


def _native(mod: tvm.IRModule, manifest: Manifest, target: Target, options: Options) -> Library:
    machine = manifest.machine
    if sys.platform != "linux" or machine.architecture not in ("x86_64", "aarch64"):
        raise NeedsTheVm("the C runtime is for Linux on x86-64 and AArch64")
    if (compiler := link.c_compiler(machine.architecture)) is None:
        raise NeedsTheVm(f"there is no C compiler for {machine.architecture}")
    imported = import_program(mod, manifest.interface)
    gpu = CudaBackend(target, options) if machine.device == "cuda" else None
    backend = gpu or CpuBackend(target, options)
    with backend.builder:
        program = compile_program(imported, manifest.interface, backend)
    try:
        objects = [*program.objects, link.start_runtime(compiler, machine.device).result()]
        code = link.standalone(compiler, objects, gpu.toolkit.static_runtime() if gpu else ())
    except BuildError as error:
        raise NeedsTheVm(str(error)) from error
    manifest = replace(manifest, kernels=program.kernels, initial_state=program.initial_state)
    return Library(replace(manifest, is_native=True, borrows_inputs=True), program.weights, code)


def _host(target: Target) -> Target:
    return target if target.kind.name == "llvm" else target.host or Target("llvm")


def _machine(target: Target) -> Machine:
    host = _host(target)
    triple = host.attrs.get("mtriple") or codegen.llvm_get_system_triple()
    device = "cuda" if target.kind.name == "cuda" else "cpu"
    return Machine.needed_by(str(triple), codegen.llvm_get_cpu_features(host), device)
