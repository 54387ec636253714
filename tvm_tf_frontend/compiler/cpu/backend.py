"""The CPU's half of compiling a module."""

from collections.abc import Hashable, Sequence

import tvm
from tvm import tirx

from ..calls import Launch
from ..expr import Index
from ..fuse import Kernel
from ..graph import Graph, Opaque
from ..options import Options
from . import bands, function, general, lower
from .gemm import Gemm
from .machine import Machine
from .maps import MapSchedule
from .schedule import Schedule, Scheduled


class Backend:
    def __init__(self, target: tvm.target.Target, options: Options) -> None:
        self.target, self.options, self.machine = target, options, Machine.of(target)
        self.functions: dict[Hashable, function.Function] = {}

    def lower(self, nodes: Graph, trip: Index = 0) -> Graph:
        """Replace each product and convolution with an anchor that has a generator."""
        lowered = lower.lower(nodes, self.machine, self.options)
        for node in lowered:
            if isinstance(node, Gemm):
                node.trip = trip
        return lowered

    def group(self, steps: Sequence[Kernel | Opaque]) -> Sequence[Kernel | Opaque]:
        return bands.group(steps, self.machine)

    def launches(self, kernel: Kernel) -> Sequence[Launch]:
        dtypes = tuple(node.dtype for node in (*kernel.inputs, kernel.output))
        key = (kernel.key(), dtypes)
        if key not in self.functions:
            kind = type(kernel.anchor).__name__.lower() if kernel.anchor else "map"
            name, schedule = f"{kind}_{len(self.functions)}", self._schedule(kernel)
            self.functions[key] = function.generate(name, schedule, dtypes, has_offset=kernel.offset != 0)
        made = self.functions[key]
        scalars = [kernel.offset if symbol is function.OFFSET else symbol for symbol in made.symbols]
        return [Launch(made.name, kernel.inputs, kernel.output, scalars)]

    def _schedule(self, kernel: Kernel) -> Schedule:
        if isinstance(kernel.anchor, Scheduled):
            return kernel.anchor.schedule(kernel, self.machine)
        return MapSchedule(kernel, self.machine)

    def link(self, others: dict[tvm.ir.GlobalVar, tirx.PrimFunc]) -> tvm.runtime.Module | None:
        """One library of the generated functions and the module's other ones."""
        if not others and not self.functions:
            return None
        target, passes = self.target.with_host(self.target), tirx.transform
        mod = tvm.IRModule(
            {name: f for made in self.functions.values() for name, f in made.definitions.items()}
        )
        # The compiler has checked the arguments, and the code needs no simplifying.
        steps = [
            passes.BindTarget(target),
            passes.MakePackedAPI(),
            passes.SkipAssert(),
            passes.LowerTVMBuiltin(),
        ]
        mod = tvm.transform.Sequential(steps)(mod)
        mod.update(general.lower(others, target))
        return tvm.get_global_func("target.build.llvm")(mod, self.target)
