"""Compiling one Relax function: import it, run the passes, and generate its kernels and its host code."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tvm
from tvm import relax

from ... import dialect
from ...symbolic.algebra import Index
from .. import calls, tracing
from ..backend import Backend
from ..calls import Launch, Step
from ..cpu.backend import CpuBackend
from ..importer import regions
from ..importer.lift import Shared, op_name
from ..ir import control
from ..ir.control import Region
from ..ir.graph import Binding, Effect, Graph
from ..ir.printer import Printer
from ..passes import rewrite
from .sequences import SequenceLifter

# Kernel name -> {"nodes": the names of the bindings that it computes, "flops": those of one call, or None}.
Kernels = dict[str, dict[str, Any]]


class FunctionCompiler:
    def __init__(self, mod: tvm.IRModule, backend: Backend) -> None:
        self._shared, self._backend = Shared(mod), backend
        self._kernels: Kernels = {}

    def compile(self, name: str, function: relax.Function) -> relax.Function:
        if isinstance(self._backend, CpuBackend) and dialect.LOOP_STATE in function.attrs:
            try:
                return self._native_loop(name, function, self._backend)
            except regions.NeedsTheVm as reason:
                tracing.missed([name], "is a loop that is left to the VM", str(reason))
        body = self._sequence(name, function.body, None)
        return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)

    def kernels(self) -> Kernels:
        """Those that the VM calls."""
        return {name: {**entry, "nodes": list(entry["nodes"])} for name, entry in self._kernels.items()}

    def _native_loop(self, name: str, body: relax.Function, backend: CpuBackend) -> relax.Function:
        """What stands in for the body runs every iteration, and says stop."""
        region = regions.import_loop(self._shared, body)
        steps = self._schedule(name, region)
        symbol = f"loop_{sum(kernel.startswith('loop_') for kernel in self._kernels)}"
        constants = backend.native(symbol, region, steps)
        self._record(symbol, (node for each in steps.values() for step in each for node in _nodes(step)))
        return calls.call_native(body, symbol, constants)

    def _sequence(self, name: str, sequence: relax.SeqExpr, outer: SequenceLifter | None) -> relax.SeqExpr:
        lifter = SequenceLifter(self._shared, partial(self._sequence, f"{name}.branch"), outer)
        (steps,) = self._schedule(name, Region((), lifter.lift(sequence))).values()
        for step in steps:
            if isinstance(step, Launch) and step.name:
                self._record(step.name, step.nodes, step.flops if isinstance(step.flops, int) else None)
            elif (
                isinstance(step, Binding) and op_name(step.binding and step.binding.value) == "relax.call_tir"
            ):
                self._record(step.binding.value.args[0].name_hint, [step.binding.var.name])
        return calls.write(steps, sequence.body, sequence.ty)

    def _schedule(self, name: str, whole: Region) -> dict[Region, Sequence[Step]]:
        """Run the passes, and give the launches and effects of each region, in order."""
        _inspect(name, "import", whole, Counter())
        for each in [*rewrite.shared_passes(), *self._backend.passes()]:
            hits: Counter[str] = Counter()
            for region, _ in control.regions_in(whole):
                region.nodes = each.run(region.nodes, hits)
            _inspect(name, each.name, whole, hits)
        steps = {
            region: self._steps(region.nodes, iteration) for region, iteration in control.regions_in(whole)
        }
        tracing.dump(f"{name}.fuse.ir", lambda: calls.text(whole, steps))
        return steps

    def _steps(self, nodes: Graph, iteration: Index) -> Sequence[Step]:
        steps: list[Step] = []
        for kernel in self._backend.kernels(nodes, iteration):
            if isinstance(kernel, Effect):
                steps.append(kernel)
            elif 0 in kernel.domain:
                steps.append(Launch(None, (), kernel.output, ()))
            else:
                for number, launch in enumerate(self._backend.launches(kernel)):
                    flops = kernel.anchor.flops() if kernel.anchor and not number else None
                    steps.append(replace(launch, nodes=kernel.names, flops=flops))
        return steps

    def _record(self, name: str, nodes: Iterable[str], flops: int | None = None) -> None:
        self._kernels.setdefault(name, {"nodes": {}, "flops": flops})["nodes"].update(dict.fromkeys(nodes))


def _inspect(function: str, stage: str, region: Region, hits: Counter[str]) -> None:
    counts = "".join(f"# {pattern}: {count}\n" for pattern, count in hits.items())
    tracing.dump(f"{function}.{stage}.ir", lambda: counts + Printer().text(region))
    tracing.verify(region, stage)


def _nodes(step: Step) -> Sequence[str]:
    return step.nodes if isinstance(step, Launch) else step.names
