"""What the compiler does for the functions that the converter makes of loops and branches."""

from itertools import takewhile
from typing import Any

import tvm
from tvm import relax

from ..errors import CHECK_OPEN
from ..runtime.interface import FUNCTION_NAME
from . import dims
from .expr import Index

_STORE_TO_HEAP = 1  # the VM's MatchShapeCode


def counter(function: relax.Function) -> Index:
    """A dim that is likely to rise by one with each call, or 0. Only speed may depend on it."""
    if FUNCTION_NAME in function.attrs:
        bindings = (binding for block in function.body.blocks for binding in block.bindings)
        # A trip starts by unpacking its state, in which a count is a shape.
        for binding in takewhile(lambda b: isinstance(b, relax.MatchCast) or _builtin(b.value), bindings):
            if isinstance(binding.var.ty, relax.ShapeType) and len(binding.var.ty.values or ()) == 1:
                return dims.from_tir(binding.var.ty.values[0])
    return 0


def drop_type_checks(mod: tvm.IRModule) -> tvm.IRModule:
    """The converter gave these functions their arguments itself. Comes after VMShapeLower."""
    functions = dict(mod.functions_items())
    for name, f in functions.items():
        if isinstance(f, relax.Function) and FUNCTION_NAME in f.attrs:
            blocks = [
                relax.BindingBlock([b for b in block.bindings if not _only_checks_type(b.value)])
                for block in f.body.blocks
            ]
            body = relax.SeqExpr(blocks, f.body.body)
            relax.expr._update_type(body, f.body.ty)
            functions[name] = relax.Function(f.params, body, f.ret_ty, f.is_pure, f.attrs)
    return tvm.IRModule(functions, mod.attrs, mod.global_infos)


def _only_checks_type(value: Any) -> bool:
    if _builtin(value) != "match_shape":
        return _builtin(value).startswith("check_")
    *pattern, message = value.args[3:]
    defines_symbol = any(int(code) == _STORE_TO_HEAP for code in pattern[::2])
    return not defines_symbol and not message.value.startswith(CHECK_OPEN)


def _builtin(value: Any) -> str:
    is_packed = isinstance(value, tvm.ir.Call) and isinstance(value.op, relax.ExternFunc)
    return str(value.op.global_symbol).partition("vm.builtin.")[2] if is_packed else ""
