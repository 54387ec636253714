"""uint64 arithmetic that wraps under plain TVM too.

TVM tells LLVM that no sum or product overflows, and LLVM then folds parts of a hash away. In 128 bits that
is true. They are unsigned, since signed ones reach CUDA source as int64, which may not overflow either. Our
compiler has its own ways to wrap, so it narrows the arithmetic again.
"""

from typing import Any

import tvm_ffi
from tvm import tirx

from .literals import is_reinterpret

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul)


def widen(body: tirx.Stmt) -> tirx.Stmt:
    def widened(x: Any) -> Any:
        if str(x.ty.dtype) != "uint64":
            return x
        if isinstance(x, tirx.Sub):  # which could go below zero
            return _inverted(widened(tirx.Add(_inverted(x.a), x.b)))
        return tirx.Cast("uint64", type(x)(_wide(x.a), _wide(x.b)))

    return tvm_ffi.structural_map(body, (_ARITHMETIC, widened))


def narrow(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def narrowed(cast: tirx.Cast) -> Any:
        x = cast.value
        is_widened = isinstance(x, _ARITHMETIC) and str(x.ty.dtype) == "uint128"
        return type(x)(_word(x.a), _word(x.b)) if is_widened else cast

    return tvm_ffi.structural_map(function, (tirx.Cast, narrowed))


def _inverted(word: Any) -> Any:
    return (
        tirx.const(~word.value % 2**64, "uint64") if isinstance(word, tirx.IntImm) else tirx.BitwiseNot(word)
    )


def _wide(word: Any) -> Any:
    """TVM cannot print a wide literal, so it must not see that a word is one."""
    if isinstance(word, tirx.IntImm):
        word = tirx.reinterpret("uint64", tirx.reinterpret("int64", word))
    return tirx.Cast("uint128", word)


def _word(wide: Any) -> Any:
    inner = wide.value
    while is_reinterpret(inner):
        inner = inner.args[0]
    return inner if isinstance(inner, tirx.IntImm) and str(inner.ty.dtype) == "uint64" else wide.value
