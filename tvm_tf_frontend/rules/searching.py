"""Ops that find elements: by truth, by equality or by order."""

from collections.abc import Callable
from typing import Any

from ..emit import Builder, Dim, Tensor, dims, indexing, kernel, maths, operands, sorting
from ..symbolic import dtypes
from .lib import hashing
from .registry import rule

_NAN = "NaN counts as the greatest value; TensorFlow gives it no consistent place"


@rule("Where")
def where(b: Builder, x: Tensor) -> Tensor:
    mask = x if x.dtype == "bool" else b.map(lambda value: value != 0, x, dtype="bool")
    found = indexing.positions_of(b, b.reshape(mask, [x.size]))
    return b.compute(
        [found.size, x.rank], "int64", lambda i, axis: maths.pick(axis, maths.unravel(found[i], x.shape))
    )


@rule("Unique", "UniqueV2")
def unique(b: Builder, x: Tensor, axis: Tensor | None = None, *, out_idx: str) -> list[Tensor]:
    along = _unique_axis(b, x, axis)
    length, width = x.shape[along], dims.product([*x.shape[:along], *x.shape[along + 1 :]])
    keys = _half_keys(b, x, width) if x.dtype in dtypes.HALVES else x
    if x.rank == 1 and x.dtype not in dtypes.COMPLEX and x.size != 0:
        kept, numbers = hashing.number_distinct(b, keys, out_idx)
        return [indexing.take(b, x, kept), numbers]
    first = sorting.first_occurrences(b, b.reshape(b.move_axis(keys, along, 0), [length, width]))
    kept = indexing.positions_of(b, b.compute([length], "bool", lambda i: first[i] == i))
    numbers = indexing.scatter(
        b, "update", b.full([length], 0, out_idx), kept, indexing.iota(b, kept.size, out_idx)
    )
    return [indexing.take(b, x, kept, along), indexing.take(b, numbers, first)]


@rule("UniqueWithCounts", "UniqueWithCountsV2")
def unique_with_counts(b: Builder, x: Tensor, axis: Tensor | None = None, *, out_idx: str) -> list[Tensor]:
    y, numbers = unique(b, x, axis, out_idx=out_idx)
    return [y, numbers, indexing.count_rows(b, numbers, y.shape[_unique_axis(b, x, axis)], out_idx)]


def _half_keys(b: Builder, x: Tensor, width: dims.Dim) -> Tensor:
    """TensorFlow hashes a half by its bits, and so tells -0 from 0. In a wider slice it seldom does."""

    def key(value: Any) -> Any:
        is_apart = (maths.reinterpret(value, "uint32") == 1 << 31) & (maths.scalar(width) == 1)
        return maths.where(is_apart, 1 + 2**-23, value)  # which no half equals

    return b.map(key, x, dtype="float32")


def _unique_axis(b: Builder, x: Tensor, axis: Tensor | None) -> int:
    if axis is not None:
        b.require_rank(axis, 1, what="axis")
        if operands.common_length(b, [axis], range(2), "axis"):
            return b.axis(axis, x.rank)
    b.require_rank(x, 1, what="without an axis, the input")
    return 0


@rule("ListDiff")
def list_diff(b: Builder, x: Tensor, y: Tensor, *, out_idx: str) -> list[Tensor]:
    for operand in (x, y):
        b.require_rank(operand, 1)
    ordered = indexing.take(b, y, sorting.argsort(b, y))

    def is_absent(value: Any) -> Any:
        at = sorting.partition_point(y.size, lambda j: ordered[j] < value)
        return (at == y.size) | (ordered.get([at], 0) != value)

    kept = indexing.positions_of(b, b.map(is_absent, x, dtype="bool"))
    return [indexing.take(b, x, kept), b.cast(kept, out_idx)]


def _count_along_rows(b: Builder, x: Tensor, count: Tensor, what: str) -> Dim:
    b.require(x.rank >= 1, "the input must have rank at least 1")
    b.require_rank(count, 0, what=what)
    value = b.integer(count)
    b.require((value >= 0) & (value <= x.shape[-1]), f"{what} must be between 0 and the last dimension")
    return b.size(value)


@rule("TopKV2", limits=_NAN)
def top_k_v2(b: Builder, x: Tensor, k: Tensor, *, sorted: bool, index_type: str = "int32") -> list[Tensor]:
    count = _count_along_rows(b, x, k, "k")
    order = sorting.argsort(b, x, descending=True, count=count, ordered=sorted)
    return [indexing.take(b, x, order, x.rank - 1, x.rank - 1), b.cast(order, index_type)]


@rule("TopK", limits=_NAN)
def top_k(b: Builder, x: Tensor, *, k: int, sorted: bool) -> list[Tensor]:
    return top_k_v2(b, x, b.constant(k, "int32"), sorted=sorted)


@rule("NthElement", limits=_NAN)
def nth_element(b: Builder, x: Tensor, n: Tensor, *, reverse: bool) -> Tensor:
    place, last = _count_along_rows(b, x, n, "n"), x.rank - 1
    b.require(place < x.shape[last], "n must be less than the last dimension")
    order = sorting.argsort(b, x, descending=reverse, count=place + 1)
    return indexing.take(b, x, b.row(order, place, last), last, last)


@rule("InTopKV2")
def in_top_k_v2(b: Builder, predictions: Tensor, targets: Tensor, k: Tensor) -> Tensor:
    b.require_rank(predictions, 2, what="predictions")
    b.require_rank(k, 0, what="k")
    rows, classes = predictions.shape
    b.unify_shapes(targets.shape, [rows], "there must be one target for each row of predictions")

    def element(i: Any) -> Any:
        own = kernel.Local(predictions.get([i, targets[i]], float("nan"))).value
        ahead, unsure = kernel.Local(0), kernel.Local(~maths.is_finite(own), "int64")
        with kernel.loop(classes) as j:
            ahead.value += (predictions[i, j] > own).astype("int64")
            unsure.value += (~maths.is_finite(predictions[i, j])).astype("int64")
        return (unsure.value == 0) & (ahead.value < k[()])

    return b.compute([rows], "bool", element)


@rule("InTopK")
def in_top_k(b: Builder, predictions: Tensor, targets: Tensor, *, k: int) -> Tensor:
    return in_top_k_v2(b, predictions, targets, b.constant(k, "int64"))


def _bound(
    b: Builder, rows: Tensor, values: Tensor, dtype: str, is_before: Callable[[Any, Any], Any]
) -> Tensor:
    for operand in (rows, values):
        b.require_rank(operand, 2)
    b.unify(rows.shape[0], values.shape[0], "the leading dimensions must be equal")
    return b.compute(
        values.shape,
        dtype,
        lambda r, i: sorting.partition_point(rows.shape[1], lambda j: is_before(rows[r, j], values[r, i])),
    )


@rule("LowerBound")
def lower_bound(b: Builder, sorted_inputs: Tensor, values: Tensor, *, out_type: str) -> Tensor:
    return _bound(b, sorted_inputs, values, out_type, lambda item, value: item < value)


@rule("UpperBound")
def upper_bound(b: Builder, sorted_inputs: Tensor, values: Tensor, *, out_type: str) -> Tensor:
    return _bound(b, sorted_inputs, values, out_type, lambda item, value: ~(value < item))
