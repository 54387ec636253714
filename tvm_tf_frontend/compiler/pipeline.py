"""The pipeline: lift each run of bindings to a graph, rewrite, fuse, generate kernels, and hand over to TVM."""

from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax import transform

from . import calls, fuse, ops, rewrite, storage
from .cpu.backend import Backend
from .cuda.backend import Backend as GpuBackend
from .cuda.toolkit import Object
from .graph import Opaque
from .lift import Library, Lifter
from .options import Options


@dataclass(frozen=True)
class Compiled:
    executable: relax.VMExecutable
    # Kernel name -> {"nodes": the names of the bindings that it computes, "flops": those of one call, or None}.
    kernels: dict[str, dict[str, Any]]
    # A GPU's kernels. The executable runs only once it is linked with them.
    gpu_code: Object | None = None
    # The large constants. The executable asks for them by calling `get_params`.
    weights: tuple[tvm.runtime.Tensor, ...] = ()


def compile_module(mod: tvm.IRModule, target: tvm.target.Target, options: Options) -> Compiled:
    gpu = GpuBackend(target, options) if target.kind.name == "cuda" else None
    target = gpu.host if gpu else target
    backend = Backend(target, options)
    with target:
        mod, kernels = generate_kernels(mod, gpu or backend)
        mod = _lower_for_vm(mod, gpu, kernels)
    mod, weights = storage.detach_weights(mod)
    builder = relax.ExecBuilder()
    mod = relax.vm_build._vmcodegen(builder, mod, "bytecode")
    library = backend.link({name: f for name, f in mod.functions_items() if isinstance(f, tirx.PrimFunc)})
    linked = tvm.get_global_func("relax.VMLink")(builder, target, library, [], {})
    return Compiled(relax.VMExecutable(linked), kernels, gpu.compile() if gpu else None, tuple(weights))


def generate_kernels(
    mod: tvm.IRModule, backend: Backend | GpuBackend
) -> tuple[tvm.IRModule, dict[str, dict[str, Any]]]:
    """The module with calls of the backend's functions in place of all that they can do."""
    dispatch = (
        [relax.backend.DispatchSampling(), relax.backend.DispatchSortScan()] if _needs_dispatch(mod) else []
    )
    prepare = [*dispatch, transform.LegalizeOps(skip_ops=list(ops.LIFTS)), transform.ToNonDataflow()]
    mod = tvm.transform.Sequential([*prepare, transform.RemovePurityChecking()])(mod)
    library = Library(mod)
    kernels: dict[str, dict[str, Any]] = {}

    def record(name: str, nodes: tuple[str, ...], flops: Any) -> None:
        entry = kernels.setdefault(name, {"nodes": {}, "flops": flops if isinstance(flops, int) else None})
        entry["nodes"].update(dict.fromkeys(nodes))

    def compile_sequence(sequence: relax.SeqExpr, outer: Lifter | None) -> relax.SeqExpr:
        nodes = backend.lower(rewrite.simplify(Lifter(library, compile_sequence, outer).lift(sequence)))
        steps: list[calls.Launch | Opaque] = []
        fused = fuse.fuse(nodes)
        for step in backend.group(fused) if isinstance(backend, Backend) else fused:
            if isinstance(step, Opaque):
                steps.append(step)
                if callee := _kernel_called(step.binding):
                    record(callee, (step.binding.var.name,), None)
            elif 0 in step.domain:
                steps.append(calls.Launch(None, (), step.output, ()))
            elif isinstance(backend, GpuBackend):
                for number, launch in enumerate(backend.launches(step)):
                    steps.append(launch)
                    record(launch.name, step.names, None if number else step.anchor and step.anchor.flops())
            else:
                steps.append(launch := backend.launch(step))
                record(launch.name, step.names, step.anchor and step.anchor.flops())
        return calls.write(steps, sequence.body, sequence.ty)

    functions = dict(mod.functions_items())
    for name, f in functions.items():
        if isinstance(f, relax.Function):
            functions[name] = relax.Function(
                f.params, compile_sequence(f.body, None), f.ret_ty, f.is_pure, f.attrs
            )
    mod = tvm.IRModule(_without_unused(functions), mod.attrs, mod.global_infos)
    return mod, {name: {**entry, "nodes": list(entry["nodes"])} for name, entry in kernels.items()}


def _lower_for_vm(
    mod: tvm.IRModule, gpu: GpuBackend | None, kernels: dict[str, dict[str, Any]]
) -> tvm.IRModule:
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
        transform.AttachGlobalSymbol(),
    ]
    return tvm.transform.Sequential(passes)(mod)


def _needs_dispatch(mod: tvm.IRModule) -> bool:
    """The passes that handle these operators are in Python, and slow on a large module."""
    special = {"sort", "argsort", "topk", "cumsum", "cumprod", "bucketize", "multinomial_from_uniform"}
    return any(
        op.name.removeprefix("relax.") in special for op in _mentioned(mod.functions.values(), tvm.ir.Op)
    )


def _without_unused(functions: dict[Any, Any]) -> dict[Any, Any]:
    """Drop the PrimFuncs that were lifted."""
    used = _mentioned(functions.values(), tvm.ir.GlobalVar)
    return {
        name: f
        for name, f in functions.items()
        if name in used or not isinstance(f, tirx.PrimFunc) or "global_symbol" in f.attrs
    }


def _mentioned(functions: Any, kind: type) -> set[Any]:
    found: set[Any] = set()
    tvm_ffi.structural_walk(
        [f.body for f in functions if isinstance(f, relax.Function | tirx.PrimFunc)], (kind, found.add)
    )
    return found


def _kernel_called(binding: Any) -> str | None:
    value = binding and binding.value
    is_kernel = isinstance(value, tvm.ir.Call) and getattr(value.op, "name", None) == "relax.call_tir"
    return value.args[0].name_hint if is_kernel else None
