"""Comparisons, and logic on bools and on bits."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax

from ..emit import Builder, Tensor, dims, maths
from ..errors import GraphError
from ..symbolic import dtypes
from .lib import complex_maths
from .registry import rule

_MISMATCH = (
    "with `incompatible_shape_error=False`, shapes that prove incompatible only at run time still raise"
)


@rule("Less")
def less(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.compare(relax.op.less, operator.lt, x, y)


@rule("LessEqual")
def less_equal(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.compare(relax.op.less_equal, operator.le, x, y)


@rule("Greater")
def greater(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.compare(relax.op.greater, operator.gt, x, y)


@rule("GreaterEqual")
def greater_equal(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.compare(relax.op.greater_equal, operator.ge, x, y)


@rule("Equal", limits=_MISMATCH, strings=True)
def equal(b: Builder, x: Tensor, y: Tensor, *, incompatible_shape_error: bool) -> Tensor:
    if not incompatible_shape_error and _cannot_broadcast(x, y):
        return b.constant(False, "bool")
    return b.compare(relax.op.equal, operator.eq, x, y)


@rule("NotEqual", limits=_MISMATCH, strings=True)
def not_equal(b: Builder, x: Tensor, y: Tensor, *, incompatible_shape_error: bool) -> Tensor:
    if not incompatible_shape_error and _cannot_broadcast(x, y):
        return b.constant(True, "bool")
    # Relax's is false for NaN.
    return b.compare(relax.op.not_equal if x.dtype in dtypes.INTEGERS else None, operator.ne, x, y)


def _cannot_broadcast(x: Tensor, y: Tensor) -> bool:
    pairs = zip(reversed(x.shape), reversed(y.shape), strict=False)
    return any(dims.is_static(pair) and len({*pair} - {1}) > 1 for pair in pairs)


@rule("ApproximateEqual")
def approximate_equal(b: Builder, x: Tensor, y: Tensor, *, tolerance: float) -> Tensor:
    size: Any = complex_maths.absolute if x.dtype in dtypes.COMPLEX else maths.absolute
    return b.map(lambda p, q: size(p - q) <= tolerance, x, b.with_shape(y, x.shape), dtype="bool")


@rule("Bucketize")
def bucketize(b: Builder, x: Tensor, *, boundaries: tuple[float, ...]) -> Tensor:
    if list(boundaries) != sorted(boundaries):
        raise GraphError("the boundaries must be sorted")
    edges = b.constant(np.array(boundaries), "float64" if x.dtype == "float64" else "float32")
    count = len(boundaries)

    def bucket(value: Any) -> Any:
        """A binary search, unrolled. NaN is below no edge."""
        passed = maths.scalar(0)
        for step in (1 << bit for bit in reversed(range(count.bit_length()))):
            further = maths.minimum(passed + step, count)
            passed = maths.where(value < edges[further - 1], passed, further)
        return passed

    return b.map(bucket, x, dtype="int32")


# Bools and bits


@rule("LogicalAnd", "BitwiseAnd")
def and_(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.map(operator.and_, x, y)


@rule("LogicalOr", "BitwiseOr")
def or_(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.map(operator.or_, x, y)


@rule("BitwiseXor")
def xor(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.map(operator.xor, x, y)


@rule("LogicalNot", "Invert")
def not_(b: Builder, x: Tensor) -> Tensor:
    return b.map(operator.invert, x)


@rule("LeftShift")
def left_shift(b: Builder, x: Tensor, count: Tensor) -> Tensor:
    return _shift(b, operator.lshift, x, count)


@rule("RightShift")
def right_shift(b: Builder, x: Tensor, count: Tensor) -> Tensor:
    return _shift(b, operator.rshift, x, count)


def _shift(b: Builder, shift: Callable[[Any, Any], Any], x: Tensor, count: Tensor) -> Tensor:
    return b.map(lambda value, n: shift(value, maths.clamp(n, 0, dtypes.bits(x.dtype) - 1)), x, count)


@rule("PopulationCount")
def population_count(b: Builder, x: Tensor) -> Tensor:
    bits = dtypes.bits(x.dtype)

    def count(value: Any) -> Any:
        # CUDA counts in nothing narrower than 32 bits.
        return maths.popcount(value.astype(f"uint{bits}").astype(f"uint{max(bits, 32)}"))

    return b.map(count, x, dtype="uint8")
