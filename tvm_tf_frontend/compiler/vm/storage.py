"""Two late rewrites that decide where a model's memory comes from."""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from ...runtime.arrays import LARGE
from ...runtime.vm import tensors

_ALLOCATIONS = ("relax.vm.alloc_storage", "relax.memory.alloc_storage")


def round_allocations(mod: tvm.IRModule) -> tvm.IRModule:
    """Round each size that is known only at run time up to a power of two. Comes before VMShapeLower.

    The VM's pool reuses a buffer only for the very same size and never frees one, so sizes that vary
    would make it grow without bound. Its other allocator frees all, and faults every page in again.
    """

    def rounded(call: relax.Call) -> relax.Call:
        if not isinstance(call.op, tvm.ir.Op) or call.op.name not in _ALLOCATIONS:
            return call
        shape, *rest = call.args
        if not isinstance(shape, relax.ShapeExpr) or isinstance(shape.values[0], tirx.IntImm):
            return call
        (size,) = shape.values
        one = tirx.IntImm("int64", 1)
        bits = 64 - tirx.clz(tirx.max(size - 1, one)).astype("int64")
        arguments = [relax.ShapeExpr([one << bits]), *rest]
        return relax.Call(call.op, arguments, call.attrs, call.ty_args, ret_ty=call.ty)

    return _rewritten(mod, relax.Call, rounded)


def detach_weights(mod: tvm.IRModule) -> tuple[tvm.IRModule, list[tvm.runtime.Tensor]]:
    """Take the large constants out; the code asks `get_params` for them. Comes last, as it nests calls.

    TVM holds four copies of its constants while it writes or reads them, and a linker takes 2 GB at most.
    """
    weights: list[tvm.runtime.Tensor] = []
    positions: dict[tuple[Any, ...], int] = {}

    def detached(constant: tvm.ir.GenericConst) -> relax.Expr:
        tensor = constant.value
        if not isinstance(tensor, tvm.runtime.Tensor) or tensors.size_in_bytes(tensor) < LARGE:
            return constant
        position = positions.setdefault((tensor.data_ptr(), tensor.shape, tensor.dtype), len(weights))
        if position == len(weights):
            weights.append(tensor)
        every = relax.Call(relax.ExternFunc("get_params"), [], ret_ty=relax.AnyType())
        pick = relax.ExternFunc("vm.builtin.tuple_getitem")
        return relax.Call(pick, [every, relax.prim_value(position)], ret_ty=constant.ty)

    return _rewritten(mod, tvm.ir.GenericConst, detached), weights


def _rewritten(mod: tvm.IRModule, kind: type, rewrite: Any) -> tvm.IRModule:
    functions = {
        var: tvm_ffi.structural_map(function, (kind, rewrite))
        if isinstance(function, relax.Function)
        else function
        for var, function in mod.functions_items()
    }
    return tvm.IRModule(functions, mod.attrs, mod.global_infos)
