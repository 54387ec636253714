"""XLA's own ops, which jax2tf and code written for `jit_compile` leave in a graph."""

import math
from collections.abc import Sequence
from typing import Any

from ..emit import Builder, Dim, Tensor, dims, indexing, maths, operands, sorting
from ..errors import GraphError, UnsupportedError
from ..symbolic import dtypes
from .registry import rule


@rule("XlaOptimizationBarrier")
def optimization_barrier(b: Builder, values: list[Tensor]) -> list[Tensor]:
    return values


@rule("XlaSharding")
def sharding_(b: Builder, x: Tensor, *, sharding: str, unspecified_dims: tuple[int, ...]) -> Tensor:
    """There is one device, so nothing to split."""
    return x


@rule("XlaBroadcastHelper")
def broadcast_helper(b: Builder, x: Tensor, y: Tensor, broadcast_dims: Tensor) -> list[Tensor]:
    """Give the operand of lower rank the other's rank, with its own axes at `broadcast_dims`."""
    b.require_rank(broadcast_dims, 1, what="broadcast_dims")
    small, large = (x, y) if x.rank < y.rank else (y, x)
    if not operands.common_length(b, [broadcast_dims], range(small.rank + 1), "broadcast_dims"):
        b.require(small.rank in (0, large.rank), "without broadcast_dims, ranks must be equal or one be 0")
        return [x, y]
    axes = operands.vector(b, broadcast_dims, small.rank, "broadcast_dims")
    b.require(
        dims.all_of(p < q for p, q in zip([-1, *axes], [*axes, large.rank], strict=True)),
        "broadcast_dims must increase, and be in range",
    )
    shape: list[Dim] = [1] * large.rank
    for axis, size in zip(axes, small.shape, strict=True):
        shape = [dims.select(dims.equal(axis, place), size, old) for place, old in enumerate(shape)]
    expanded = b.reshape(small, shape)
    return [expanded, y] if x.rank < y.rank else [x, expanded]


@rule("XlaPad")
def pad(b: Builder, x: Tensor, value: Tensor, low: Tensor, high: Tensor, interior: Tensor) -> Tensor:
    """Interior padding goes between the elements. Negative padding at an edge crops."""
    b.require_rank(value, 0, what="padding_value")
    before = operands.vector(b, low, x.rank, "padding_low")
    after = operands.vector(b, high, x.rank, "padding_high")
    gaps = operands.vector(b, interior, x.rank, "padding_interior")
    b.require(dims.all_of(gap >= 0 for gap in gaps), "padding_interior must not be negative")
    edges = list(zip(before, after, strict=True))
    if all(gap == 0 for gap in gaps) and dims.proves(dims.all_of(width >= 0 for width in before + after)):
        return b.pad(x, edges, value)
    shape = [
        size + dims.maximum(size - 1, 0) * gap + sum(edge)
        for size, gap, edge in zip(x.shape, gaps, edges, strict=True)
    ]
    b.require(dims.all_of(size >= 0 for size in shape), "the padding must not make a size negative")
    strides = [b.size(gap) + 1 for gap in gaps]

    def source(position: Any, start: Dim, stride: Dim) -> Any:
        offset = position - start
        return offset if stride == 1 else maths.where(offset % stride == 0, offset // stride, -1)

    return b.compute(
        operands.sizes(b, shape), x.dtype, lambda *i: x.get([*map(source, i, before, strides)], value[()])
    )


@rule("XlaGather")
def gather(
    b: Builder,
    x: Tensor,
    indices: Tensor,
    slice_sizes: Tensor,
    *,
    dimension_numbers: str,
    indices_are_sorted: bool,
) -> Tensor:
    """A slice of `x` for each vector of indices, moved inwards if it would cross an edge."""
    from ..tf import xla  # not at the top: listing the rules does not need TensorFlow

    numbers = xla.parse("GatherDimensionNumbers", dimension_numbers)
    indices = _index_vectors_last(b, indices, numbers)
    sizes = _slice_sizes(b, x, slice_sizes, numbers)
    indexed, offset_axes = list(numbers.start_index_map), list(numbers.offset_dims)
    paired = _batching_axes(b, x, indices, numbers)
    kept = [axis for axis in range(x.rank) if axis not in (*numbers.collapsed_slice_dims, *paired)]
    rank = indices.rank - 1 + len(kept)
    _require_axes(b, [*indexed, *paired], x.rank, "start_index_map and operand_batching_dims")
    _require_axes(b, offset_axes, rank, "offset_dims")
    b.require(offset_axes == sorted(offset_axes), "offset_dims must be sorted")
    b.require(len(offset_axes) == len(kept), "offset_dims must have an entry for each axis of a slice")
    shape = list(indices.shape[:-1])
    for place, axis in zip(offset_axes, kept, strict=True):
        shape.insert(place, sizes[axis])
    collapsed = [sizes[axis] > 0 for axis in numbers.collapsed_slice_dims]
    b.require(dims.all_of(collapsed) | dims.equal(dims.product(shape), 0), "a collapsed slice is empty")

    def element(*i: Any) -> Any:
        batch = [i[place] for place in range(rank) if place not in offset_axes]
        at: list[Any] = [batch[paired[axis]] if axis in paired else 0 for axis in range(x.rank)]
        for entry, axis in enumerate(indexed):
            at[axis] = maths.clamp(indices[[*batch, entry]].astype("int64"), 0, x.shape[axis] - sizes[axis])
        for place, axis in zip(offset_axes, kept, strict=True):
            at[axis] += i[place]
        return x[at]

    return b.compute(shape, x.dtype, element)


def _require_axes(b: Builder, axes: Sequence[int], rank: int, what: str) -> None:
    b.require(len(set(axes) & set(range(rank))) == len(axes), f"{what} must be distinct, and in range")


def _index_vectors_last(b: Builder, indices: Tensor, numbers: Any) -> Tensor:
    axis = numbers.index_vector_dim
    b.require(0 <= axis <= indices.rank, "index_vector_dim is out of range")
    vectors = b.expand_dims(indices, axis) if axis == indices.rank else b.move_axis(indices, axis, -1)
    b.unify(vectors.shape[-1], len(numbers.start_index_map), "an index vector must match start_index_map")
    return vectors


def _slice_sizes(b: Builder, x: Tensor, slice_sizes: Tensor, numbers: Any) -> list[Dim]:
    sizes = operands.vector(b, slice_sizes, x.rank, "slice_sizes")
    b.require(
        dims.all_of((size >= 0) & (size <= limit) for size, limit in zip(sizes, x.shape, strict=True)),
        "slice_sizes must be between 0 and the operand's sizes",
    )
    dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
    _require_axes(b, dropped, x.rank, "collapsed_slice_dims and operand_batching_dims")
    b.require(dims.all_of(sizes[axis] <= 1 for axis in dropped), "only a slice of size 1 can be collapsed")
    return [b.size(size) for size in sizes]


def _batching_axes(b: Builder, x: Tensor, vectors: Tensor, numbers: Any) -> dict[int, int]:
    """For each batching axis of `x`, the axis of the index vectors that goes with it."""
    own, theirs = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    b.require(len(own) == len(theirs), "the batching axes must pair up")
    _require_axes(b, [*theirs, numbers.index_vector_dim], vectors.rank, "start_indices_batching_dims")
    paired = {p: q - (q > numbers.index_vector_dim) for p, q in zip(own, theirs, strict=True)}
    for p, q in paired.items():
        b.unify(x.shape[p], vectors.shape[q], "batching dimensions must be equal")
    return paired


@rule("XlaSort")
def sort(b: Builder, x: Tensor) -> Tensor:
    return _take_along_last(b, x, _total_order(b, x))


@rule("XlaKeyValueSort", limits="equal keys keep their order; XLA leaves it unspecified")
def key_value_sort(b: Builder, keys: Tensor, values: Tensor) -> list[Tensor]:
    values = b.with_shape(values, keys.shape, "keys and values must have the same shape")
    order = _total_order(b, keys)
    return [_take_along_last(b, x, order) for x in (keys, values)]


def _total_order(b: Builder, x: Tensor) -> Tensor:
    """Argsort of the last axis in IEEE 754's total order: -NaN, -inf, ..., -0, 0, ..., inf, NaN."""
    b.require(x.rank >= 1, "the input must have rank at least 1")
    if x.dtype in dtypes.COMPLEX:
        raise GraphError("complex numbers have no order")
    if x.dtype not in dtypes.FLOATS:
        return sorting.argsort(b, b.cast(x, "int32") if x.dtype == "bool" else x)
    width = dtypes.bits(x.dtype)

    def key(value: Any) -> Any:
        bits = maths.to_bits(value, x.dtype)
        return maths.where(bits >> (width - 1) == 1, ~bits, bits | (1 << (width - 1)))

    return sorting.argsort(b, b.map(key, x, dtype=f"uint{width}"))


def _take_along_last(b: Builder, x: Tensor, order: Tensor) -> Tensor:
    return indexing.take(b, x, order, x.rank - 1, x.rank - 1)


@rule(
    "ApproxTopK",
    limits="NaN counts as the greatest value; without `aggregate_to_topk`, a search for minima "
    "or along a given axis needs that axis' size to be known",
)
def approx_top_k(
    b: Builder,
    x: Tensor,
    *,
    k: int,
    reduction_dimension: int,
    recall_target: float,
    is_max_k: bool,
    reduction_input_size_override: int,
    aggregate_to_topk: bool,
) -> list[Tensor]:
    """Exact, as TensorFlow is on anything but a TPU."""
    axis = b.axis(reduction_dimension, x.rank)
    length = x.shape[axis]
    b.require(0 < recall_target <= 1, "recall_target must be in (0, 1]")
    b.require(length >= k, "k must not exceed the size of the searched axis")
    # TensorFlow's own kernel gives k results regardless. Other searches only XLA can run.
    needs_xla = not is_max_k or reduction_dimension != -1
    if needs_xla and not aggregate_to_topk:
        k = _candidate_count(b, length, x.rank, k, recall_target, reduction_input_size_override)
    rows = b.move_axis(x, axis, -1)
    order = sorting.argsort(b, rows, descending=is_max_k, count=k)
    return [b.move_axis(y, -1, axis) for y in (_take_along_last(b, rows, order), b.cast(order, "int32"))]


def _candidate_count(b: Builder, length: Dim, rank: int, k: int, recall: float, whole_length: int) -> int:
    """How many results a TPU would keep: whole tiles, halved for as long as the recall allows."""
    if not isinstance(length, int):
        raise UnsupportedError("without aggregate_to_topk, the searched axis must have a known size")
    tile = 1024 if rank == 1 else 128
    if length <= tile:
        return length
    whole_length = length if whole_length < 0 else whole_length
    b.require(whole_length >= length, "reduction_input_size_override must be at least the axis' size")
    if k == 1:
        return tile
    if recall == 1:
        return length
    # Spread over m bins, the best k have a recall of about exp((1 - k) / m).
    bins = min(max(int((1 - k) / math.log(recall)), tile), length)
    halvings = (whole_length // bins).bit_length() - 1
    if halvings == 0:
        return length
    halvings = min(halvings, (length // tile - 1).bit_length())
    return math.ceil(length / (tile << halvings)) * tile
