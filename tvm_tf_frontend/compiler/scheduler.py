"""From a region to its steps: run the passes, fuse, and have the backend generate each kernel."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ..symbolic import algebra as ix
from ..symbolic.algebra import Index
from . import calls, tracing
from .backend import Backend
from .calls import Launch, Step
from .ir import control
from .ir.control import Region
from .ir.graph import Effect, Graph
from .ir.printer import Printer
from .passes.fuse import FusedKernel
from .passes.patterns import Stage

# Kernel name -> {"nodes": the names of the bindings that it computes, "flops": those of one call, or None}.
Kernels = dict[str, dict[str, Any]]


class Scheduler:
    def __init__(self, backend: Backend, passes: Sequence[Stage]) -> None:
        """The backend's own passes follow these."""
        self._backend, self._passes = backend, [*passes, *backend.passes()]
        self._kernels: Kernels = {}

    def schedule(self, name: str, whole: Region) -> dict[Region, Sequence[Step]]:
        """The launches and effects of each region, in order."""
        _inspect(name, "import", whole, Counter())
        for each in self._passes:
            hits: Counter[str] = Counter()
            for region, _ in control.regions_in(whole):
                region.nodes = each.run(region.nodes, hits)
            _inspect(name, each.name, whole, hits)
        steps = {
            region: self._steps(region.nodes, iteration) for region, iteration in control.regions_in(whole)
        }
        tracing.dump(f"{name}.fuse.ir", lambda: calls.text(whole, steps))
        return steps

    def record(self, name: str, nodes: Iterable[str], flops: int | None = None) -> None:
        self._kernels.setdefault(name, {"nodes": {}, "flops": flops})["nodes"].update(dict.fromkeys(nodes))

    def kernels(self) -> Kernels:
        return {name: {**entry, "nodes": list(entry["nodes"])} for name, entry in self._kernels.items()}

    def _steps(self, nodes: Graph, iteration: Index) -> Sequence[Step]:
        steps: list[Step] = []
        for kernel in self._backend.kernels(nodes, iteration):
            if isinstance(kernel, control.OpaqueKernel):
                self.record(kernel.name, kernel.names)
            elif isinstance(kernel, control.Call) and kernel.function == control.RUN_CLUSTER:
                self.record(kernel.function, kernel.names)
            steps += [kernel] if isinstance(kernel, Effect) else self._launches(kernel)
        return steps

    def _launches(self, kernel: FusedKernel) -> list[Launch]:
        if 0 in kernel.domain:
            return [Launch(None, (), kernel.output, ())]
        flops = kernel.anchor.flops() if kernel.anchor else None
        # A core moves about one element a cycle.
        moved = ix.total([ix.product(kernel.domain), *(x.size for x in kernel.inputs)])
        work = kernel.anchor.work() if kernel.anchor else moved
        facts: dict[str, Any] = {"nodes": kernel.names, "work": work, "is_copy": kernel.is_copy}
        launches = [replace(x, **facts) for x in self._backend.launches(kernel)]
        for number, launch in enumerate(launches):
            self.record(
                str(launch.name), kernel.names, flops if isinstance(flops, int) and not number else None
            )
        return launches


def _inspect(function: str, stage: str, region: Region, hits: Counter[str]) -> None:
    counts = "".join(f"# {pattern}: {count}\n" for pattern, count in hits.items())
    tracing.dump(f"{function}.{stage}.ir", lambda: counts + Printer().text(region))
    tracing.verify(region, stage)
