"""Casts between shapes that survive a further CanonicalizeBindings, which FuseTIR runs.

That pass takes a cast from [m] to [n] for a definition of n, and rewrites only some of its uses. The builder
forgets the old shape first, but tidying the module removes that step. So it is put back.
"""

from typing import Any

import tvm
from tvm import relax, tirx


def forgetting_shapes(body: relax.SeqExpr) -> relax.SeqExpr:
    """`body` itself, if it has no such cast."""
    blocks = [*map(_block, body.blocks)]
    if all(new.same_as(old) for new, old in zip(blocks, body.blocks, strict=True)):
        return body
    return typed_as(relax.SeqExpr(blocks, body.body), body)


def typed_as(new: Any, old: Any) -> Any:
    """Normalising would infer every type within it again."""
    relax.expr._update_type(new, old.ty)
    return new


def _block(block: Any) -> Any:
    bindings = [new for binding in block.bindings for new in _bindings(binding)]
    is_same = len(bindings) == len(block.bindings) and all(
        map(relax.Binding.same_as, bindings, block.bindings)
    )
    return block if is_same else type(block)(bindings)


def _bindings(binding: Any) -> list[Any]:
    value = binding.value
    if isinstance(binding, relax.MatchCast):
        # KillAfterLastUse does not see a constant through two casts, and fails to free it.
        if isinstance(value, tvm.ir.GenericConst) or not (_has_dims(value.ty) and _has_symbols(binding.ty)):
            return [binding]
        hidden = relax.Var(binding.var.name, relax.TensorType(dtype=value.ty.dtype, ndim=value.ty.ndim))
        return [relax.MatchCast(hidden, value, hidden.ty), relax.MatchCast(binding.var, hidden, binding.ty)]
    if isinstance(value, relax.If):
        first, second = map(forgetting_shapes, (value.true_branch, value.false_branch))
        if not (first.same_as(value.true_branch) and second.same_as(value.false_branch)):
            return [relax.VarBinding(binding.var, typed_as(relax.If(value.cond, first, second), value))]
    return [binding]


def _has_dims(ty: Any) -> bool:
    return isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr)


def _has_symbols(ty: Any) -> bool:
    return _has_dims(ty) and not all(isinstance(dim, tirx.IntImm) for dim in ty.shape.values)
