"""Sums, reductions and the softmax of sparse tensors."""

from functools import partial
from typing import Any

from ..emit import Builder, Tensor, indexing, kernel, maths, operands
from ..emit.arithmetic import identity
from ..symbolic import dtypes
from .lib import complex_maths, sparse
from .registry import rule
from .sparse import sparse_reorder

_NAN = "a NaN makes its maximum NaN, which in TensorFlow depends on its place"


@rule("SparseAdd")
def sparse_add(
    b: Builder,
    x_indices: Tensor,
    x_values: Tensor,
    x_shape: Tensor,
    y_indices: Tensor,
    y_values: Tensor,
    y_shape: Tensor,
    threshold: Tensor,
) -> list[Tensor]:
    sparse.require_entries(b, x_indices, x_values, x_shape)
    sparse.require_entries(b, y_indices, y_values, y_shape)
    b.require(b.unify(x_shape.size, y_shape.size, "the ranks must be equal") > 0, "the rank must not be 0")
    same = b.compute(x_shape.shape, "bool", lambda axis: x_shape[axis] == y_shape[axis])
    b.require_all(same, "the dense shapes must be equal")
    b.require_rank(threshold, 0, what="the threshold")
    b.require(
        threshold.dtype == dtypes.real(x_values.dtype), "the threshold must have the values' real dtype"
    )
    indices, values = b.concat([x_indices, y_indices], 0), b.concat([x_values, y_values], 0)
    middle, end = x_values.size, values.size

    # One pass of a merge, which for indices out of order is TensorFlow's answer too.
    with b.kernel("merge_entries") as k:
        sources, sums, length = (
            k.output([end], "int64"),
            k.output([end], values.dtype),
            k.output([1], "int64"),
        )
        left, right, count = kernel.Local(0), kernel.Local(middle, "int64"), kernel.Local(0)
        with kernel.repeat_while(lambda: (left.value < middle) | (right.value < end)):
            i, j = left.value, maths.minimum(right.value, end - 1)
            order = maths.where(right.value == end, -1, sparse.compare(indices, i, indices, j))
            order = maths.where(i == middle, 1, order)
            source, total = maths.where(order > 0, j, i), values[i] + values[j]
            with kernel.when((order != 0) | (threshold[()] <= _magnitude(total))):
                sources[count.value], sums[count.value] = (
                    source,
                    maths.where(order == 0, total, values[source]),
                )
                count.value += 1
            left.value += (order <= 0).astype("int64")
            right.value += (order >= 0).astype("int64")
        length[0] = count.value
    size = b.sizes(length.tensor)
    kept = indexing.take(b, indices, b.slice(sources.tensor, [0], size))
    return [kept, b.slice(sums.tensor, [0], size), x_shape]


def _magnitude(value: Any) -> Any:
    if isinstance(value, maths.Complex):
        return complex_maths.absolute(value)
    # C++ promotes a narrow integer first, so that -128 has the magnitude 128.
    return maths.absolute(value.astype("int32") if dtypes.bits(value.dtype) < 32 else value)


def sparse_reduce(
    kind: str, b: Builder, indices: Tensor, values: Tensor, shape: Tensor, axes: Tensor, *, keep_dims: bool
) -> Tensor:
    """`kind` is add or max. Only the entries count, and where there are none the result is 0."""
    sizes = sparse.dense_shape(b, indices, values, shape)
    sparse.require_shape(b, shape)
    b.require_rank(axes, 0, 1, what="the axes")
    reduced = b.axes(axes, len(sizes))
    kept = operands.sizes(b, [1 if axis in reduced else size for axis, size in enumerate(sizes)])
    targets = b.multiply(
        indices, b.constant([int(axis not in reduced) for axis in range(len(sizes))], "int64")
    )
    start = b.full(kept, 0, values.dtype)
    if kind == "max":  # which starts from any one of its entries
        start = indexing.scatter_nd(b, "update", start, targets, values, checked=False)
    result = indexing.scatter_nd(b, kind, start, targets, values)
    return (
        result if keep_dims else b.reshape(result, [n for axis, n in enumerate(kept) if axis not in reduced])
    )


rule("SparseReduceSum", limits=sparse.KNOWN_RANK)(partial(sparse_reduce, "add"))
rule("SparseReduceMax", limits=f"{sparse.KNOWN_RANK}; {_NAN}")(partial(sparse_reduce, "max"))


@rule("SparseSoftmax")
def sparse_softmax(b: Builder, indices: Tensor, values: Tensor, shape: Tensor) -> Tensor:
    """As in TensorFlow, the results are in the order of the sorted indices, whatever that of the operands."""
    indices, values = sparse_reorder(b, indices, values, shape)
    b.require(shape.size >= 2, "the rank must be at least 2")
    sparse.require_shape(b, shape)
    is_first = b.compute(
        values.shape, "bool", lambda i: (i == 0) | (sparse.compare_previous(indices, i, shape.size - 1) != 0)
    )
    starts = indexing.positions_of(b, is_first)
    with b.kernel("softmax_of_rows", starts.shape) as k:
        out, (row,) = k.output(values.shape, values.dtype), k.index
        start = starts[row]
        length, lowest = starts.get([row + 1], values.size) - start, identity("max", values.dtype)
        highest = kernel.fold(
            [length], maths.scalar(lowest, values.dtype), lambda top, j: maths.maximum(top, values[start + j])
        )

        def weight(j: Any) -> Any:
            return maths.exp(values[start + j] - highest)

        # In float64, since a row may be long and this sum is not added in blocks.
        total = kernel.sum_over([length], "float64", lambda j: weight(j).astype("float64"))
        with kernel.loop(length) as j:
            out[start + j] = weight(j) / total.astype(values.dtype)
    return out.tensor
