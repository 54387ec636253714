"""A module's Relax functions, with calls of the backend's kernels in place of all that those can do."""

from functools import partial
from typing import Any

import tvm
from tvm import relax, tirx

from ... import dialect
from ..importer.legalize import mentioned
from ..importer.lift import Shared, op_name
from ..ir.control import Region
from ..ir.graph import Binding
from ..scheduler import Kernels, Scheduler
from . import bindings
from .sequences import SequenceLifter


def generate_kernels(mod: tvm.IRModule, scheduler: Scheduler) -> tuple[tvm.IRModule, Kernels]:
    shared, functions = Shared(mod), {}

    def sequence(name: str, given: relax.SeqExpr, outer: SequenceLifter | None) -> relax.SeqExpr:
        lifter = SequenceLifter(shared, partial(sequence, f"{name}.branch"), outer)
        (steps,) = scheduler.schedule(name, Region((), lifter.lift(given))).values()
        for binding in (step.binding for step in steps if isinstance(step, Binding) and step.binding):
            if op_name(binding.value) == "relax.call_tir":
                scheduler.record(binding.value.args[0].name_hint, [dialect.node_name(binding.var.name)])
        return bindings.write(steps, given.body, given.ty)

    # Only what is still called: most kernels have been lifted.
    pending = sorted((var for var, f in mod.functions_items() if _is_entry(f)), key=lambda var: var.name_hint)
    for var in pending:
        if var not in functions:
            f = functions[var] = mod[var]
            if isinstance(f, relax.Function):
                body = sequence(var.name_hint, f.body, None)
                functions[var] = relax.Function(f.params, body, f.ret_ty, f.is_pure, f.attrs)
            pending += mentioned([functions[var]], tvm.ir.GlobalVar)
    return tvm.IRModule(functions, mod.attrs, mod.global_infos), scheduler.kernels()


def _is_entry(function: Any) -> bool:
    if isinstance(function, tirx.PrimFunc):
        return "global_symbol" in function.attrs
    return not isinstance(function, relax.Function) or dialect.FUNCTION_NAME not in function.attrs
