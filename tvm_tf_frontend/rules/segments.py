"""Ops that group rows by an id: segment reductions, partitions and their inverse."""

from functools import partial, reduce
from itertools import accumulate
from typing import Any

from ..emit import Builder, Dim, Tensor, dims, indexing, maths, operands, sorting
from ..emit.arithmetic import identity
from ..symbolic import dtypes
from .lib import ragged
from .registry import rule

_SCATTER = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def _reduce_rows(b: Builder, kind: str, data: Tensor, ids: Tensor, count: Dim, start: Any) -> Tensor:
    base = b.full(operands.sizes(b, [count, *data.shape[ids.rank :]]), start, data.dtype)
    return indexing.scatter(b, _SCATTER[kind], base, ids, data)


def _require_prefix(b: Builder, data: Tensor, ids: Tensor) -> None:
    b.unify_shapes(data.shape[: ids.rank], ids.shape, "the data's shape must start with that of the ids")


def _empty_segment(kind: str, dtype: str) -> Any:
    """What a segment with no rows gives, where the number of segments is an operand."""
    low, high = dtypes.finite_extremes(dtype)
    return {"sum": 0, "prod": 1, "max": low, "min": high}[kind]


def unsorted_segment(kind: str, b: Builder, data: Tensor, ids: Tensor, num_segments: Tensor) -> Tensor:
    _require_prefix(b, data, ids)
    count = b.size(b.integer(num_segments))
    # A negative id is no error: it drops its row.
    b.require_all(
        b.map(lambda i: i.astype("int64") < count, ids, dtype="bool"), "a segment id is out of range"
    )
    return _reduce_rows(b, kind, data, ids, count, _empty_segment(kind, data.dtype))


def segment_v2(kind: str, b: Builder, data: Tensor, ids: Tensor, num_segments: Tensor) -> Tensor:
    """Only XLA has a kernel. It takes ids in any order and drops bad ones. Its max and min skip NaN."""
    _require_prefix(b, data, ids)
    b.require_rank(num_segments, 0, what="num_segments")
    count, start = b.size(b.integer(num_segments)), _empty_segment(kind, data.dtype)
    b.require(dims.any_of([count > 0, dims.equal(ids.size, 0)]), "there are ids, but no segments")
    if kind in ("max", "min") and data.dtype in dtypes.FLOATS:
        data = b.map(lambda value: maths.where(maths.is_nan(value), start, value), data, name="drop_nan")
    return _reduce_rows(b, kind, data, ids, count, start)


def _count_sorted(b: Builder, ids: Tensor) -> Dim:
    b.require_rank(ids, 1, what="segment_ids")
    ragged.require_sorted(b, ids, "segment ids")
    return indexing.largest(b, ids, -1) + 1


def _normalised(b: Builder, kind: str, x: Tensor, sizes: Tensor) -> Tensor:
    """Each row of sums as a mean or a "sqrtn", given how many terms it has."""
    if kind == "sum":
        return x

    def element(*i: Any) -> Any:
        size = maths.maximum(sizes[i[0]], 1).astype(dtypes.real(x.dtype))
        if x.dtype in dtypes.INTEGERS:
            return maths.truncating_divide(x[i], size)
        return x[i] / (size if kind == "mean" else maths.sqrt(size))

    return b.compute(x.shape, x.dtype, element, name=kind)


def segment(kind: str, b: Builder, data: Tensor, ids: Tensor) -> Tensor:
    count = _count_sorted(b, ids)
    _require_prefix(b, data, ids)
    basic = "sum" if kind == "mean" else kind
    y = _reduce_rows(b, basic, data, ids, count, identity(basic, data.dtype))
    if kind in ("sum", "prod"):
        return y
    sizes = indexing.count_rows(b, ids, count)
    if kind == "mean":
        return _normalised(b, kind, y, sizes)
    return b.compute(y.shape, y.dtype, lambda *i: maths.where(sizes[i[0]] > 0, y[i], 0))


def sparse_segment(
    kind: str,
    b: Builder,
    data: Tensor,
    indices: Tensor,
    ids: Tensor,
    num_segments: Tensor | None = None,
    *,
    sparse_gradient: bool = False,
) -> Tensor:
    if num_segments is None:
        count = _count_sorted(b, ids)
    else:
        count = b.size(b.integer(num_segments))
        b.require(_count_sorted(b, ids) <= count, "segment ids must be less than num_segments")
    b.unify_shapes(indices.shape, ids.shape, "there must be one segment id for each index")
    sums = _reduce_rows(b, "sum", b.widen(indexing.gather(b, data, indices)), ids, count, 0)
    if kind != "sum":
        sums = _normalised(b, kind, sums, indexing.count_rows(b, ids, count))
    return b.cast(sums, data.dtype)


def sparse_segment_grad(
    kind: str, b: Builder, grad: Tensor, indices: Tensor, ids: Tensor, height: Tensor
) -> Tensor:
    b.require_rank(ids, 1, what="segment_ids")
    b.require(grad.rank >= 1, "the gradient must have rank at least 1")
    b.unify_shapes(indices.shape, ids.shape, "there must be one segment id for each index")
    count = b.size(b.integer(height))
    b.require_in_range(indices, count)
    shares = b.widen(grad)
    if kind != "sum":
        shares = _normalised(b, kind, shares, indexing.count_rows(b, ids, grad.shape[0]))
    return b.cast(_reduce_rows(b, "sum", indexing.gather(b, shares, ids), indices, count, 0), grad.dtype)


def sparse_segment_grad_v2(
    kind: str, b: Builder, grad: Tensor, indices: Tensor, ids: Tensor, height: Tensor
) -> list[Tensor]:
    dense = sparse_segment_grad(kind, b, grad, indices, ids, height)
    rows = indexing.positions_of(b, b.cast(indexing.count_rows(b, indices, dense.shape[0]), "bool"))
    return [indexing.take(b, dense, rows), b.cast(rows, indices.dtype)]


for _name in ("Sum", "Prod", "Max", "Min"):
    rule(f"UnsortedSegment{_name}")(partial(unsorted_segment, _name.lower()))
    rule(f"Segment{_name}V2")(partial(segment_v2, _name.lower()))
for _name in ("Sum", "Prod", "Max", "Min", "Mean"):
    rule(f"Segment{_name}")(partial(segment, _name.lower()))
for _name in ("Sum", "Mean", "SqrtN"):
    _op = f"SparseSegment{_name}"
    rule(_op, f"{_op}WithNumSegments")(partial(sparse_segment, _name.lower()))
    rule(f"{_op}Grad")(partial(sparse_segment_grad, _name.lower()))
    rule(f"{_op}GradV2")(partial(sparse_segment_grad_v2, _name.lower()))


def _as_rows(b: Builder, data: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The data with one row for each id, and the ids as a vector."""
    _require_prefix(b, data, ids)
    return b.reshape(data, [ids.size, *data.shape[ids.rank :]]), b.reshape(ids, [ids.size])


@rule("DynamicPartition")
def dynamic_partition(b: Builder, data: Tensor, partitions: Tensor, *, num_partitions: int) -> list[Tensor]:
    rows, ids = _as_rows(b, data, partitions)
    b.require_in_range(ids, num_partitions, "a partition")
    sizes, order = b.sizes(indexing.count_rows(b, ids, num_partitions)), sorting.argsort(b, ids)
    return [
        indexing.take(b, rows, b.slice(order, [start], [size]))
        for start, size in zip([0, *accumulate(sizes)], sizes, strict=False)
    ]


@rule("DynamicStitch", "ParallelDynamicStitch")
def dynamic_stitch(b: Builder, indices: list[Tensor], data: list[Tensor]) -> Tensor:
    row_parts, id_parts = zip(*map(partial(_as_rows, b), data, indices), strict=True)
    rows, ids = b.concat(row_parts, 0), b.concat(id_parts, 0)
    constant = all(part.constant is not None for part in id_parts)
    count = reduce(dims.maximum, (indexing.largest(b, x, -1) for x in (id_parts if constant else [ids]))) + 1
    b.require_in_range(ids, count)
    shape = operands.sizes(b, [count, *rows.shape[1:]])
    return indexing.scatter(b, "update", b.full(shape, 0, rows.dtype), ids, rows)
