"""Arithmetic on two elements, with broadcasting."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from ..emit import Builder, Tensor, dims, kernel, lists, maths
from ..emit.maths import Complex, Scalar, where
from ..emit.values import Value
from ..graph.ir import Shape
from ..symbolic import dtypes
from .lib import complex_maths
from .registry import rule
from .strings import join

# Up to this power, multiplying out is as accurate as C's pow to within a few roundings.
_LARGEST_MULTIPLIED_POWER = 4


@rule("Add", "AddV2", strings=True)
def add(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == "string":
        shape = b.broadcast_shapes(x.shape, y.shape)
        return join(b, [b.broadcast_to(part, shape) for part in (x, y)], separator="")
    return b.add(x, y)


@rule("AddN", "AccumulateNV2", any_value=True)
def add_n(b: Builder, terms: list[Value], *, shape: Shape | None = None) -> Value:
    tensors = [x for x in terms if isinstance(x, Tensor)]
    if not tensors:
        return reduce(partial(lists.add, b), terms)
    common = reduce(b.unify_shapes, (x.shape for x in tensors))
    return b.cast(reduce(b.add, (b.widen(b.with_shape(x, common)) for x in tensors)), tensors[0].dtype)


@rule("Sub")
def sub(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.subtract(x, y)


@rule("Mul")
def mul(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.multiply(x, y)


@rule("SquaredDifference")
def squared_difference(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    difference = b.subtract(x, y)
    return b.multiply(b.conjugate(difference), difference)


@rule("Maximum")
def maximum(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.map(maths.maximum, x, y)


@rule("Minimum")
def minimum(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.map(maths.minimum, x, y)


@rule("ClipByValue")
def clip_by_value(b: Builder, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    def clip(value: Any, least: Any, greatest: Any) -> Any:
        if isinstance(value, Complex):
            real = clip(value.real, least.real, greatest.real)
            return Complex(real, clip(value.imag, least.imag, greatest.imag))
        if not value.is_float:
            return maths.maximum(maths.minimum(value, greatest), least)
        capped = where(value > greatest, greatest, value)  # a NaN limit is no limit
        return where(capped < least, least, capped)

    message = "a limit must be a scalar or have the operand's shape"
    return b.map(
        clip, x, *(b.with_shape(limit, x.shape, message) if limit.rank else limit for limit in (low, high))
    )


# Division


@rule("Div", "RealDiv")
def div(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return _divide(b, maths.truncating_divide, x, y) if x.dtype in dtypes.INTEGERS else b.divide(x, y)


@rule("TruncateDiv")
def truncate_div(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return div(b, x, y) if x.dtype in dtypes.INTEGERS else b.map(maths.trunc, b.divide(x, y))


@rule("FloorDiv")
def floor_div(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype in dtypes.INTEGERS:
        return _divide(b, operator.floordiv, x, y)
    return b.map(maths.floor, b.divide(x, y))


@rule("FloorMod")
def floor_mod(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return _divide(b, operator.mod, x, y)


@rule("Mod", "TruncateMod")
def truncate_mod(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype in dtypes.INTEGERS:
        return _divide(b, lambda p, q: p - maths.truncating_divide(p, q) * q, x, y)
    return b.map(partial(maths.call, "fmod"), x, y)


def _divide(b: Builder, function: Callable[[Any, Any], Any], x: Tensor, y: Tensor) -> Tensor:
    if x.dtype in dtypes.INTEGERS:
        _require_of_right(b, x, y, lambda divisor: divisor != 0, "integer division by zero")
    return b.map(function, x, y)


def _require_of_right(b: Builder, x: Tensor, y: Tensor, holds: Callable[[Any], Any], message: str) -> None:
    """Check each element of `y`, unless `x` is empty and so none is used."""
    unused = dims.equal(x.size, 0)
    if y.constant is not None:
        b.require(dims.any_of([bool(np.all(holds(y.constant))), unused]), message)
    else:
        b.require_all(
            b.map(lambda value: holds(value) | maths.scalar(unused, "bool"), y, dtype="bool"), message
        )


# Powers


@rule("Pow")
def pow_(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        return b.map(complex_maths.power, x, y)
    if x.dtype in dtypes.FLOATS:
        return b.map(_float_power, x, y)
    message = "integers to negative integer powers are not allowed"
    _require_of_right(b, x, y, lambda exponent: exponent >= 0, message)
    return b.map(_integer_power, x, y)


def _float_power(x: Scalar, y: Scalar) -> Scalar:
    exponent = y.literal
    if exponent in range(-1, _LARGEST_MULTIPLIED_POWER + 1):
        return 1 / x if exponent == -1 else _multiplied_out(x, int(exponent))  # type: ignore[arg-type]
    if exponent in (0.5, -0.5):
        root = where(x == -math.inf, math.inf, maths.absolute(maths.sqrt(x)))
        return root if exponent == 0.5 else 1 / root
    return maths.call("pow", x, y)


def _integer_power(x: Scalar, y: Scalar) -> Scalar:
    if y.literal is not None:
        return _multiplied_out(x, max(int(y.literal), 0))
    result, square, bits = kernel.Local(1, x.dtype), kernel.Local(x), kernel.Local(y)
    with kernel.repeat_while(lambda: bits.value > 0):
        result.value = result.value * where(bits.value & 1, square.value, 1)
        square.value = square.value * square.value
        bits.value = bits.value >> 1
    return result.value


def _multiplied_out(x: Scalar, exponent: int) -> Scalar:
    if exponent < 2:
        return x if exponent else maths.scalar(1, x.dtype)
    root = _multiplied_out(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


# Forms in which a zero wins over NaN and infinity


@rule("DivNoNan")
def div_no_nan(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.map(lambda p, q: where(q == 0, 0, p / q), x, y)


@rule("MulNoNan")
def mul_no_nan(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.map(lambda p, q: where(q == 0, 0, p * q), x, y)


@rule("Xdivy")
def xdivy(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.map(lambda p, q: where(p == 0, 0, p / q), x, y)


@rule("Xlogy")
def xlogy(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    log: Any = complex_maths.log if x.dtype in dtypes.COMPLEX else maths.log
    return b.map(lambda p, q: where(p == 0, 0, p * log(q)), x, y)


@rule("Xlog1py")
def xlog1py(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    log1p: Any = complex_maths.log1p if x.dtype in dtypes.COMPLEX else maths.log1p
    return b.map(lambda p, q: where(p == 0, 0, p * log1p(q)), x, y)


# Others


@rule("Atan2")
def atan2(b: Builder, y: Tensor, x: Tensor) -> Tensor:
    return b.map(partial(maths.call, "atan2"), y, x)


@rule("NextAfter")
def next_after(b: Builder, x: Tensor, toward: Tensor) -> Tensor:
    return b.map(partial(maths.call, "nextafter"), x, toward)


@rule("Complex")
def complex_(b: Builder, real: Tensor, imag: Tensor) -> Tensor:
    return b.complex(real, imag)


@rule("Cross")
def cross(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    b.require(x.rank > 0, "the operands must have at least one axis")
    shape = b.unify_shapes(
        b.unify_shapes(x.shape, y.shape), [None] * (x.rank - 1) + [3], "the last axis must have size 3"
    )

    def element(*i: Any) -> Any:
        following, last = ([*i[:-1], (i[-1] + step) % 3] for step in (1, 2))
        return x[following] * y[last] - x[last] * y[following]

    return b.compute(shape, x.dtype, element)
