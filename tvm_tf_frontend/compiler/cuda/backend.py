"""The GPU's half of compiling a module."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from ...errors import BuildError, UsageError
from ...runtime.machine import this_architecture
from ...symbolic.algebra import Index
from ...tir.writer import int64
from .. import tracing
from ..calls import Launch
from ..cpu.attention import Attention
from ..cpu.backend import CpuBackend
from ..cpu.general import Functions
from ..ir import dims, nests, scalar
from ..ir.control import OpaqueKernel
from ..ir.graph import Effect, Graph, Input, Node, Product
from ..options import Options
from ..passes.fuse import FusedKernel, fuse
from ..passes.patterns import Pass, Stage
from ..passes.rewrite import empty_product
from . import algorithms, attention, maps, products, toolkit
from .halves import Halves
from .routine import Temporary, Unit
from .values import Arguments


class CudaBackend:
    device = 2

    def __init__(self, target: tvm.target.Target, options: Options) -> None:
        self.toolkit, self.options, self.arch = toolkit.find(), options, str(target.attrs["arch"])
        self.host = target.host or tvm.target.Target("llvm")
        self.toolkit.check(self.arch)
        if options.precision == "tf32" and int(self.arch.removeprefix("sm_").rstrip("af")) < 80:
            raise UsageError(f"precision='tf32' needs sm_80 or later, not {self.arch}.")
        if not str(self.host.attrs.get("mtriple", this_architecture())).startswith(this_architecture()):
            raise BuildError("A model for CUDA must be compiled on the kind of CPU that will drive the GPU.")
        self._unit, self._cpu = Unit(), CpuBackend(self.host, options)
        self.builder = self._cpu.builder
        # By the name of the PrimFunc that each stands for.
        self._routines: dict[str, tuple[str, Sequence[Temporary]]] = {}

    def passes(self) -> Sequence[Stage]:
        return [Pass("lower", [empty_product]), *[Halves()] * (self.options.precision == "float16")]

    def kernels(self, nodes: Graph, iteration: Index) -> Sequence[FusedKernel | Effect]:
        return [self._with_temporaries(x) if isinstance(x, OpaqueKernel) else x for x in fuse(nodes)]

    def launches(self, kernel: FusedKernel) -> Sequence[Launch]:
        body = scalar.replace_loads(
            kernel.body, lambda x: scalar.load(kernel.inputs[x.data], x.args, x.dtype)
        )
        axes = nests.axes_among(nests.positions(kernel.domain))
        work = maps.Work(axes, body, kernel.address, kernel.offset, kernel.output)
        routines: Iterable[tuple[str, Arguments]]
        if isinstance(kernel.anchor, Attention):
            routines = [("attention", attention.generate(kernel.anchor, work))]
        elif kernel.anchor:
            assert isinstance(kernel.anchor, Product)
            routines = products.generate(kernel.anchor, work, self.options)
        else:
            routines = maps.generate(work)
        return [made.launch(self._unit.add(made.routine, label)) for label, made in routines]

    def opaque(self, kernel: OpaqueKernel) -> str:
        return self._cpu.opaque(kernel) if _runs_on_host(kernel.function) else self._routines[kernel.name][0]

    def objects(self, host: Functions) -> Sequence[bytes]:
        return [*self._cpu.objects(host), *([self._compile()] if self._unit.names else [])]

    def take_functions(self, kernels: dict[str, dict[str, Any]]) -> tvm.transform.Pass:
        """For the VM: a routine in place of each PrimFunc, in `kernels` too. Follows CallTIRRewrite."""
        return tvm.transform.module_pass(
            lambda mod, _: self._take_functions(mod, kernels), 0, "TakeFunctions"
        )

    def compile_for_vm(self) -> toolkit.Object | None:
        if not self._unit.names:
            return None
        return toolkit.Object(self._compile("#define TTF_FOR_VM\n"), (str(self.toolkit.runtime),))

    def _compile(self, prefix: str = "") -> bytes:
        source = prefix + self._unit.source()
        tracing.dump("kernels.cu", lambda: source)
        return self.toolkit.compile(source, self.arch, fast_math=self.options.fast_math)

    def _routine(self, name: str, function: tirx.PrimFunc) -> tuple[str, Sequence[Temporary]]:
        if name not in self._routines:
            routine = algorithms.translate(name, function)
            self._routines[name] = self._unit.add(routine, name.removeprefix("tf_")), routine.temporaries
        return self._routines[name]

    def _with_temporaries(self, kernel: OpaqueKernel) -> OpaqueKernel:
        if _runs_on_host(kernel.function):
            return kernel
        given = iter(kernel.inputs)
        arguments = [next(given) if x is None else x for x in kernel.operands]
        arguments += [] if kernel.in_place else kernel.results
        values = [[*map(dims.to_tir, x.shape)] if isinstance(x, Node) else dims.to_tir(x) for x in arguments]
        results = [*kernel.results]
        for dtype, shape in self._routine(kernel.name, kernel.function)[1]:
            sizes = map(dims.from_tir, _sizes(shape, kernel.function, values))
            results.append(Input(tuple(map(dims.size, sizes)), dtype, (), object()))
        return replace(kernel, results=tuple(results))

    def _take_functions(self, mod: tvm.IRModule, kernels: dict[str, dict[str, Any]]) -> tvm.IRModule:
        functions = dict(mod.functions_items())
        taken = {}
        for var, function in mod.functions_items():
            if isinstance(function, tirx.PrimFunc) and not _runs_on_host(function):
                name, temporaries = self._routine(var.name_hint, functions.pop(var))
                taken[var] = name, function, temporaries
                nodes = kernels.pop(var.name_hint, {}).get("nodes", [])
                kernels.setdefault(name, {"nodes": [], "flops": None})["nodes"].extend(nodes)
        if not taken:
            return mod

        def redirected(call: Any) -> Any:
            if call.op not in taken:
                return call
            name, function, temporaries = taken[call.op]
            arguments = [*call.args, *(_allocation(*entry, function, call) for entry in temporaries)]
            return tvm.ir.Call(relax.ExternFunc(name), arguments, ty_args=[call.ty], ret_ty=call.ty)

        for var, function in functions.items():
            if isinstance(function, relax.Function):
                functions[var] = tvm_ffi.structural_map(function, (tvm.ir.Call, redirected))
        mod = tvm.IRModule(functions, mod.attrs, mod.global_infos)
        return relax.transform.Normalize()(mod) if any(entry[2] for entry in taken.values()) else mod


def _runs_on_host(function: tirx.PrimFunc) -> bool:
    return bool(function.attrs.get("tirx.is_host_func"))


def _allocation(dtype: str, shape: Sequence[Any], function: tirx.PrimFunc, call: Any) -> Any:
    values = [x.ty.shape.values if isinstance(x.ty, relax.TensorType) else x for x in call.args]
    return relax.op.builtin.alloc_tensor(relax.ShapeExpr(_sizes(shape, function, values)), dtype, 0)


def _sizes(shape: Sequence[Any], function: tirx.PrimFunc, arguments: Sequence[Any]) -> list[Any]:
    """A shape in terms of the function's variables, for one call. A tensor argument is given as its shape."""
    values: dict[Any, Any] = {}
    for parameter, argument in zip(function.params, arguments, strict=True):
        is_tensor = tirx.buffer.is_buffer_var(parameter)
        values.update(zip(parameter.shape, argument, strict=True) if is_tensor else [(parameter, argument)])
    return [
        tvm_ffi.structural_map(int64(size), (tvm.ir.Var, values.__getitem__)).astype("int64")
        for size in shape
    ]
