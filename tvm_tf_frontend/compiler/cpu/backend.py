"""The CPU's half of compiling a module."""

import itertools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import tvm
import tvm_ffi
from tvm import tirx

from ...runtime.vm.tensors import NUMPY_ALIGNMENT
from ...symbolic.algebra import Index
from ..calls import Launch, Step
from ..host import frame, writer
from ..ir import control
from ..ir.control import Region
from ..ir.graph import Constant, Effect, Graph
from ..options import Options
from ..passes.fuse import FusedKernel, fuse
from ..passes.patterns import Pass
from . import content, depth_first, function, general, lower, units
from .gemm import Gemm
from .general import Functions
from .machine import Cpu
from .maps import MapSchedule
from .schedule import Schedule, Scheduled
from .units import Unit

# Linking takes 50 ms more than LLVM's JIT. It is repaid by this many kernels, or by one with an anchor.
_KERNELS_WORTH_LINKING = 16


@dataclass(frozen=True)
class CpuCode:
    # For a linker. They are made when first asked for, unless `needs_linking`.
    objects: Callable[[], Sequence[bytes]]
    needs_linking: bool
    # Otherwise the same code as one module for LLVM's JIT, or None if there is no code.
    module: tvm.runtime.Module | None = None


class CpuBackend:
    def __init__(self, target: tvm.target.Target, options: Options, *, may_link: bool = False) -> None:
        """With `may_link`, a module that repays it is compiled on threads and cached, and needs a linker."""
        self.target, self.options, self.machine = target, options, Cpu.of(target)
        # By the digest of their content.
        self.functions: dict[str, function.Function] = {}
        self.builder = units.Builder(target, [self.machine, function.WORTH_THREADS, general.WORTH_THREADS])
        self._may_link, self._links = may_link, False
        self._workers: list[Unit] = []
        # Host code, and the kernels that it calls which are not generated here.
        self._host: dict[tvm.ir.GlobalVar, tirx.PrimFunc] = {}
        self._opaque: dict[str, tirx.PrimFunc] = {}

    def passes(self) -> Sequence[Pass]:
        return lower.passes(self.machine, self.options)

    def kernels(self, nodes: Graph, iteration: Index) -> Sequence[FusedKernel | Effect]:
        for node in nodes:
            if isinstance(node, Gemm):
                node.iteration = iteration
        return depth_first.group(fuse(nodes), self.machine)

    def launches(self, kernel: FusedKernel) -> Sequence[Launch]:
        own = content.of(kernel)
        if own.digest not in self.functions:
            if kernel.anchor or len(self.functions) >= _KERNELS_WORTH_LINKING:
                self.prefer_linking()
            self.functions[own.digest] = self._function(own)
        made = self.functions[own.digest]
        return [Launch(made.name, kernel.inputs, kernel.output, [own.arguments[x] for x in made.symbols])]

    def prefer_linking(self) -> None:
        """From now on, each kernel goes to LLVM while the next is generated."""
        if self._may_link and not self._links:
            self._links = True
            for unit in self._workers:
                self.builder.start(unit)

    def _function(self, own: content.Content) -> function.Function:
        kernel, key, offered = own.kernel, self.builder.key(own.digest), list(own.arguments)
        kind = type(kernel.anchor).__name__.lower() if kernel.anchor else "map"
        # The worker is named by its content, so that its object file serves any model.
        name, callee = f"{kind}_{len(self.functions)}", tvm.ir.GlobalVar(f"{kind}_{own.digest[:32]}")
        schedule, dtypes = self._schedule(kernel), [node.dtype for node in (*kernel.inputs, kernel.output)]
        # The note says which of the kernel's symbols the worker takes.
        note, lowered = self.builder.find(key) if self._links else None, None
        if note is None:
            worker, symbols = function.generate(schedule, dtypes)
            note = json.dumps([*map(offered.index, symbols)]).encode()
            lowered = self._lowered(self._lower_kernels, {callee: worker})
        self._workers.append(Unit(name, key, lowered, note, is_called=True))
        if self._links:
            self.builder.start(self._workers[-1])
        return function.Function(name, [offered[k] for k in json.loads(note)], dtypes, schedule, callee)

    def native(self, name: str, region: Region, steps: Mapping[Region, Sequence[Step]]) -> Sequence[Constant]:
        """Add a packed function that runs a region, and give the constants that it takes last."""
        made = writer.generate(name, region, steps, {f.name: f for f in self.functions.values()})
        self._host |= made.functions
        for step in itertools.chain.from_iterable(steps.values()):
            if isinstance(step, control.OpaqueKernel):
                self._opaque[writer.kernel_name(step)] = step.function
        return made.constants

    def _schedule(self, kernel: FusedKernel) -> Schedule:
        if isinstance(kernel.anchor, Scheduled):
            return kernel.anchor.schedule(kernel, self.machine)
        return MapSchedule(kernel, self.machine)

    def link(self, called: Collection[str], others: Functions) -> CpuCode:
        """The code of the module's `others` and the generated functions, of which Relax calls `called`."""
        if len(called) + len(self._opaque) > _KERNELS_WORTH_LINKING:
            self.prefer_linking()
        opaque = {tvm.ir.GlobalVar(n): f.with_attr("global_symbol", n) for n, f in self._opaque.items()}
        callers = [
            self._unit(name, self._lower_general, group)
            for name, group in general.groups(others | opaque).items()
        ]
        if self._host:
            callers.append(self._unit("host", self._lower_host, self._host | frame.heap_functions()))
        entries = {tvm.ir.GlobalVar(f.name): f.entry() for f in self.functions.values() if f.name in called}
        if entries:
            callers.append(self._unit("entries", self._lower_kernels, entries))
        objects = partial(self.builder.objects, [*self._workers, *callers])
        if self._links:
            return CpuCode(objects().copy, needs_linking=True)
        whole = tvm.IRModule()
        for unit in [*self._workers, *callers]:
            whole.update(unit.functions)
        module = units.to_llvm("module", whole, self.target) if self._workers or callers else None
        return CpuCode(objects, needs_linking=False, module=module)

    def _unit(self, name: str, lowering: Callable[[Functions], tvm.IRModule], functions: Functions) -> Unit:
        """Its key is all of its TIR, in which a worker's name stands for that worker's content."""
        if not self._links:
            return Unit(name, None, self._lowered(lowering, functions))
        ordered = sorted(functions.items(), key=lambda item: item[0].name_hint)
        key = self.builder.key(name + tvm.ir.save_json(tvm.runtime.convert(ordered)))
        is_found = self.builder.find(key) is not None
        unit = Unit(name, key, None if is_found else self._lowered(lowering, functions))
        self.builder.start(unit)
        return unit

    def _lowered(self, lowering: Callable[[Functions], tvm.IRModule], functions: Functions) -> tvm.IRModule:
        # The caller's PassContext is no part of a unit's key, so it must not change the code.
        with tvm.transform.PassContext():
            mod = lowering(functions)
        for name, entry in mod.functions_items():
            if "global_symbol" in entry.attrs:
                mod[name] = tvm_ffi.structural_map(entry, (tirx.AttrStmt, _with_numpy_alignment))
        return mod

    def _lower_kernels(self, functions: Functions) -> tvm.IRModule:
        """The compiler has checked the arguments, and the code needs no simplifying."""
        passes = tirx.transform
        steps = [self._bind_target(), passes.MakePackedAPI(), passes.SkipAssert(), passes.LowerTVMBuiltin()]
        return tvm.transform.Sequential(steps)(tvm.IRModule(functions))

    def _lower_host(self, functions: Functions) -> tvm.IRModule:
        steps = [self._bind_target(), tirx.transform.LowerTVMBuiltin(), tirx.transform.LowerIntrin()]
        return tvm.transform.Sequential(steps)(tvm.IRModule(functions))

    def _lower_general(self, functions: Functions) -> tvm.IRModule:
        return general.lower(functions, self.target.with_host(self.target))

    def _bind_target(self) -> tvm.transform.Pass:
        return tirx.transform.BindTarget(self.target.with_host(self.target))


def _with_numpy_alignment(promise: tirx.AttrStmt) -> tirx.AttrStmt:
    """So that an input need not be copied."""
    if promise.attr_key != "storage_alignment":
        return promise
    alignment = tirx.IntImm("int32", min(int(promise.value), NUMPY_ALIGNMENT))
    return tirx.AttrStmt(promise.node, promise.attr_key, alignment, promise.body)
