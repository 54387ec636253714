"""A module's way to an executable: its functions are compiled, and TVM links them with their kernels."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax import transform

from ... import dialect
from ..backend import Backend
from ..cpu.backend import CpuBackend, CpuCode
from ..cuda.backend import CudaBackend
from ..cuda.toolkit import Object
from ..importer import ops
from ..options import Options
from . import checks, storage
from .functions import FunctionCompiler, Kernels


@dataclass(frozen=True)
class Compiled:
    executable: relax.VMExecutable
    kernels: Kernels
    cpu_code: CpuCode
    # A GPU's kernels. The executable runs only once it is linked with them.
    gpu_code: Object | None = None
    # The large constants. The executable asks for them by calling `get_params`.
    weights: tuple[tvm.runtime.Tensor, ...] = ()
    borrows_inputs: bool = False


@contextmanager
def _without_collecting() -> Iterator[None]:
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


@_without_collecting()
def compile_module(
    mod: tvm.IRModule, target: tvm.target.Target, options: Options, *, may_link: bool = False
) -> Compiled:
    """`may_link` says that the caller has a linker, and will use it if `cpu_code.needs_linking`."""
    gpu = CudaBackend(target, options) if target.kind.name == "cuda" else None
    target = gpu.host if gpu else target
    backend = CpuBackend(target, options, may_link=may_link)
    if gpu:
        backend.prefer_linking()
    try:
        with target:
            mod, kernels = generate_kernels(mod, gpu or backend)
            borrows_inputs = not gpu and not any("inplace" in name for name in _operators(mod))
            mod = _lower_for_vm(mod, gpu, kernels)
        mod, weights = storage.detach_weights(mod)
        builder = relax.ExecBuilder()
        mod = relax.vm_build._vmcodegen(builder, mod, "bytecode")
        others = {name: f for name, f in mod.functions_items() if isinstance(f, tirx.PrimFunc)}
        cpu_code = backend.link(kernels, others)
    finally:
        backend.builder.stop()
    linked = tvm.get_global_func("relax.VMLink")(builder, target, cpu_code.module, [], {})
    gpu_code = gpu.compile() if gpu else None
    return Compiled(relax.VMExecutable(linked), kernels, cpu_code, gpu_code, tuple(weights), borrows_inputs)


def generate_kernels(mod: tvm.IRModule, backend: Backend) -> tuple[tvm.IRModule, Kernels]:
    """The module with calls of the backend's functions in place of all that they can do."""
    if _needs_dispatch(mod):
        mod = relax.backend.DispatchSortScan()(relax.backend.DispatchSampling()(mod))
    legalise = transform.LegalizeOps(skip_ops=list(ops.LIFTS))
    mod = tvm.transform.Sequential([legalise, transform.ToNonDataflow(), transform.RemovePurityChecking()])(
        mod
    )
    compiler, functions = FunctionCompiler(mod, backend), {}
    # Only what is still called: kernels have been lifted, and native loops have taken in their functions.
    pending = sorted((var for var, f in mod.functions_items() if _is_entry(f)), key=lambda var: var.name_hint)
    for var in pending:
        if var not in functions:
            functions[var] = (
                compiler.compile(var.name_hint, mod[var])
                if isinstance(mod[var], relax.Function)
                else mod[var]
            )
            pending += _mentioned([functions[var]], tvm.ir.GlobalVar)
    return tvm.IRModule(functions, mod.attrs, mod.global_infos), compiler.kernels()


def _is_entry(function: Any) -> bool:
    if isinstance(function, tirx.PrimFunc):
        return "global_symbol" in function.attrs
    return not isinstance(function, relax.Function) or dialect.FUNCTION_NAME not in function.attrs


def _lower_for_vm(mod: tvm.IRModule, gpu: CudaBackend | None, kernels: Kernels) -> tvm.IRModule:
    passes = [
        transform.LegalizeOps(skip_ops=["relax.reshape"]),
        transform.CallTIRRewrite(),
        *([gpu.take_functions(kernels)] if gpu else []),
        transform.StaticPlanBlockMemory(),
        *([gpu.capture_graphs()] if gpu else []),
        transform.LowerAllocTensor(),
        transform.KillAfterLastUse(),
        transform.LowerRuntimeBuiltin(),
        tvm.transform.module_pass(lambda mod, _: storage.round_allocations(mod), 0, "RoundAllocations"),
        transform.ComputePrimValue(),
        transform.VMShapeLower(),
        tvm.transform.module_pass(lambda mod, _: checks.drop_type_checks(mod), 0, "DropTypeChecks"),
        transform.AttachGlobalSymbol(),
    ]
    return tvm.transform.Sequential(passes)(mod)


def _needs_dispatch(mod: tvm.IRModule) -> bool:
    """The passes that handle these operators are in Python, and slow on a large module."""
    special = {"sort", "argsort", "topk", "cumsum", "cumprod", "bucketize", "multinomial_from_uniform"}
    return any(name.removeprefix("relax.") in special for name in _operators(mod))


def _operators(mod: tvm.IRModule) -> set[str]:
    callees = (call.op for call in _mentioned(mod.functions.values(), tvm.ir.Call))
    return {op.name for op in callees if isinstance(op, tvm.ir.Op)}


def _mentioned(functions: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    bodies = [f.body for f in functions if isinstance(f, relax.Function | tirx.PrimFunc)]
    tvm_ffi.structural_walk(bodies, (kind, found.append))
    return found
