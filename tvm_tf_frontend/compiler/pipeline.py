"""From a module to a library that can be run and saved: native code if possible, and else for TVM's VM."""

import gc
import json
import logging
import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import tvm
from tvm import relax
from tvm.target import Target, codegen

from .. import dialect
from ..errors import BuildError, OptionWarning, UsageError
from ..runtime.interface import Interface
from ..runtime.library import Library, Manifest
from ..runtime.machine import AMX, Machine
from ..runtime.text import suggest
from ..runtime.vm import libraries
from . import link
from .cpu import attention_patterns
from .cpu.backend import CpuBackend
from .cuda.backend import CudaBackend
from .host.program import compile_program
from .importer.legalize import legalize, mentioned
from .importer.objects import NeedsTheVm
from .importer.program import import_program
from .options import Options
from .passes import caches, decompose, growth, rewrite
from .passes.patterns import Pass, Stage
from .quantise import grids, integers, probing, products, weights
from .quantise.probing import Samples
from .quantise.quantiser import ErrorProbe, Quantiser, RangeProbe, is_under
from .quantise.ranges import Range
from .target import resolve_target
from .vm import pipeline as vm

_log = logging.getLogger("tvm_tf_frontend.compiler")
# In elements of constants. A collection takes a fifth of a second.
_WORTH_COLLECTING = 1 << 26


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


def compile_module(
    mod: tvm.IRModule,
    interface: Interface,
    target: Target,
    options: Options,
    calibration: Samples | None = None,
) -> Library:
    prepare(target)
    _check_names(mod, options.keep_float)
    _free_copied_weights(mod)
    ranges = None if calibration is None else _calibrate(mod, interface, options, calibration)
    try:
        library = _native(mod, interface, target, quantiser := Quantiser(options, ranges))
    except NeedsTheVm as reason:
        if ranges is not None:
            raise _needs_native(reason) from None
        _log.info("The model is left to TVM's VM: %s.", reason)
        library = _for_vm(mod, interface, target, quantiser := Quantiser(options))
    if quantiser.narrowed:
        library.manifest = replace(
            library.manifest, quantisation=options.quantisation(is_calibrated=ranges is not None)
        )
    for message in quantiser.warnings():
        warnings.warn(message, OptionWarning, 4)
    return library


def layer_errors(
    mod: tvm.IRModule, interface: Interface, options: Options, calibration: Samples | None, samples: Samples
) -> list[tuple[tuple[str, ...], float]]:
    """Each narrow layer's bindings, and its signal-to-noise ratio when it alone is narrow, worst first."""
    probe = ErrorProbe(
        options, None if calibration is None else _calibrate(mod, interface, options, calibration)
    )
    ratios = probing.layer_errors(_probed(mod, interface, probe), samples)
    return [(probe.narrowed[number], ratios[number]) for number in sorted(ratios, key=ratios.__getitem__)]


def _calibrate(
    mod: tvm.IRModule, interface: Interface, options: Options, samples: Samples
) -> dict[int, Range]:
    probe = RangeProbe(options)
    return probing.calibrate(_probed(mod, interface, probe), probe.tensors, samples)


def _probed(mod: tvm.IRModule, interface: Interface, probe: Quantiser) -> Library:
    """For this CPU, whatever the target is."""
    try:
        return _native(mod, interface, resolve_target("llvm"), probe)
    except NeedsTheVm as reason:
        raise _needs_native(reason) from None


def _needs_native(reason: NeedsTheVm) -> BuildError:
    return BuildError(f"Calibration needs native code, but {reason}. Without `calibration`, int8 needs none.")


def _free_copied_weights(mod: tvm.IRModule) -> None:
    """The arrays that the constants were copied from are in dead cycles, which nothing else would collect."""
    values = (x.value for x in mentioned(mod.functions.values(), tvm.ir.GenericConst))
    if sum(math.prod(x.shape) for x in values if isinstance(x, tvm.runtime.Tensor)) >= _WORTH_COLLECTING:
        gc.collect()


def _check_names(mod: tvm.IRModule, scopes: Sequence[str]) -> None:
    variables = mentioned(mod.functions.values(), relax.Var) if scopes else []
    names = {dialect.node_name(var.name) for var in variables}
    for scope in scopes:
        if not any(is_under(name, scope) for name in names):
            parts = names | {part for name in names for part in name.split("/")}
            hint = suggest(scope, sorted(parts))
            raise UsageError(f"keep_float names {scope!r}, which is no node or scope of the model.{hint}")


def _passes(quantiser: Quantiser, device: str) -> list[Stage]:
    """Those before a backend's own. Only a CPU has kernels for products of integers."""
    shared: list[Stage] = [attention_patterns.PASS, decompose.PASS, *rewrite.shared_passes()]
    swap = Pass("swap", [products.weights_to_the_right])
    if device != "cpu":
        return [*shared, swap, quantiser, *grids.EXPANSION] if quantiser.options.storage else shared
    shared = [growth.GrowingAxisFirst(), caches.InPlace(), *shared]
    as_they_come = Pass("narrow", [integers.narrow_operands, weights.exact_tables])
    if quantiser.options.storage is None:
        return [*shared, as_they_come]
    trained = [Pass("ranges", [grids.trained_grid])] * (quantiser.options.precision == "int8")
    return [*trained, *shared, swap, as_they_come, quantiser, *grids.EXPANSION]


def _manifest(interface: Interface, target: Target) -> Manifest:
    interface = replace(interface, signatures=interface.all_signatures())
    return Manifest(interface, json.loads(str(target)), _machine(target), {}, libraries.tvm_version())


@without_collecting()
def _for_vm(mod: tvm.IRModule, interface: Interface, target: Target, quantiser: Quantiser) -> Library:
    manifest = _manifest(interface, target)
    with _host(target):
        passes = _passes(quantiser, manifest.machine.device)
        return vm.compile_module(legalize(mod), manifest, target, quantiser.options, passes)


@without_collecting()
def _native(mod: tvm.IRModule, interface: Interface, target: Target, quantiser: Quantiser) -> Library:
    manifest, options = _manifest(interface, target), quantiser.options
    machine = manifest.machine
    if sys.platform != "linux" or machine.architecture not in ("x86_64", "aarch64"):
        raise NeedsTheVm("the C runtime is for Linux on x86-64 and AArch64")
    if (compiler := link.c_compiler(machine.architecture)) is None:
        raise NeedsTheVm(f"there is no C compiler for {machine.architecture}")
    gpu = CudaBackend(target, options) if machine.device == "cuda" else None
    backend = gpu or CpuBackend(target, options, is_native=True)
    with _host(target), backend.builder:
        imported = import_program(legalize(mod), manifest.interface)
        program = compile_program(imported, manifest.interface, backend, _passes(quantiser, machine.device))
    try:
        objects = [*program.objects, link.start_runtime(compiler, machine.device).result()]
        code = link.standalone(compiler, objects, gpu.toolkit.static_runtime() if gpu else ())
    except BuildError as error:
        raise NeedsTheVm(str(error)) from error
    if isinstance(backend, CpuBackend) and backend.uses_amx:
        machine = replace(machine, features=(*machine.features, AMX))
    manifest = replace(
        manifest, machine=machine, kernels=program.kernels, initial_state=program.initial_state
    )
    return Library(replace(manifest, is_native=True, borrows_inputs=True), program.weights, code)


def _host(target: Target) -> Target:
    return target if target.kind.name == "llvm" else target.host or Target("llvm")


def _machine(target: Target) -> Machine:
    host = _host(target)
    triple = host.attrs.get("mtriple") or codegen.llvm_get_system_triple()
    device = "cuda" if target.kind.name == "cuda" else "cpu"
    return Machine.needed_by(str(triple), codegen.llvm_get_cpu_features(host), device)
