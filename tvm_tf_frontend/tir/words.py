"""uint64 arithmetic that wraps under plain TVM too.

TVM tells LLVM that no sum or product overflows, and LLVM then folds parts of a hash away. In 128 bits that
is true. Our compiler has its own ways to wrap, so it narrows the arithmetic again.
"""

from typing import Any

import tvm_ffi
from tvm import tirx

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul)


def widen(body: tirx.Stmt) -> tirx.Stmt:
    def widened(x: Any) -> Any:
        return tirx.Cast("uint64", type(x)(_wide(x.a), _wide(x.b))) if str(x.ty.dtype) == "uint64" else x

    return tvm_ffi.structural_map(body, (_ARITHMETIC, widened))


def narrow(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def narrowed(cast: tirx.Cast) -> Any:
        x = cast.value
        is_widened = isinstance(x, _ARITHMETIC) and str(x.ty.dtype) == "int128"
        return type(x)(_word(x.a), _word(x.b)) if is_widened else cast

    return tvm_ffi.structural_map(function, (tirx.Cast, narrowed))


def _wide(word: Any) -> Any:
    """Signed, because TVM has no wide literal of 2**63 or more."""
    if isinstance(word, tirx.IntImm):
        return tirx.IntImm("int128", (word.value + 2**63) % 2**64 - 2**63)
    return tirx.Cast("int128", tirx.Cast("int64", word))


def _word(wide: Any) -> Any:
    if isinstance(wide, tirx.IntImm):
        return tirx.const(wide.value % 2**64, "uint64")
    while isinstance(wide, tirx.Cast) and str(wide.value.ty.dtype).endswith("int64"):
        wide = wide.value
    return wide.astype("uint64")
