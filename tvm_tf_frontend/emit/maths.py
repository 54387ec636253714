"""Functions of the numbers inside a kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from tvm import tirx

from ..symbolic import dtypes
from .scalar import (
    Complex,
    Scalar,
    absolute,
    call,
    is_nan,
    maximum,
    minimum,
    promote,
    scalar,
    stored,
    truncating_divide,
    where,
)

__all__ = [
    "Complex",
    "Scalar",
    "absolute",
    "call",
    "is_nan",
    "maximum",
    "minimum",
    "scalar",
    "truncating_divide",
    "where",
]


def _intrinsic(make: Callable[..., tirx.Expr]) -> Callable[..., Scalar]:
    def apply(*operands: Any) -> Scalar:
        values = promote(*operands)
        return Scalar(make(*(value.expr for value in values)), *values)

    return apply


exp = _intrinsic(tirx.exp)
log = _intrinsic(tirx.log)
sqrt = _intrinsic(tirx.sqrt)
sin = _intrinsic(tirx.sin)
cos = _intrinsic(tirx.cos)
floor = _intrinsic(tirx.floor)
ceil = _intrinsic(tirx.ceil)
trunc = _intrinsic(tirx.trunc)
round_half_even = _intrinsic(tirx.nearbyint)
copysign = _intrinsic(tirx.copysign)
popcount = _intrinsic(tirx.popcount)

# TVM's own versions of these are formulas that lose all precision near zero.
tanh = partial(call, "tanh")
erf = partial(call, "erf")
expm1 = partial(call, "expm1")
log1p = partial(call, "log1p")


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + exp(-x))


def is_inf(x: Scalar) -> Scalar:
    return absolute(x) == np.inf


def is_finite(x: Scalar) -> Scalar:
    return absolute(x) < np.inf


def clamp(x: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(x, low), high)


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Highest power first."""
    total = scalar(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def pick(index: Any, options: Sequence[Any]) -> Any:
    """`options[index]`."""
    chosen = options[-1]
    for position in reversed(range(len(options) - 1)):
        chosen = where(scalar(index) == position, options[position], chosen)
    return chosen


def round_to(x: Scalar, dtype: str) -> Scalar:
    """Drop the precision that `dtype` lacks. Halves are otherwise rounded only when stored."""
    if dtype not in dtypes.HALVES:
        return x
    if dtype == "float16":
        return Scalar(tirx.Cast("float32", tirx.Cast(dtype, x.expr)), x)
    # To the nearest, and ties to even. Plain TVM would drop a cast to bfloat16 and back.
    bits = reinterpret(x, "uint32")
    return where(is_nan(x), x, reinterpret((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16, "float32"))


def reinterpret(x: Scalar, dtype: str) -> Scalar:
    """The same bits as another dtype of the same width. Not for halves."""
    return Scalar(tirx.reinterpret(dtype, x.expr), x)


def to_bits(x: Scalar, dtype: str) -> Scalar:
    """The bits of an element of `dtype`, as an unsigned integer."""
    return Scalar(tirx.reinterpret(f"uint{dtypes.bits(dtype)}", stored(x, dtype)), x)


def from_bits(bits: Scalar, dtype: str) -> Scalar:
    """The inverse of `to_bits`."""
    value = Scalar(tirx.reinterpret(dtype, bits.expr), bits)
    return Scalar(tirx.Cast("float32", value.expr)) if dtype in dtypes.HALVES else value


def ravel(indices: Sequence[Any], shape: Sequence[Any]) -> Any:
    flat = scalar(0)
    for index, size in zip(indices, shape, strict=True):
        flat = flat * size + index
    return flat


def unravel(flat: Any, shape: Sequence[Any]) -> list[Any]:
    indices = []
    for size in reversed(shape[1:]):
        indices.append(flat % size)
        flat = flat // size
    return [flat, *reversed(indices)][: len(shape)]
