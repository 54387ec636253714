"""Dropping the VM's type checks from the functions that the converter makes of loops and branches."""

from typing import Any

import tvm
from tvm import relax

from ...dialect import FUNCTION_NAME
from ...errors import CHECK_OPEN

_STORE_TO_HEAP = 1  # the VM's MatchShapeCode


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
    if _packed_name(value) != "vm.builtin.match_shape":
        return _packed_name(value).startswith("vm.builtin.check_")
    *pattern, message = value.args[3:]
    defines_symbol = any(int(code) == _STORE_TO_HEAP for code in pattern[::2])
    return not defines_symbol and not message.value.startswith(CHECK_OPEN)


def _packed_name(value: Any) -> str:
    """The function of the runtime that `value` calls, if it does."""
    is_packed = isinstance(value, tvm.ir.Call) and isinstance(value.op, relax.ExternFunc)
    return str(value.op.global_symbol) if is_packed else ""
