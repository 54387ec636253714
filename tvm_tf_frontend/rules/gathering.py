"""Ops that read or write at the positions that an operand lists."""

from functools import partial

from ..emit import Builder, Tensor, dims, indexing, maths, operands
from ..emit.arithmetic import identity
from ..emit.scan import scan
from ..errors import GraphError
from ..symbolic import dtypes
from .registry import rule


@rule("Gather")
def gather(b: Builder, params: Tensor, indices: Tensor, *, validate_indices: bool) -> Tensor:
    # TensorFlow validates the indices whatever the attribute says.
    return indexing.gather(b, params, indices, check_unused=False)


@rule("GatherV2")
def gather_v2(b: Builder, params: Tensor, indices: Tensor, axis: Tensor, *, batch_dims: int) -> Tensor:
    along = b.axis(axis, params.rank)
    batch_dims += indices.rank * (batch_dims < 0)
    return indexing.gather(b, params, indices, along, batch_dims, check_unused=False)


def is_checked(bad_indices_policy: str) -> bool:
    if bad_indices_policy not in ("", "DEFAULT", "ERROR", "IGNORE"):
        raise GraphError(f"unknown bad_indices_policy {bad_indices_policy!r}")
    return bad_indices_policy != "IGNORE"


@rule("GatherNd", limits="indices whose last dimension is unknown must index every axis")
def gather_nd(b: Builder, params: Tensor, indices: Tensor, *, bad_indices_policy: str = "") -> Tensor:
    return indexing.gather_nd(b, params, indices, checked=is_checked(bad_indices_policy))


def plain_updates(b: Builder, kind: str, updates: Tensor) -> tuple[str, Tensor]:
    """One of TensorFlow's kinds of scatter as one of the builder's."""
    if kind == "sub":
        return "add", b.map(lambda value: -value, updates)
    if kind in ("min", "max") and updates.dtype in dtypes.FLOATS:
        # TensorFlow keeps a NaN in the target, but ignores one in the updates.
        neutral = identity(kind, updates.dtype)
        return kind, b.map(lambda value: maths.where(maths.is_nan(value), neutral, value), updates)
    return kind, updates


def tensor_scatter(
    kind: str, b: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, bad_indices_policy: str = ""
) -> Tensor:
    kind, updates = plain_updates(b, kind, updates)
    return indexing.scatter_nd(b, kind, x, indices, updates, checked=is_checked(bad_indices_policy))


for _kind in ("Update", "Add", "Sub", "Min", "Max"):
    rule(f"TensorScatter{_kind}")(partial(tensor_scatter, _kind.lower()))
rule("ScatterNdNonAliasingAdd")(partial(tensor_scatter, "add"))


@rule("ScatterNd")
def scatter_nd(
    b: Builder, indices: Tensor, updates: Tensor, shape: Tensor, *, bad_indices_policy: str = ""
) -> Tensor:
    depth = indices.shape[-1] if indices.rank > 1 else 1
    if not dims.is_static(shape.shape) and dims.is_static([depth]):
        shape = b.with_shape(shape, [depth + updates.rank - max(indices.rank - 1, 1)])
    zeros = b.full(operands.shape(b, shape), 0, updates.dtype)
    return tensor_scatter("add", b, zeros, indices, updates, bad_indices_policy=bad_indices_policy)


def inplace(kind: str, b: Builder, x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    b.require_rank(rows, 1, what="i")
    b.require(x.rank >= 1, "x must have rank at least 1")
    wrapped = b.map(lambda row: row % x.shape[0], rows)
    return tensor_scatter(kind, b, x, b.expand_dims(wrapped, 1), values)


for _kind in ("Update", "Add", "Sub"):
    rule(f"Inplace{_kind}", limits="other users of `x` do not see the change")(
        partial(inplace, _kind.lower())
    )


@rule("InvertPermutation")
def invert_permutation(b: Builder, x: Tensor) -> Tensor:
    b.require_rank(x, 1, what="the permutation")
    inverse = indexing.invert(b, x)
    b.require_all(b.map(lambda i: i >= 0, inverse, dtype="bool"), "the input is not a permutation")
    return inverse


@rule("UnravelIndex")
def unravel_index(b: Builder, indices: Tensor, shape: Tensor) -> Tensor:
    b.require_rank(indices, 0, 1, what="the indices")
    b.require_rank(shape, 1, what="dims")
    b.require(indices.size > 0, "the indices must not be empty")
    b.require_all(b.map(lambda size: size > 0, shape, dtype="bool"), "dims must be positive")
    wide = b.cast(shape, "int64")
    inside = b.map(lambda i, total: (i >= 0) & (i < total), indices, b.reduce("prod", wide), dtype="bool")
    b.require_all(inside, "an index is out of bounds")
    strides = scan(b, "prod", wide, 0, exclusive=True, reverse=True)
    return b.compute(
        [shape.size, *indices.shape], indices.dtype, lambda axis, *i: indices[i] // strides[axis] % wide[axis]
    )
