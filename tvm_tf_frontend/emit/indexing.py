"""Reading and writing at positions that a tensor gives."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from .. import dialect
from ..symbolic import dtypes
from . import dims, kernel, maths, spans
from .builder import Builder
from .dims import Dim, Sym
from .scan import scan
from .tensors import SMALL
from .values import Tensor

_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "update": lambda old, new: new,
    "add": lambda old, new: old | new if old.dtype == "bool" else old + new,
    "mul": operator.mul,
    "min": maths.minimum,
    "max": maths.maximum,
}

# Columns to one iteration of a scatter: whole cache lines, yet a wide row is shared among threads.
_STRIP = 64
# Larger than any size, and far enough from overflowing.
_HUGE = 2**61


def gather(
    b: Builder,
    params: Tensor,
    indices: Tensor,
    axis: int = 0,
    batch_dims: int = 0,
    *,
    check_unused: bool = True,
) -> Tensor:
    """TensorFlow's GatherV2. An index out of range is an error.

    Unless `check_unused`, it is none where the other axes of `params` leave the result empty.
    """
    b.require(axis < params.rank, f"params must have rank at least {axis + 1}")
    b.require(
        0 <= batch_dims <= min(axis, indices.rank),
        f"batch_dims {batch_dims} must not exceed the axis or the rank of the indices",
    )
    b.unify_shapes(params.shape[:batch_dims], indices.shape[:batch_dims], "batch dimensions must be equal")
    others = [*params.shape[batch_dims:axis], *params.shape[axis + 1 :]]
    unused = False if check_unused else dims.any_of(dims.equal(size, 0) for size in others)
    _require_in_range_unless(b, unused, indices, params.shape[axis])
    return take(b, params, indices, axis, batch_dims)


def _require_in_range_unless(b: Builder, unused: Dim, indices: Tensor, limit: Dim) -> None:
    if dims.proves(unused) or 0 in indices.shape:
        return
    if not isinstance(unused, Sym):
        b.require_in_range(indices, limit)
        return
    if indices.constant is not None:  # their extremes decide, which takes no kernel
        indices = b.constant(np.array([indices.constant.min(), indices.constant.max()], "int64"))
    passes = b.map(
        lambda i: is_inside([i.astype("int64")], [limit]) | maths.scalar(unused, "bool"),
        indices,
        dtype="bool",
        name="in_range",
    )
    b.require_all(passes, f"an index is not in [0, {'the size' if isinstance(limit, Sym) else limit})")


@spans.moves
def take(b: Builder, params: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0) -> Tensor:
    """As `gather`, for indices that are sure to be in range."""
    end = axis + indices.rank - batch_dims
    return b.compute(
        [*params.shape[:axis], *indices.shape[batch_dims:], *params.shape[axis + 1 :]],
        params.dtype,
        lambda *i: params[[*i[:axis], indices[[*i[:batch_dims], *i[axis:end]]], *i[end:]]],
        name="gather",
    )


@spans.moves
def gather_nd(b: Builder, params: Tensor, indices: Tensor, *, checked: bool = True) -> Tensor:
    """TensorFlow's GatherNd. Unless `checked`, an index out of range gives zeros."""
    b.require(params.rank >= 1 and indices.rank >= 1, "params and indices must have rank at least 1")
    depth, outer = _depth(b, indices, params.rank), indices.rank - 1
    if checked:
        require_inside(b, indices, params.shape[:depth])

    def element(*i: Any) -> Any:
        at = [*coordinates(indices, i[:outer], depth), *i[outer:]]
        return params[at] if checked else params.get(at, 0)

    return b.compute([*indices.shape[:-1], *params.shape[depth:]], params.dtype, element, name="gather_nd")


def _depth(b: Builder, indices: Tensor, rank: int) -> int:
    """How many axes each index names. That decides the result's rank, so an unknown is taken as all."""
    depth = indices.shape[-1]
    if isinstance(depth, Sym):
        message = "the indices' last dimension was unknown, and is not the rank; compile with this `shape`"
        b.require(dims.equal(depth, rank), message)
        return rank
    b.require(depth <= rank, f"indices of length {depth} cannot index a tensor of rank {rank}")
    return depth


def coordinates(indices: Tensor, at: Sequence[Any], depth: int) -> list[Any]:
    """Inside a kernel: the index vector `indices[at]`."""
    return [indices[[*at, axis]].astype("int64") for axis in range(depth)]


def is_inside(position: Sequence[Any], shape: Sequence[Any]) -> Any:
    """Inside a kernel: whether a position lies in a shape."""
    tests = ((i >= 0) & (i < size) for i, size in zip(position, shape, strict=True))
    return reduce(operator.and_, tests, maths.scalar(True))


def require_inside(b: Builder, indices: Tensor, shape: Sequence[Dim]) -> None:
    """Raise unless each vector along the last axis of `indices` is a position in `shape`."""
    b.unify(indices.shape[-1], len(shape), "the indices have the wrong length")
    inside = b.compute(
        indices.shape[:-1],
        "bool",
        lambda *i: is_inside(coordinates(indices, i, len(shape)), shape),
        name="in_range",
    )
    shown = f" for shape {list(shape)}" if dims.is_static(shape) else ""
    b.require_all(inside, f"an index is out of bounds{shown}")


def flat_positions(b: Builder, indices: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Each vector along the last axis of `indices` as a row-major position, or -1 if it is outside."""

    def position(*i: Any) -> Any:
        at = coordinates(indices, i, len(shape))
        return maths.where(is_inside(at, shape), maths.ravel(at, shape), -1)

    return b.compute(indices.shape[:-1], "int64", position, name="flat_positions")


@spans.moves
def scatter(b: Builder, kind: str, base: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    """`base`, with each `updates[i]` combined into `base[rows[i]]`, in order.

    `kind` is update, add, mul, min or max. `updates` has the shape `rows.shape + base.shape[1:]`.
    A row that is out of range is skipped: call `b.require_in_range` first where that is an error.
    """
    inner = b.unify_shapes(
        updates.shape, [*rows.shape, *base.shape[1:]], "the updates do not match the indices and the target"
    )[rows.rank :]
    if 0 in base.shape or 0 in updates.shape:
        return base
    width, count = dims.product(inner), rows.size
    rows = rows if rows.dtype == "int32" else b.cast(rows, "int64")
    result = _scatter_rows(
        b,
        kind,
        b.reshape(base, [base.shape[0], width]),
        b.reshape(rows, [count]),
        replace(b.reshape(updates, [count, width])),  # a parameter of its own, even if it is `base`
    )
    return b.reshape(result, base.shape)


def _scatter_rows(b: Builder, kind: str, base: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    height, width = base.shape
    known = all(x.known is not None and x.known.size <= SMALL for x in (base, rows, updates))
    if known and base.dtype in dtypes.SYMBOLIC:
        # Unrolled, so that a shape that is edited stays known.
        def element(row: Any, j: Any) -> Any:
            value = base[row, j]
            for i, target in enumerate(targets):
                value = maths.where(row == target, _COMBINE[kind](value, updates[i, j]), value)
            return value

        targets = b.ints(rows)
        return b.compute(base.shape, base.dtype, element, name=f"scatter_{kind}")

    composite = None if base.dtype in dtypes.COMPLEX else dialect.Scatter(kind)
    with b.kernel(f"scatter_{kind}", [dims.ceil_divide(width, _STRIP)], composite) as k:
        k.take(base, rows, updates)
        out = k.output(base.shape, base.dtype)
        first = k.index[0] * _STRIP
        if dims.proves(width <= _STRIP) or width % _STRIP == 0:
            columns: Any = width if dims.proves(width <= _STRIP) else _STRIP
        else:
            columns = maths.minimum(width - first, _STRIP)
        with kernel.loops([height, columns]) as (row, j):
            out[row, first + j] = base[row, first + j]
        with kernel.loop(rows.shape[0]) as i:
            row = kernel.Local(rows[i], "int64").value
            with kernel.when((row >= 0) & (row < height)), kernel.loop(columns) as j:
                out[row, first + j] = _COMBINE[kind](out[row, first + j], updates[i, first + j])
    return out.tensor


def scatter_nd(
    b: Builder, kind: str, base: Tensor, indices: Tensor, updates: Tensor, *, checked: bool = True
) -> Tensor:
    """TensorFlow's TensorScatter ops. Unless `checked`, an index out of range is skipped."""
    b.require(min(base.rank, indices.rank) >= 1, "the target and the indices must have rank at least 1")
    if indices.rank == 1:
        indices = b.expand_dims(indices, 1)
    depth = base.rank - (updates.rank - (indices.rank - 1))
    b.require(0 <= depth <= base.rank, "the updates have the wrong rank for the indices and the target")
    b.unify(indices.shape[-1], depth, "the length of the indices does not suit the rank of the updates")
    outer, inner = base.shape[:depth], base.shape[depth:]
    if checked:
        require_inside(b, indices, outer)
    rows = b.reshape(base, [dims.product(outer), *inner])
    return b.reshape(scatter(b, kind, rows, flat_positions(b, indices, outer), updates), base.shape)


def count_rows(b: Builder, rows: Tensor, height: Dim, dtype: str = "int64") -> Tensor:
    """How often each of [0, height) occurs in `rows`."""
    return scatter(b, "add", b.full([height], 0, dtype), rows, b.full(rows.shape, 1, dtype))


def iota(b: Builder, length: Dim, dtype: str = "int64") -> Tensor:
    return b.compute([length], dtype, lambda i: i, name="iota")


def invert(b: Builder, order: Tensor) -> Tensor:
    """For each position, where a vector holds it, or -1."""
    return scatter(b, "update", b.full(order.shape, -1, order.dtype), order, iota(b, order.size, order.dtype))


def largest(b: Builder, x: Tensor, floor: int) -> Dim:
    """The greatest of some integers, or `floor` if that is greater."""
    if x.constant is not None:
        return int(x.constant.max(initial=floor))
    excess = b.map(
        lambda top: maths.clamp(top.astype("int64"), floor, _HUGE) - floor, b.reduce("max", x), dtype="int64"
    )
    return b.sizes(b.reshape(excess, [1]), is_size=False)[0] + floor


def positions_of(b: Builder, mask: Tensor) -> Tensor:
    """The int64 positions at which a bool vector is true, in order."""
    if mask.constant is not None:
        return b.constant(np.flatnonzero(mask.constant), "int64")
    totals = scan(b, "sum", b.cast(mask, "int64"), 0)
    count = last_size(b, totals)
    with b.kernel("compact", mask.shape) as k:
        out = k.output([count], "int64")
        with kernel.when(mask[k.index]):
            out[totals[k.index] - 1] = k.index[0]
    return out.tensor


def last_size(b: Builder, totals: Tensor) -> Dim:
    """The last of a vector of running totals, none negative, as a dim; 0 if there are none."""
    return b.sizes(b.compute([1], "int64", lambda _: totals.get([totals.size - 1], 0), name="last"))[0]
