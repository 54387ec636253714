"""The CPU's half of compiling a module."""

from collections.abc import Hashable, Sequence

import tvm
from tvm import tirx

from ..calls import Launch
from ..fuse import Kernel
from ..graph import Graph, Opaque
from ..options import Options
from . import bands, function, general, lower
from .machine import Machine
from .maps import MapSchedule
from .schedule import Scheduled


class Backend:
    def __init__(self, target: tvm.target.Target, options: Options) -> None:
        self.target, self.options, self.machine = target, options, Machine.of(target)
        self.functions: dict[Hashable, function.Function] = {}

    def lower(self, nodes: Graph) -> Graph:
        """Replace each product and convolution with an anchor that `launch` has a generator for."""
        return lower.lower(nodes, self.machine, self.options)

    def group(self, steps: Sequence[Kernel | Opaque]) -> Sequence[Kernel | Opaque]:
        return bands.group(steps, self.machine)

    def launch(self, kernel: Kernel) -> Launch:
        dtypes = tuple(node.dtype for node in (*kernel.inputs, kernel.output))
        key = (kernel.key(), dtypes)
        if key not in self.functions:
            anchor = kernel.anchor
            is_map = not isinstance(anchor, Scheduled)
            schedule = MapSchedule(kernel, self.machine) if is_map else anchor.schedule(kernel, self.machine)  # type: ignore[union-attr]
            name = f"{'map' if is_map else type(anchor).__name__.lower()}_{len(self.functions)}"
            self.functions[key] = function.generate(name, schedule, dtypes, has_offset=kernel.offset != 0)
        made = self.functions[key]
        scalars = [kernel.offset if symbol is function.OFFSET else symbol for symbol in made.symbols]
        return Launch(made.name, kernel.inputs, kernel.output, scalars)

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
