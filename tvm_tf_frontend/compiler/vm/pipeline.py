"""A module's way to bytecode and kernels. LLVM's JIT runs a CPU's, so only saving them needs a linker."""

from collections.abc import Sequence
from dataclasses import replace

import tvm
from tvm import relax, tirx
from tvm.relax import transform

from ...runtime.library import Library, Manifest
from ...runtime.vm import libraries, tensors
from .. import link
from ..cpu import units
from ..cpu.backend import CpuBackend
from ..cuda.backend import CudaBackend
from ..importer.legalize import operators
from ..options import Options
from ..passes.patterns import Stage
from ..scheduler import Kernels, Scheduler
from . import checks, storage
from .functions import generate_kernels


def compile_module(
    mod: tvm.IRModule,
    manifest: Manifest,
    target: tvm.target.Target,
    options: Options,
    passes: Sequence[Stage],
) -> Library:
    gpu = CudaBackend(target, options) if target.kind.name == "cuda" else None
    host = gpu.host if gpu else target
    cpu = CpuBackend(host, options, may_split=False)
    mod, kernels = generate_kernels(mod, Scheduler(gpu or cpu, passes))
    borrows_inputs = not gpu and not any("inplace" in name for name in operators(mod))
    mod, weights = storage.detach_weights(_lower(mod, gpu, kernels))
    builder = relax.ExecBuilder()
    mod = relax.vm_build._vmcodegen(builder, mod, "bytecode")
    module = cpu.packed_module({name: f for name, f in mod.functions_items() if isinstance(f, tirx.PrimFunc)})
    executable = libraries.function("relax.VMLink")(builder, host, module, [], {})
    # This cannot wait for `save`: an executable that has run logs a warning for each constant that it writes.
    bytecode = libraries.function("runtime.ModulePackImportsToLLVM")(executable, False, str(host), "")
    gpu_code = gpu.compile_for_vm() if gpu else None

    def code() -> bytes:
        objects = [units.object_file(part) for part in (module, bytecode) if part is not None]
        extra, needs = ([gpu_code.code], gpu_code.libraries) if gpu_code else ([], ())
        return link.for_tvm(manifest.machine.architecture, [*objects, *extra], needs)

    manifest = replace(manifest, kernels=kernels, borrows_inputs=borrows_inputs)
    return Library(manifest, [*map(tensors.as_array, weights)], code, None if gpu_code else executable)


def _lower(mod: tvm.IRModule, gpu: CudaBackend | None, kernels: Kernels) -> tvm.IRModule:
    passes = [
        transform.LegalizeOps(skip_ops=["relax.reshape"]),
        transform.CallTIRRewrite(),
        *([gpu.take_functions(kernels)] if gpu else []),
        transform.StaticPlanBlockMemory(),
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
