"""Reductions and running totals."""

from collections.abc import Callable, Sequence
from typing import Any

from ..emit import Builder, Dim, Tensor, complex_maths, dims, dtypes, kernel, maths
from ..emit.movement import replaced
from ..emit.scan import scan
from ..errors import UnsupportedError
from .registry import rule

_RANK_LIMIT = "without `keep_dims`, the number of axes must be known"


def _reduction(kind: str) -> Callable[..., Tensor]:
    def convert(b: Builder, x: Tensor, axes: Tensor, *, keep_dims: bool) -> Tensor:
        return _reduce(b, kind, x, axes, keep_dims)

    return convert


for _op in ("Sum", "Mean", "Prod", "Max", "Min", "All", "Any"):
    rule(_op, limits=_RANK_LIMIT)(_reduction(_op.lower()))


def _reduce(b: Builder, kind: str, x: Tensor, axes: Tensor, keep_dims: bool) -> Tensor:
    reduced = _reduced_axes(b, axes, x.rank)
    if dims.is_static(reduced):
        return b.reduce(kind, x, [axis for axis, flag in enumerate(reduced) if flag], keep_dims=keep_dims)
    shape = [dims.select(flag, 1, size) for flag, size in zip(reduced, x.shape, strict=True)]
    if not keep_dims:
        if not isinstance(axes.size, int):
            raise UnsupportedError(f"{_RANK_LIMIT}, since it decides the rank; pass the inputs' `shape`")
        shape = _remaining(x.shape, reduced, x.rank - axes.size)
    return b.reshape(_reduce_at_run_time(b, kind, x, reduced), shape)


def _reduced_axes(b: Builder, axes: Tensor, rank: int) -> list[Dim]:
    """For each axis, whether it is in the list."""
    listed: list[Dim]
    if axes.known is not None:
        values = b.ints(axes)
        listed = [
            sum(dims.equal(v, axis) + dims.equal(v, axis - rank) for v in values) for axis in range(rank)
        ]
    else:

        def mentions(axis: Any) -> Any:
            return kernel.sum_over(
                axes.shape, "int64", lambda *j: (axes[j] == axis) | (axes[j] == axis - rank)
            )

        listed = b.sizes(b.compute([rank], "int64", mentions, name="count_axes"), is_size=False)
    reduced = [count > 0 for count in listed]
    shown = "" if axes.constant is None else f" {axes.constant.tolist()}"
    message = f"the axes{shown} must be distinct, and in range for rank {rank}"
    b.require(dims.equal(sum(reduced), axes.size), message)
    return [True] * rank if axes.size == rank else reduced


def _reduce_at_run_time(b: Builder, kind: str, x: Tensor, reduced: Sequence[Dim]) -> Tensor:
    """A branch for each axis, rather than a kernel for each set of axes."""
    if kind == "mean" and x.dtype in dtypes.INTEGERS:  # a mean of means would round more than once
        wide = b.cast(x, "uint64" if x.dtype.startswith("u") else "int64")
        count = dims.product(dims.select(flag, size, 1) for flag, size in zip(reduced, x.shape, strict=True))
        total = _reduce_at_run_time(b, "sum", wide, reduced)
        return b.map(
            lambda t: maths.truncating_divide(t, maths.scalar(count, wide.dtype)), total, dtype=x.dtype
        )

    def step(total: Tensor, axis: int) -> Tensor:
        needed = dims.all_of([reduced[axis], dims.negate(dims.equal(total.shape[axis], 1))])
        return b.branch(needed, lambda: [b.reduce(kind, total, [axis], keep_dims=True)], lambda: [total])[0]

    total = b.widen(x)
    for axis in range(x.rank):
        total = step(total, axis)
    return b.cast(total, x.dtype)


def _remaining(shape: Sequence[Dim], reduced: Sequence[Dim], count: int) -> list[Dim]:
    """The sizes of the `count` axes that are not reduced."""
    sizes = []
    for position in range(count):
        size = shape[position]
        for axis in range(position + 1, position + len(shape) - count + 1):
            size = dims.select(axis - sum(reduced[:axis]) <= position, shape[axis], size)
        sizes.append(size)
    return sizes


@rule("EuclideanNorm", limits=_RANK_LIMIT)
def euclidean_norm(b: Builder, x: Tensor, axes: Tensor, *, keep_dims: bool) -> Tensor:
    def root(total: Any) -> Any:
        if x.dtype in dtypes.COMPLEX:
            return complex_maths.sqrt(total)
        return maths.sqrt(total if total.is_float else total.astype("float64"))

    wide = b.widen(x)
    return b.map(root, _reduce(b, "sum", b.multiply(wide, b.conjugate(wide)), axes, keep_dims), dtype=x.dtype)


@rule("L2Loss")
def l2_loss(b: Builder, x: Tensor) -> Tensor:
    wide = b.widen(x)
    return b.cast(b.multiply(b.reduce("sum", b.multiply(wide, wide)), 0.5), x.dtype)


@rule("ArgMax")
def arg_max(b: Builder, x: Tensor, axis: Tensor, *, output_type: str) -> Tensor:
    return _position_of(b, "max", x, axis, output_type)


@rule("ArgMin")
def arg_min(b: Builder, x: Tensor, axis: Tensor, *, output_type: str) -> Tensor:
    return _position_of(b, "min", x, axis, output_type)


def _position_of(b: Builder, kind: str, x: Tensor, axis_operand: Tensor, dtype: str) -> Tensor:
    """The first position of the extreme, as two reductions, which backends can vectorise."""
    b.require_rank(axis_operand, 0, what="the axis")
    axis = b.axis(axis_operand, x.rank)
    length = x.shape[axis]
    b.require(length > 0, f"axis {axis} is empty")
    if x.dtype in dtypes.FLOATS:
        # TensorFlow starts from the worst finite value, at position 0, and NaN never beats it.
        low, high = dtypes.finite_extremes(x.dtype)
        x = b.map(
            lambda v: maths.where(v > low, v, low) if kind == "max" else maths.where(v < high, v, high), x
        )
    elif x.dtype == "bool":
        x = b.cast(x, "uint8")
    best = b.reduce(kind, x, [axis], keep_dims=True)

    def position(*i: Any) -> Any:
        return maths.where(x[i] == best[replaced(i, axis, 0)], i[axis], length)

    positions = b.compute(x.shape, "int32" if dims.proves(length < 2**31) else "int64", position)
    return b.cast(b.reduce("min", positions, [axis]), dtype)


def _running(kind: str) -> Callable[..., Tensor]:
    def convert(b: Builder, x: Tensor, axis: Tensor, *, exclusive: bool, reverse: bool) -> Tensor:
        b.require_rank(axis, 0, what="the axis")
        return scan(b, kind, x, b.axis(axis, x.rank), exclusive=exclusive, reverse=reverse)

    return convert


rule("Cumsum")(_running("sum"))
rule("Cumprod")(_running("prod"))
rule("CumulativeLogsumexp")(_running("logsumexp"))
