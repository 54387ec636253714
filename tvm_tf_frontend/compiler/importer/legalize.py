"""Having TVM lower the operators that have no node."""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax import transform

from ... import dialect
from ...tir import literals, words
from . import ops

_DISPATCHED = {"sort", "argsort", "topk", "cumsum", "cumprod", "bucketize", "multinomial_from_uniform"}


def legalize(mod: tvm.IRModule) -> tvm.IRModule:
    # These passes are in Python, and slow on a large module.
    if any(name.removeprefix("relax.") in _DISPATCHED for name in operators(mod)):
        mod = relax.backend.DispatchSortScan()(relax.backend.DispatchSampling()(mod))
    steps = [transform.LegalizeOps(skip_ops=list(ops.LIFTS)), transform.ToNonDataflow()]
    mod = tvm.transform.Sequential([*steps, transform.RemovePurityChecking()])(mod)
    for name, function in mod.functions_items():
        if dialect.WIDE_WORDS in function.attrs:
            mod[name] = words.narrow(function)
        if dialect.LITERALS_AS_BITS in function.attrs:
            mod[name] = literals.from_bits(mod[name])
    return mod


def legalize_call(mod: tvm.IRModule, call: Any) -> relax.SeqExpr | None:
    """One call as calls of kernels, which are added to the module. None if TVM has no rule for it."""
    if (rule := call.op.get_attr("FLegalize")) is None:
        return None
    builder = relax.BlockBuilder(mod)
    builder._begin_binding_block()
    lowered = rule(builder, call)
    result = builder.emit(lowered)
    block = builder._end_block()
    known = set(mod.get_global_vars())
    for name, function in builder.get().functions_items():
        if name not in known:
            mod[name] = function
    return None if lowered.same_as(call) else relax.SeqExpr([block], result)


def operators(mod: tvm.IRModule) -> set[str]:
    return operators_in(f for f in mod.functions.values() if isinstance(f, relax.Function))


def operators_in(functions: Any) -> set[str]:
    callees = (call.op for call in mentioned(functions, tvm.ir.Call))
    return {op.name for op in callees if isinstance(op, tvm.ir.Op)}


def mentioned(functions: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    bodies = [f.body for f in functions if isinstance(f, relax.Function | tirx.PrimFunc)]
    tvm_ffi.structural_walk(bodies, (kind, found.append))
    return found
