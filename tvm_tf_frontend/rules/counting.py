"""Histograms."""

from typing import Any

from ..emit import Builder, Dim, Tensor, dims, indexing, maths, operands
from .lib import ragged
from .registry import rule


def _count(
    b: Builder,
    values: Tensor,
    size: Tensor,
    weights: Tensor,
    binary: bool,
    rows: tuple[Dim, Tensor] | None = None,
) -> Tensor:
    """`rows` is how many histograms there are, and for each value the one that it goes to."""
    b.require_rank(size, 0, what="size")
    fits = dims.any_of(dims.equal(weights.size, count) for count in (0, values.size))
    b.require(fits, "weights must be empty or have the input's size")
    b.require_all(b.map(lambda value: value >= 0, values, dtype="bool"), "the input must not be negative")
    values, weights = (b.reshape(x, [x.size]) for x in (values, weights))
    shape = operands.sizes(b, [rows[0], b.integer(size)] if rows else [b.integer(size)])

    def position(i: Any) -> Any:
        start = rows[1][i] * shape[-1] if rows else 0
        return maths.where(values[i] < shape[-1], start + values[i].astype("int64"), -1)

    counts = indexing.scatter(
        b,
        "update" if binary else "add",
        b.full([dims.product(shape)], 0, weights.dtype),
        b.compute(values.shape, "int64", position),
        b.compute(values.shape, weights.dtype, lambda i: 1 if binary else weights.get([i], 1)),
    )
    return b.reshape(counts, shape)


@rule("Bincount")
def bincount(b: Builder, values: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    return _count(b, values, size, weights, binary=False)


@rule("DenseBincount")
def dense_bincount(
    b: Builder, values: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool
) -> Tensor:
    b.require_rank(values, 0, 1, 2, what="the input")
    if values.rank < 2:
        return _count(b, values, size, weights, binary_output)
    ids = b.reshape(b.compute(values.shape, "int64", lambda row, _: row), [values.size])
    return _count(b, values, size, weights, binary_output, (values.shape[0], ids))


@rule("SparseBincount")
def sparse_bincount(
    b: Builder,
    indices: Tensor,
    values: Tensor,
    shape: Tensor,
    size: Tensor,
    weights: Tensor,
    *,
    binary_output: bool,
) -> Tensor:
    b.require_rank(values, 1, what="the values")
    dense = operands.shape(b, shape)
    b.unify_shapes(indices.shape, [values.size, len(dense)], "there must be one index for each value")
    indexing.require_inside(b, indices, dense)
    rows = (dense[0], b.row(indices, 0, axis=1)) if len(dense) > 1 else None
    return _count(b, values, size, weights, binary_output, rows)


@rule("RaggedBincount")
def ragged_bincount(
    b: Builder, splits: Tensor, values: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool
) -> Tensor:
    ids = ragged.row_ids(b, ragged.checked_splits(b, splits, values.size), values.size)
    return _count(b, values, size, weights, binary_output, (splits.size - 1, ids))


@rule("HistogramFixedWidth")
def histogram_fixed_width(
    b: Builder, values: Tensor, value_range: Tensor, nbins: Tensor, *, dtype: str
) -> Tensor:
    limits = b.with_shape(value_range, [2], "value_range must have two elements")
    b.require_rank(nbins, 0, what="nbins")
    count = b.size(b.integer(nbins))
    b.require(count > 0, "nbins must be positive")
    b.require_all(b.compute([], "bool", lambda: limits[0] < limits[1]), "value_range must be increasing")
    b.require_all(
        b.map(maths.is_finite, b.cast(limits, "float64"), dtype="bool"), "value_range must be finite"
    )
    b.require_all(
        b.map(lambda value: ~maths.is_nan(value), values, dtype="bool"), "the values must not be NaN"
    )

    def bin_of(value: Any) -> Any:
        low, high, bins = (maths.scalar(x, "float64") for x in (limits[0], limits[1], count))
        place = (value.astype("float64") - low) / (high / bins - low / bins)
        return maths.where(place > 0, maths.minimum(place, bins - 1), 0).astype("int64")

    return indexing.count_rows(b, b.map(bin_of, values, dtype="int64"), count, dtype)
