"""The CPU's half of compiling a module."""

import json
from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import tirx

from ...runtime.arrays import NUMPY_ALIGNMENT
from ...symbolic.algebra import Index
from ..calls import Launch
from ..ir.control import OpaqueKernel
from ..ir.graph import Effect, Graph
from ..options import Options
from ..passes.fuse import FusedKernel, fuse
from ..passes.patterns import Pass
from . import content, depth_first, function, general, lower, units
from .amx import AmxGemm
from .gemm import Gemm
from .general import Functions
from .machine import Cpu
from .maps import MapSchedule
from .schedule import Schedule, Scheduled
from .units import Unit

# Each unit has a fixed cost. Threads and the cache repay it for this many kernels, or for one with an anchor.
_KERNELS_WORTH_SPLITTING = 16
_MOST_BRANCHES_TO_OPTIMISE = 500


class CpuBackend:
    device = 1

    def __init__(
        self, target: tvm.target.Target, options: Options, *, may_split: bool = True, is_native: bool = False
    ) -> None:
        """With `may_split`, a large module is cut into units, which are compiled on threads and cached."""
        self.target, self.options, self.machine = target, options, Cpu.of(target, is_native=is_native)
        self.uses_amx = False
        # By the digest of their content.
        self.functions: dict[str, function.Function] = {}
        self.builder = units.Builder(target, [self.machine, function.WORTH_THREADS, general.WORTH_THREADS])
        self._may_split, self._is_split = may_split, False
        self._units: list[Unit] = []
        self._opaque: set[str] = set()

    def passes(self) -> Sequence[Pass]:
        return lower.passes(self.machine, self.options)

    def kernels(self, nodes: Graph, iteration: Index) -> Sequence[FusedKernel | Effect]:
        for node in nodes:
            if isinstance(node, Gemm):
                node.iteration = iteration
                self.uses_amx |= isinstance(node, AmxGemm)
        return depth_first.group(fuse(nodes), self.machine)

    def launches(self, kernel: FusedKernel) -> Sequence[Launch]:
        own = content.of(kernel)
        if own.digest not in self.functions:
            if kernel.anchor or len(self.functions) >= _KERNELS_WORTH_SPLITTING:
                self._split()
            self.functions[own.digest] = self._function(own)
        made = self.functions[own.digest]
        scalars = [own.arguments[x] for x in made.symbols]
        return [Launch(made.name, kernel.inputs, kernel.output, scalars, made.symbol)]

    def opaque(self, kernel: OpaqueKernel) -> str:
        name = f"opaque_{kernel.name}"
        if name not in self._opaque:
            self._opaque.add(name)
            if len(self.functions) + len(self._opaque) > _KERNELS_WORTH_SPLITTING:
                self._split()
            self._add_general({tvm.ir.GlobalVar(name): kernel.function.with_attr("global_symbol", name)})
        return name

    def objects(self, host: Functions) -> Sequence[bytes]:
        self._add_unit("host", self._lower_host, host, is_optimised=_repays_optimising(host))
        return self.builder.objects(self._units) if self._is_split else [units.object_file(self._module())]

    def packed_module(self, others: Functions) -> tvm.runtime.Module | None:
        """For the VM: each generated kernel as a packed function, and the module's other functions."""
        self._add_general(others)
        if entries := {tvm.ir.GlobalVar(f.name): f.packed() for f in self.functions.values()}:
            self._add_unit("packed", self._lower_packed, entries)
        return self._module() if self._units else None

    def _split(self) -> None:
        """From now on, each kernel goes to LLVM while the next is generated."""
        if self._may_split and not self._is_split:
            self._is_split = True
            for unit in self._units:
                self.builder.start(unit)

    def _function(self, own: content.Content) -> function.Function:
        kernel, key, offered = own.kernel, self.builder.key(own.digest), list(own.arguments)
        kind = type(kernel.anchor).__name__.lower() if kernel.anchor else "map"
        # The symbol is made of the content, so that the object file serves any model.
        name, symbol = f"{kind}_{len(self.functions)}", f"{kind}_{own.digest[:32]}"
        dtypes = [node.dtype for node in (*kernel.inputs, kernel.output)]
        # The note says which of the kernel's symbols it takes.
        note, lowered = self.builder.find(key) if self._is_split else None, None
        if note is None:
            functions, symbols = function.generate(symbol, self._schedule(kernel), dtypes)
            note = json.dumps([*map(offered.index, symbols)]).encode()
            lowered = self._lowered(self._lower_kernel, functions)
        self._start(Unit(name, key, lowered, note))
        return function.Function(name, symbol, dtypes, [offered[k] for k in json.loads(note)])

    def _schedule(self, kernel: FusedKernel) -> Schedule:
        if isinstance(kernel.anchor, Scheduled):
            return kernel.anchor.schedule(kernel, self.machine)
        return MapSchedule(kernel, self.machine)

    def _add_general(self, functions: Functions) -> None:
        for name, group in general.groups(functions).items():
            self._add_unit(name, self._lower_general, group)

    def _add_unit(
        self,
        name: str,
        lowering: Callable[[Functions], tvm.IRModule],
        functions: Functions,
        *,
        is_optimised: bool = True,
    ) -> None:
        """Its key is all of its TIR, in which a kernel's symbol stands for that kernel's content."""
        key = None
        if self._is_split:
            ordered = sorted(functions.items(), key=lambda item: item[0].name_hint)
            key = self.builder.key(name + tvm.ir.save_json(tvm.runtime.convert(ordered)))
        is_found = key and self.builder.find(key) is not None
        self._start(
            Unit(
                name, key, None if is_found else self._lowered(lowering, functions), is_optimised=is_optimised
            )
        )

    def _start(self, unit: Unit) -> None:
        self._units.append(unit)
        if self._is_split:
            self.builder.start(unit)

    def _module(self) -> tvm.runtime.Module:
        whole = tvm.IRModule()
        for unit in self._units:
            whole.update(unit.functions)
        return units.to_llvm("module", whole, self.target)

    def _lowered(self, lowering: Callable[[Functions], tvm.IRModule], functions: Functions) -> tvm.IRModule:
        # The caller's PassContext is no part of a unit's key, so it must not change the code.
        with tvm.transform.PassContext():
            mod = lowering(functions)
        for name, entry in mod.functions_items():
            if "global_symbol" in entry.attrs:
                mod[name] = tvm_ffi.structural_map(entry, (tirx.AttrStmt, _with_numpy_alignment))
        return mod

    def _lower_kernel(self, functions: Functions) -> tvm.IRModule:
        """The code needs no simplifying."""
        steps = [self._bind_target(), tirx.transform.SkipAssert(), tirx.transform.LowerTVMBuiltin()]
        return tvm.transform.Sequential(steps)(tvm.IRModule(functions))

    def _lower_packed(self, functions: Functions) -> tvm.IRModule:
        """The compiler has checked the arguments."""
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


def _repays_optimising(host: Functions) -> bool:
    """LLVM takes five times as long over it then, which gains a few nanoseconds for each call of a kernel."""
    found: list[tirx.Stmt] = []
    tvm_ffi.structural_walk([f.body for f in host.values()], ((tirx.While, tirx.IfThenElse), found.append))
    return len(found) <= _MOST_BRANCHES_TO_OPTIMISE and any(isinstance(x, tirx.While) for x in found)


def _with_numpy_alignment(promise: tirx.AttrStmt) -> tirx.AttrStmt:
    """So that an input need not be copied."""
    if promise.attr_key != "storage_alignment":
        return promise
    alignment = tirx.IntImm("int32", min(int(promise.value), NUMPY_ALIGNMENT))
    return tirx.AttrStmt(promise.node, promise.attr_key, alignment, promise.body)
