"""Lowering the functions that are not generated here: the converter's kernels with loops, and TVM's own."""

from functools import reduce
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...tir.writer import Writer, int64
from .. import parse
from .function import WORTH_THREADS


def lower(functions: dict[tvm.ir.GlobalVar, tirx.PrimFunc], target: tvm.target.Target) -> tvm.IRModule:
    """As far as the code generator takes them."""
    described = {
        name: f for name, f in functions.items() if parse.description(f) is not None and parse.domain(f)
    }
    ours = tvm.IRModule({name: _open_up(function) for name, function in described.items()})
    others = tvm.IRModule({name: function for name, function in functions.items() if name not in described})
    bind, passes = tirx.transform.BindTarget(target), tirx.transform
    if described:
        # Not TVM's pipeline, whose simplifier takes floats for real numbers.
        steps = [bind, passes.FlattenBuffer(), passes.BF16ComputeLegalize(), passes.MakePackedAPI()]
        ours = tvm.transform.Sequential([*steps, passes.BF16StorageLegalize()])(ours)
    if len(described) < len(functions):
        ours.update(tirx.get_tir_pipeline("default")[0](bind(others)))
    return tvm.transform.Sequential([passes.LowerTVMBuiltin(), passes.LowerIntrin()])(ours)


def _open_up(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """The kernel as plain loops. Where there is enough work, the outer ones run in parallel."""
    nest, realize = parse.domain(function)  # type: ignore[misc]
    axes, extents = [axis.var for axis in realize.block.iter_vars], [loop.extent for loop in nest]
    body, writer = realize.block.body, Writer()
    for axis, extent in reversed(list(zip(axes, extents, strict=True))[_shared_axes(extents) :]):
        body = tirx.For(axis, int64(0), extent, tirx.ForKind.SERIAL, body)
    cycles = reduce(lambda a, b: a * b, extents, _cycles(realize.block.body, list(function.params)))
    axes, extents = axes[: _shared_axes(extents)], extents[: _shared_axes(extents)]
    tasks = reduce(lambda a, b: a * b, extents, int64(1))

    def run(kind: tirx.ForKind) -> None:
        with writer.loop(tasks, kind) as task:
            for axis, extent in reversed(list(zip(axes, extents, strict=True))):
                writer.add(tirx.Bind(axis, task if axis.same_as(axes[0]) else tirx.truncmod(task, extent)))
                task = task if axis.same_as(axes[0]) else tirx.truncdiv(task, extent)
            writer.add(body)

    worth = tirx.all(tasks > 1, cycles >= WORTH_THREADS)
    if isinstance(worth, tirx.IntImm):
        run(tirx.ForKind.PARALLEL if worth.value else tirx.ForKind.SERIAL)
    else:
        with writer.when(worth):
            run(tirx.ForKind.PARALLEL)
        with writer.otherwise():
            run(tirx.ForKind.SERIAL)
    opened = tvm.IRModule({"kernel": function.with_body(writer.end())})
    return tirx.transform.ConvertSSA()(opened)["kernel"]


def _shared_axes(extents: list[Any]) -> int:
    """The leading axes that threads share: all but the last, or fewer if those are surely many."""
    count = 1
    for k, extent in enumerate(extents[:-1]):
        count *= extent.value if isinstance(extent, tirx.IntImm) else 1
        if count >= 32:
            return k + 1
    return (
        len(extents)
        if len(extents) < 2 or (count == 1 and all(isinstance(e, tirx.IntImm) for e in extents[:-1]))
        else len(extents) - 1
    )


def _cycles(body: tirx.Stmt, parameters: list[Any]) -> Any:
    """A guess at what one iteration costs."""
    statements = body.seq if isinstance(body, tirx.SeqStmt) else [body]
    total = int64(0)
    for statement in statements:
        if isinstance(statement, tirx.For):
            loads: list[Any] = []
            tvm_ffi.structural_walk(statement.extent, ((tvm.ir.Var,), loads.append))
            known = {dim for p in parameters for dim in (p.shape if tirx.buffer.is_buffer_var(p) else [p])}
            trips = (
                statement.extent
                if all(var in known and not tirx.buffer.is_buffer_var(var) for var in loads)
                else 8
            )
            total = total + trips * _cycles(statement.body, parameters)
        elif isinstance(statement, tirx.While):
            total = total + 8 * _cycles(statement.body, parameters)
        elif isinstance(statement, tirx.IfThenElse):
            total = total + _cycles(statement.then_case, parameters)
        else:
            total = total + 2
    return total
