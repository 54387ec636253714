"""Ops on sparse tensors: indices [count, rank], values [count] and a dense shape [rank]."""

import operator
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

from ..emit import Builder, Dim, Tensor, dims, indexing, kernel, maths, operands, sorting
from ..emit.movement import broadcast_element, replaced
from ..emit.scan import scan
from .lib import sparse
from .registry import rule
from .segments import dynamic_partition


@rule("SparseToDense", limits=sparse.KNOWN_RANK)
def sparse_to_dense(
    b: Builder, indices: Tensor, shape: Tensor, values: Tensor, default: Tensor, *, validate_indices: bool
) -> Tensor:
    b.require_rank(indices, 0, 1, 2, what="the indices")
    b.require_rank(default, 0, what="the default value")
    if indices.rank < 2:
        indices = b.reshape(indices, [indices.size, 1])
    if values.rank == 0:
        values = b.broadcast_to(values, indices.shape[:1])
    sizes = operands.sizes(b, sparse.dense_shape(b, indices, values, shape))
    indexing.require_inside(b, indices, sizes)
    flat = indexing.flat_positions(b, indices, sizes)
    if validate_indices:
        rising = b.compute(flat.shape, "bool", lambda i: flat[i] > flat.get([i - 1], -1))
        b.require_all(rising, "an index is repeated or out of order")
    base = b.broadcast_to(default, [dims.product(sizes)])
    return b.reshape(indexing.scatter(b, "update", base, flat, values), sizes)


@rule("SparseReshape")
def sparse_reshape(b: Builder, indices: Tensor, shape: Tensor, wanted: Tensor) -> list[Tensor]:
    for operand in (shape, wanted):
        b.require_rank(operand, 1, what="each shape")
    b.unify_shapes(indices.shape, [None, shape.size], "the indices must have a column for each dimension")
    total = b.reduce("prod", shape)
    given = b.reduce("prod", b.map(maths.absolute, wanted))
    wild = b.reduce("sum", b.map(lambda size: maths.minimum(size, 0), wanted))
    b.require_all(
        b.map(lambda n: n >= -1, wild, dtype="bool"), "only one size may be negative, and it must be -1"
    )

    def fits(total: Any, given: Any, wild: Any) -> Any:
        return maths.where(wild < 0, (given > 0) & (total % given == 0), total == given)

    b.require_all(b.map(lambda size: size >= 0, shape, dtype="bool"), "the shape must not be negative")
    b.require_all(
        b.map(fits, total, given, wild, dtype="bool"), "the shapes have different numbers of elements"
    )
    reshaped = b.map(
        lambda size, total, given: maths.where(size < 0, total // given, size), wanted, total, given
    )
    # To the same shape TensorFlow hands on the indices as they are, even those outside it.
    agree = b.compute([wanted.size], "bool", lambda axis: reshaped[axis] == shape.get([axis], -1))
    same = b.map(lambda agree: agree & dims.equal(shape.size, wanted.size), b.reduce("all", agree))
    has_none = dims.equal(indices.shape[0], 0)
    b.require_all(
        b.map(lambda same, total: same | (total > 0) | has_none, same, total),
        "the shape is empty, but there are indices",
    )
    old, new = (scan(b, "prod", x, 0, exclusive=True, reverse=True) for x in (shape, reshaped))

    def element(i: Any, axis: Any) -> Any:
        flat = kernel.sum_over([shape.size], "int64", lambda j: indices[i, j] * old[j])
        steps = maths.truncating_divide(flat, new[axis])
        rest = steps - maths.truncating_divide(steps, reshaped[axis]) * reshaped[axis]
        return maths.where(same[()], indices.get([i, axis], 0), maths.where(axis == 0, steps, rest))

    return [b.compute([indices.shape[0], wanted.size], "int64", element), reshaped]


def _fill_empty_rows(
    b: Builder, indices: Tensor, values: Tensor, height: Dim, default: Tensor
) -> list[Tensor]:
    """Append an entry for each empty row, and sort the entries by row."""
    b.require_rank(default, 0, what="the default value")
    rows = b.row(indices, 0, axis=1)
    b.require_in_range(rows, height, "a row index")
    is_empty = b.map(lambda n: n == 0, indexing.count_rows(b, rows, height), dtype="bool")
    empty = indexing.positions_of(b, is_empty)
    added = b.compute(
        [empty.size, indices.shape[1]], "int64", lambda i, axis: maths.where(axis == 0, empty[i], 0)
    )
    order = sorting.argsort(b, b.concat([rows, empty], 0))
    return [
        indexing.take(b, b.concat([indices, added], 0), order),
        b.map(lambda i: values.get([i], default[()]), order, dtype=values.dtype),
        is_empty,
        b.slice(indexing.invert(b, order), [0], rows.shape),
    ]


@rule("SparseFillEmptyRows")
def sparse_fill_empty_rows(
    b: Builder, indices: Tensor, values: Tensor, shape: Tensor, default: Tensor
) -> list[Tensor]:
    sparse.require_entries(b, indices, values, shape)
    b.require(shape.size > 0, "the dense shape must not be empty")
    return _fill_empty_rows(b, indices, values, b.size(b.integer(b.row(shape, 0))), default)


@rule("RaggedFillEmptyRows", limits="no rows raise, since TensorFlow then gives row ids of another rank")
def ragged_fill_empty_rows(
    b: Builder, rows: Tensor, values: Tensor, height: Tensor, default: Tensor
) -> list[Tensor]:
    b.require_rank(values, 1, what="the values")
    b.unify_shapes(rows.shape, values.shape, "there must be one row id for each value")
    count = b.size(b.integer(height))
    b.require(count > 0, "there are no rows, for which TensorFlow gives row ids of another rank")
    indices, *rest = _fill_empty_rows(b, b.expand_dims(rows, 1), values, count, default)
    return [b.row(indices, 0, axis=1), *rest]


@rule("SparseFillEmptyRowsGrad", "RaggedFillEmptyRowsGrad")
def fill_empty_rows_grad(b: Builder, positions: Tensor, grad: Tensor) -> list[Tensor]:
    for operand in (positions, grad):
        b.require_rank(operand, 1)
    of_default = indexing.scatter(b, "update", grad, positions, b.full(positions.shape, 0, grad.dtype))
    return [indexing.gather(b, grad, positions), b.reduce("sum", of_default)]


@rule("SparseTensorDenseAdd")
def sparse_tensor_dense_add(
    b: Builder, indices: Tensor, values: Tensor, shape: Tensor, dense: Tensor
) -> Tensor:
    sizes = sparse.dense_shape(
        b, indices, values, b.with_shape(shape, [dense.rank], "the ranks must be equal")
    )
    b.unify_shapes(sizes, dense.shape)
    return indexing.scatter_nd(b, "add", dense, indices, values)


@rule("SparseTensorDenseMatMul")
def sparse_tensor_dense_mat_mul(
    b: Builder,
    indices: Tensor,
    values: Tensor,
    shape: Tensor,
    dense: Tensor,
    *,
    adjoint_a: bool,
    adjoint_b: bool,
) -> Tensor:
    b.require_rank(dense, 2, what="b")
    sizes = sparse.dense_shape(b, indices, values, b.with_shape(shape, [2], "a must be a matrix"))
    rows, columns = b.row(indices, int(adjoint_a), axis=1), b.row(indices, int(not adjoint_a), axis=1)
    height, depth = reversed(sizes) if adjoint_a else sizes
    left = b.widen(b.conjugate(values) if adjoint_a else values)
    right = b.conjugate(b.transpose(dense, [1, 0])) if adjoint_b else dense
    b.unify(depth, right.shape[0], "the inner dimensions of a matrix product must be equal")
    b.require_in_range(rows, height)
    b.require_in_range(columns, depth)
    terms = b.compute([rows.size, right.shape[1]], left.dtype, lambda i, j: left[i] * right[columns[i], j])
    zeros = b.full(operands.sizes(b, [height, right.shape[1]]), 0, left.dtype)
    return b.cast(indexing.scatter(b, "add", zeros, rows, terms), values.dtype)


@rule("SparseReorder")
def sparse_reorder(b: Builder, indices: Tensor, values: Tensor, shape: Tensor) -> list[Tensor]:
    sparse.require_entries(b, indices, values, shape)
    order = sorting.argsort_rows(b, indices)
    return [indexing.take(b, indices, order), indexing.take(b, values, order)]


@rule("SparseSlice")
def sparse_slice(
    b: Builder, indices: Tensor, values: Tensor, shape: Tensor, start: Tensor, size: Tensor
) -> list[Tensor]:
    sparse.require_entries(b, indices, values, shape)
    start, size = (b.with_shape(x, shape.shape, "start and size must match the rank") for x in (start, size))
    are_sizes = b.map(lambda n, count: (n >= 0) & (count >= 0), shape, size, dtype="bool")
    b.require_all(are_sizes, "shape and size must not be negative")
    moved = b.subtract(b.with_shape(indices, [None, shape.size]), start)
    inside = b.map(lambda i, n: (i >= 0) & (i < n), moved, size, dtype="bool")
    kept = indexing.positions_of(b, b.reduce("all", inside, [1]))
    sliced = b.map(
        lambda n, first, count: maths.maximum(maths.minimum(count, n - first), 0), shape, start, size
    )
    return [indexing.take(b, moved, kept), indexing.take(b, values, kept), sliced]


@rule("SparseSliceGrad")
def sparse_slice_grad(b: Builder, grad: Tensor, indices: Tensor, start: Tensor, sliced: Tensor) -> Tensor:
    """The slice's entries are matched with the input's in one pass, so they must be in the same order."""
    sparse.require_entries(b, sliced, grad, start)
    count, _ = b.unify_shapes(indices.shape, [None, start.size], "the indices must match the rank")
    wanted = b.compute(sliced.shape, "int64", lambda j, axis: sliced[j, axis] + start[axis], name="shift")
    with b.kernel("match_entries") as k:
        out, all_matched = k.output([count], grad.dtype), k.output([], "bool")
        matched = kernel.Local(0)
        with kernel.loop(count) as i:
            out[i], j = 0, matched.value
            with kernel.when(j < grad.size), kernel.when(sparse.compare(indices, i, wanted, j) == 0):
                out[i], matched.value = grad[j], j + 1
        all_matched[()] = matched.value == grad.size
    b.require_all(all_matched.tensor, "the output's indices must be among the input's, in the same order")
    return out.tensor


@rule("SparseSplit", limits="an axis of 2^31 or more raises, where TensorFlow's indices wrap")
def sparse_split(
    b: Builder, split_dim: Tensor, indices: Tensor, values: Tensor, shape: Tensor, *, num_split: int
) -> list[Tensor]:
    sparse.require_entries(b, indices, values, shape)
    sparse.require_shape(b, shape)
    sparse.require_inside(b, indices, shape)
    b.require_rank(split_dim, 0, what="the axis")
    given, rank = b.integer(split_dim), shape.size
    b.require((given >= -rank) & (given < rank), "the axis is out of range")
    axis = b.size(dims.select(given < 0, given + rank, given))
    length = b.size(b.integer(b.row(shape, axis)))
    b.require(length >= num_split, "num_split must not exceed the size of the axis")
    b.require(length < 2**31, "an axis of 2^31 or more cannot be split")
    # The first `longer` parts have one position more than the others.
    short, longer = length // num_split, length % num_split

    def part_of(i: Any) -> Any:
        at = indices[i, axis]
        return maths.where(at < longer * (short + 1), at // (short + 1), (at - longer) // short)

    parts = b.compute(values.shape, "int64", part_of, name="parts")

    def within_part(i: Any, j: Any) -> Any:
        return indices[i, j] - maths.where(j == axis, parts[i] * short + maths.minimum(parts[i], longer), 0)

    def shape_of(part: int) -> Tensor:
        size = dims.select(part < longer, short + 1, short)
        return b.compute(shape.shape, "int64", lambda j: maths.where(j == axis, size, shape[j]))

    moved = b.compute(indices.shape, "int64", within_part)
    members = dynamic_partition(b, indexing.iota(b, values.size), parts, num_partitions=num_split)
    taken = [indexing.take(b, x, entries) for x in (moved, values) for entries in members]
    return [*taken, *map(shape_of, range(num_split))]


@rule("SparseConcat", limits=sparse.KNOWN_RANK)
def sparse_concat(
    b: Builder, indices: list[Tensor], values: list[Tensor], shapes: list[Tensor], *, concat_dim: int
) -> list[Tensor]:
    sizes = list(map(partial(sparse.dense_shape, b), indices, values, shapes))
    axis = b.axis(concat_dim, len(sizes[0]))
    for other in sizes[1:]:
        b.unify_shapes(sizes[0], replaced(other, axis, None), "shapes must match off the axis")
    *starts, total = [0, *accumulate(size[axis] for size in sizes)]
    offsets = [b.constant(replaced([0] * len(sizes[0]), axis, start), "int64") for start in starts]
    shape = b.constant(replaced(sizes[0], axis, total), "int64")
    return [
        *sparse_reorder(b, b.concat(list(map(b.add, indices, offsets)), 0), b.concat(values, 0), shape),
        shape,
    ]


def sparse_dense_cwise(
    combine: Callable[[Any, Any], Any],
    b: Builder,
    indices: Tensor,
    values: Tensor,
    shape: Tensor,
    dense: Tensor,
) -> Tensor:
    sizes = sparse.dense_shape(b, indices, values, shape)
    b.unify_shapes(b.broadcast_shapes(sizes, dense.shape), sizes, "only the dense operand may broadcast")
    indexing.require_inside(b, indices, sizes)
    return b.compute(
        values.shape,
        values.dtype,
        lambda i: combine(
            values[i], broadcast_element(dense, indexing.coordinates(indices, [i], len(sizes)), sizes)
        ),
    )


rule("SparseDenseCwiseAdd", limits=sparse.KNOWN_RANK)(partial(sparse_dense_cwise, operator.add))
rule("SparseDenseCwiseMul", limits=sparse.KNOWN_RANK)(partial(sparse_dense_cwise, operator.mul))
