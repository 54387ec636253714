"""The parts of a sparse tensor: indices [count, rank], values [count] and a dense shape [rank]."""

from typing import Any

from ...emit import indexing, kernel, maths
from ...emit.builder import Builder
from ...emit.dims import Dim
from ...emit.values import Tensor

KNOWN_RANK = "the length of the dense shape, or the width of the indices, must be known"

_MOST_ELEMENTS = 2**63 - 1


def require_entries(b: Builder, indices: Tensor, values: Tensor, shape: Tensor) -> None:
    b.require_rank(values, 1, what="the values")
    b.require_rank(shape, 1, what="the dense shape")
    b.unify_shapes(indices.shape, [values.size, shape.size], "there must be one whole index for each value")


def dense_shape(b: Builder, indices: Tensor, values: Tensor, shape: Tensor) -> list[Dim]:
    """Checks that the three parts agree. The sizes may be too large for a dense tensor."""
    require_entries(b, indices, values, shape)
    rank = b.unify(shape.size, indices.shape[1])
    return [b.size(size) for size in b.ints(b.with_shape(shape, [rank]))]


def require_shape(b: Builder, shape: Tensor) -> None:
    """Raise if a size is negative, or their product overflows. The rank need not be known."""

    def times(total: Any, axis: Any) -> Any:
        size = shape[axis]
        fits = (total >= 0) & (size >= 0) & (total <= _MOST_ELEMENTS // maths.maximum(size, 1))
        return maths.where(fits, total * size, -1)

    is_valid = b.compute([], "bool", lambda: kernel.fold(shape.shape, 1, times) >= 0, name="is_shape")
    b.require_all(is_valid, "the dense shape has a negative size, or too many elements")


def require_inside(b: Builder, indices: Tensor, shape: Tensor) -> None:
    """As `indexing.require_inside`, for a rank that need not be known."""
    inside = b.compute(
        indices.shape,
        "bool",
        lambda i, axis: indexing.is_inside([indices[i, axis]], [shape[axis]]),
        name="in_range",
    )
    b.require_all(inside, "an index is out of bounds")


def require_ordered(b: Builder, indices: Tensor) -> None:
    rising = b.compute(
        indices.shape[:1], "bool", lambda i: (i == 0) | (compare_previous(indices, i) > 0), name="is_ordered"
    )
    b.require_all(rising, "an index is repeated or out of order")


def compare(x: Tensor, i: Any, y: Tensor, j: Any, width: Dim | None = None) -> Any:
    """Inside a kernel: -1, 0 or 1 as `x[i]` is before, at or after `y[j]`, on `width` axes or all."""

    def refine(verdict: Any, axis: Any) -> Any:
        p, q = x[i, axis], y[j, axis]
        return maths.where(verdict == 0, (p > q).astype("int64") - (p < q).astype("int64"), verdict)

    return kernel.fold([x.shape[1] if width is None else width], 0, refine)


def compare_previous(indices: Tensor, i: Any, width: Dim | None = None) -> Any:
    """Inside a kernel: `compare` an index with the one before it. The first gives 0."""
    return compare(indices, i, indices, maths.maximum(i - 1, 0), width)
