"""Indices as the int64 expressions of TIR and Relax, and back."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tvm import tirx

from ..tir.writer import int64
from . import algebra as ix
from .algebra import Expr, Index

# Must answer for a symbol, and may for any other expression.
Lookup = Callable[[Expr], tirx.Expr | None]


def to_tir(value: Index, lookup: Lookup) -> tirx.Expr:
    if not isinstance(value, Expr):
        return int64(int(value))
    if (found := lookup(value)) is not None:
        return found
    if value.op == "polynomial":
        return _polynomial(value, lambda factor: to_tir(factor, lookup))
    if value.op == "product_below":
        return tirx.Cast("int64", _product_below(value.args[0], value.args[1:], lookup))
    return _OPERATIONS[value.op](*(to_tir(arg, lookup) for arg in value.args))


def is_encodable(value: Index) -> bool:
    """Whether host code can compute it: it has no axis, no load and none of a kernel's own arithmetic."""
    return all(
        x.op in ("size", "symbol", "polynomial", "product_below", *_OPERATIONS) for x in ix.walk(value)
    )


def decode(source: Any) -> tuple[Callable[..., Index], list[Any]] | None:
    """The function of the algebra that an int64 expression applies, if any, and its operands."""
    if isinstance(source, tirx.BitwiseAnd) and _is_int(source.b, 1):
        is_sign = isinstance(source.a, tirx.RShift) and _is_int(source.a.b, 63)
        return (ix.is_negative, [source.a.a]) if is_sign else None
    function = _DECODED.get(type(source))
    return function and (function, [source.a, source.b])


def _is_int(source: Any, value: int) -> bool:
    return isinstance(source, tirx.IntImm) and source.value == value


def _polynomial(value: Expr, convert: Callable[[Index], tirx.Expr]) -> tirx.Expr:
    products = ([*atoms, c] if c != 1 or not atoms else atoms for atoms, c in value.data)
    return reduce(tirx.Add, (reduce(tirx.Mul, map(convert, factors)) for factors in products))


def _product_below(limit: int, factors: Sequence[Index], lookup: Lookup) -> tirx.Expr:
    def real(value: Index) -> tirx.Expr:
        if not isinstance(value, Expr):
            return tirx.FloatImm("float64", float(value))
        if value.op == "polynomial":
            return _polynomial(value, real)
        return tirx.Cast("float64", to_tir(value, lookup))

    product = reduce(tirx.Mul, map(real, factors))
    if all(map(ix.surely_nonnegative, factors)):
        return tirx.LT(product, real(limit))
    return tirx.LT(tirx.Mul(product, product), real(limit**2))  # a Relax shape may hold no call of `abs`


def _floordiv(a: tirx.Expr, b: tirx.Expr) -> tirx.Expr:
    # The VM computes shapes as early as it can, so before any check that the divisor is not zero.
    if not isinstance(b, tirx.IntImm):
        b = tirx.Select(tirx.EQ(b, int64(0)), int64(1), b)
    return tirx.FloorDiv(a, b)


_OPERATIONS: dict[str, Callable[..., tirx.Expr]] = {
    "index_div": _floordiv,
    "index_min": tirx.Min,
    "index_max": tirx.Max,
    "index_select": lambda flag, a, b: tirx.Select(tirx.NE(flag, int64(0)), a, b),
    # With bit operations, into which TVM's simplifier does not look: over nested comparisons it takes
    # exponential time, and it would take a cast to int32 to change nothing.
    "is_negative": lambda x: tirx.bitwise_and(tirx.shift_right(x, int64(63)), int64(1)),
    "is_zero": lambda x: tirx.Cast("int64", tirx.EQ(tirx.bitwise_or(x, int64(0)), int64(0))),
    "wrap": lambda x: tirx.Sub(
        tirx.bitwise_xor(tirx.bitwise_and(x, int64(2**32 - 1)), int64(2**31)), int64(2**31)
    ),
}
_DECODED: dict[type, Callable[..., Index]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: ix.minimum,
    tirx.Max: ix.maximum,
}
