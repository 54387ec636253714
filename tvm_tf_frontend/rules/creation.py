"""Ops that make tensors from a few numbers."""

from typing import Any

from ..emit import Builder, Dim, Tensor, dims, lists, maths, operands
from ..emit.values import Value
from ..symbolic import dtypes
from .registry import rule

_LONGEST_RANGE = 2**56


@rule("Fill", limits=operands.KNOWN_LENGTH)
def fill(b: Builder, shape: Tensor, value: Tensor) -> Tensor:
    b.require_rank(value, 0, 1, what="the value")
    value = b.reshape(value, [])
    return b.compute(operands.shape(b, shape), value.dtype, lambda *_: value[()])


@rule("Empty", limits=operands.KNOWN_LENGTH)
def empty(b: Builder, shape: Tensor, *, dtype: str, init: bool) -> Tensor:
    return b.full(operands.shape(b, shape), 0, dtype)


@rule("ZerosLike", any_value=True)
def zeros_like(b: Builder, x: Value) -> Value:
    if isinstance(x, Tensor):
        return b.full(x.shape, 0, x.dtype)
    return lists.zeros_like(b, x)


@rule("OnesLike")
def ones_like(b: Builder, x: Tensor) -> Tensor:
    return b.full(x.shape, 1, x.dtype)


@rule("Range")
def range_(b: Builder, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    start, limit, delta = (b.reshape(x, []) for x in (start, limit, delta))
    # As dims, the bounds give a size that other shapes can be seen to share. But a dim that is read at
    # run time is clamped, which could change the size of any but the plainest int64 range.
    counts_up = bool(start.constant == 0 and delta.constant == 1)
    as_dims = start.dtype != "int64" or counts_up
    count = _count_in_dims if start.dtype in dtypes.INTEGERS and as_dims else _count_in_kernel
    shape = operands.sizes(b, [count(b, start, limit, delta)])
    steps = b.compute(shape, start.dtype, lambda i: _step_from(start[()], delta[()], i, start.dtype))
    return lists.numbered(b, steps) if counts_up else steps


def _step_from(start: Any, delta: Any, steps: Any, dtype: str) -> Any:
    """Inside a kernel: `start + steps * delta`, rounded at each operation."""
    return start + maths.round_to(maths.round_to(steps.astype(dtype), dtype) * delta, dtype)


def _count_in_dims(b: Builder, *bounds: Tensor) -> Dim:
    start, limit, delta = map(b.integer, bounds)
    b.require(dims.negate(dims.equal(delta, 0)), "delta must not be zero")
    span = dims.select(delta > 0, limit - start, start - limit)
    b.require(span >= 0, "delta must lead from start toward limit")
    return dims.ceil_divide(span, dims.maximum(dims.maximum(delta, -delta), 1))


def _count_in_kernel(b: Builder, start: Tensor, limit: Tensor, delta: Tensor) -> Dim:
    def count(first: Any, last: Any, step: Any) -> Any:
        if start.dtype in dtypes.INTEGERS:  # unsigned, as the span may not fit otherwise
            span = maths.where(step > 0, last - first, first - last).astype("uint64")
            steps = (span - 1) // maths.absolute(step).astype("uint64") + 1
            steps = maths.where(first == last, 0, steps)
        else:
            steps = maths.ceil(maths.round_to(maths.round_to(last - first, start.dtype) / step, start.dtype))
        valid = maths.where(step > 0, first <= last, first >= last) & (steps < _LONGEST_RANGE)
        return maths.where(valid & (step != 0), steps.astype("int64"), -1)

    counted = b.integer(b.map(count, start, limit, delta, dtype="int64", name="range_size"))
    b.require(counted >= 0, "delta must lead from start to limit in a finite number of steps")
    return counted


@rule("LinSpace")
def lin_space(b: Builder, start: Tensor, stop: Tensor, num: Tensor) -> Tensor:
    for operand in (start, stop, num):
        b.require_rank(operand, 0)
    count = b.integer(num)
    b.require(count > 0, "num must be positive")

    def element(i: Any) -> Any:
        step = (stop[()] - start[()]) / maths.scalar(count - 1, start.dtype)
        inner = maths.where(i == count - 1, stop[()], start[()] + step * i.astype(start.dtype))
        return maths.where(i == 0, start[()], inner)

    return b.compute([count], start.dtype, element)


@rule("OneHot")
def one_hot(b: Builder, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int) -> Tensor:
    for operand in (depth, on, off):
        b.require_rank(operand, 0, what="each of depth, on_value and off_value")
    b.require(-1 <= axis <= indices.rank, f"axis {axis} is not in [-1, {indices.rank}]")
    axis %= indices.rank + 1
    return b.compute(
        operands.sizes(b, [*indices.shape[:axis], b.integer(depth), *indices.shape[axis:]]),
        on.dtype,
        lambda *i: maths.where(indices[i[:axis] + i[axis + 1 :]].astype("int64") == i[axis], on[()], off[()]),
    )
