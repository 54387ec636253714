"""Ops on ragged tensors: nested row splits, outermost first, over a dense tensor of values."""

from collections.abc import Sequence
from typing import Any

from ..emit import Builder, Dim, Tensor, dims, indexing, kernel, maths, operands, spans
from ..emit.movement import broadcast_element
from ..emit.rows import Rows
from ..emit.spans import Spans
from ..errors import GraphError, UnsupportedError
from ..symbolic import dtypes
from .lib import ragged
from .registry import rule


def _checked_levels(b: Builder, nested: Sequence[Tensor], values: Tensor, **ends: bool) -> list[Tensor]:
    b.require(values.rank >= 1, "the values must have rank at least 1")
    counts = [*(splits.size - 1 for splits in nested[1:]), values.shape[0]]
    return [ragged.checked_splits(b, splits, n, **ends) for splits, n in zip(nested, counts, strict=True)]


def _widest(b: Builder, splits: Tensor) -> Dim:
    return indexing.largest(b, ragged.row_lengths(b, splits), 0)


@rule("RaggedRange")
def ragged_range(b: Builder, starts: Tensor, limits: Tensor, deltas: Tensor, *, Tsplits: str) -> list[Tensor]:
    vectors = [x for x in (starts, limits, deltas) if x.rank]
    shape = vectors[0].shape if vectors else (1,)
    for x in vectors:
        b.require_rank(x, 1)
        shape = b.unify_shapes(shape, x.shape, "starts, limits and deltas must have the same length")
    starts, limits, deltas = (
        b.with_shape(x, shape) if x.rank else b.broadcast_to(x, shape) for x in (starts, limits, deltas)
    )
    longest = 2**31 - 1

    def length(start: Any, limit: Any, delta: Any) -> Any:
        if starts.dtype in dtypes.INTEGERS:
            steps = -((start.astype("int64") - limit) // delta)
        else:
            steps = maths.ceil((limit - start) / delta)
        return maths.where((delta != 0) & (steps <= longest), maths.maximum(steps, 0), -1).astype("int64")

    lengths = b.map(length, starts, limits, deltas, dtype="int64")
    b.require_all(b.map(lambda n: n >= 0, lengths, dtype="bool"), "a delta is zero, or a range is too long")
    splits = ragged.splits_from_lengths(b, lengths)
    count = indexing.last_size(b, splits)
    with b.kernel("ragged_range", shape) as k:
        values, value = k.output([count], starts.dtype), kernel.Local(starts[k.index])
        with kernel.loop(lengths[k.index]) as i:
            values[splits[k.index] + i] = value.value
            value.value += deltas[k.index]  # repeated addition, as in TensorFlow
    return [b.cast(splits, Tsplits), values.tensor]


@rule("RaggedGather")
def ragged_gather(
    b: Builder, nested: list[Tensor], values: Tensor, indices: Tensor, *, OUTPUT_RAGGED_RANK: int
) -> list[Tensor]:
    b.require(
        indices.rank >= 1 and indices.rank - 1 + len(nested) == OUTPUT_RAGGED_RANK,
        "OUTPUT_RAGGED_RANK does not suit the operands",
    )
    levels = _checked_levels(b, nested, values, from_start=False, to_end=False)
    b.require_in_range(indices, levels[0].size - 1)
    gathered = _uniform_levels(b, indices.shape)
    rows = b.reshape(indices, [indices.size])
    for level in levels:
        splits, rows = ragged.select_rows(b, level, rows)
        gathered.append(splits)
    return [*(b.cast(splits, nested[0].dtype) for splits in gathered), indexing.take(b, values, rows)]


@rule("RaggedTensorToSparse")
def ragged_tensor_to_sparse(b: Builder, nested: list[Tensor], values: Tensor) -> list[Tensor]:
    levels = _checked_levels(b, nested, values)
    counts = [*(splits.size - 1 for splits in levels[1:]), values.shape[0]]
    parents = [ragged.row_ids(b, splits, count) for splits, count in zip(levels, counts, strict=True)]

    def coordinate(i: Any, axis: Any) -> Any:
        position, *inner = maths.unravel(i, values.shape)
        for splits, rows in zip(reversed(levels), reversed(parents), strict=True):
            inner.insert(0, position - splits[rows[position]])
            position = rows[position]
        return maths.pick(axis, [position, *inner])

    shape = [levels[0].size - 1, *(_widest(b, splits) for splits in levels), *values.shape[1:]]
    indices = b.compute([values.size, len(shape)], "int64", coordinate)
    return [indices, b.reshape(values, [values.size]), b.constant(shape, "int64")]


@rule("RaggedTensorToTensor")
def ragged_tensor_to_tensor(
    b: Builder,
    shape: Tensor,
    values: Tensor,
    default: Tensor,
    partitions: list[Tensor],
    *,
    row_partition_types: Sequence[str],
) -> Tensor:
    levels = _checked_levels(b, _as_splits(b, partitions, row_partition_types), values, to_end=False)
    depth, inner = len(levels) + 1, values.shape[1:]
    given = (
        operands.vector(b, shape, depth + len(inner), "shape") if shape.rank else [-1] * (depth + len(inner))
    )
    for size, actual in zip(given[depth:], inner, strict=True):
        b.require(dims.any_of([size < 0, dims.equal(size, actual)]), "shape does not suit the values")
    outer = [dims.select(given[0] < 0, levels[0].size - 1, given[0])] + [
        size if dims.proves(size >= 0) else dims.select(size < 0, _widest(b, splits), size)
        for size, splits in zip(given[1:], levels, strict=False)
    ]
    b.unify_shapes(b.broadcast_shapes(inner, default.shape), inner, "the default must broadcast to a value")

    def element(position: Any, *i: Any) -> Any:
        for splits, column in zip(levels, i, strict=False):
            inside = splits.get([position], 0) + column
            position = maths.where((position >= 0) & (inside < splits.get([position + 1], 0)), inside, -1)
        return values.get([position, *i[depth - 1 :]], broadcast_element(default, i[depth - 1 :], inner))

    return b.compute(operands.sizes(b, [*outer, *inner]), values.dtype, element)


def _as_splits(b: Builder, partitions: Sequence[Tensor], types: Sequence[str]) -> list[Tensor]:
    b.require(len(partitions) == len(types), "there must be one type for each partition")
    levels: list[Tensor] = []
    height: Dim | None = None  # of the next level, where the one before it tells
    for partition, kind in zip(partitions, types, strict=True):
        if kind == "FIRST_DIM_SIZE" and height is None and not levels:
            height = b.size(b.integer(partition))
        elif kind == "ROW_SPLITS":
            levels.append(partition)
            height = None
        elif kind == "VALUE_ROWIDS" and (levels or height is not None):
            b.require_rank(partition, 1, what="row ids")
            if height is None:
                height = b.size(b.integer(b.reduce("max", levels[-1])))
            ragged.require_sorted(b, partition, "row ids")
            b.require_in_range(partition, height, "a row id")
            levels.append(ragged.splits_from_lengths(b, indexing.count_rows(b, partition, height)))
            height = partition.size
        else:
            raise GraphError(f"row_partition_types {list(types)} are not valid")
    b.require(bool(levels), "there must be a row partition")
    return levels


@rule("RaggedTensorToVariant", strings=True)
def to_variant(b: Builder, nested: list[Tensor], values: Tensor, *, batched_input: bool) -> Tensor:
    b.require(values.rank > (batched_input and not nested), "the values have too low a rank")
    rows = values
    if batched_input and not nested:
        rows = b.reshape(values, [values.shape[0] * values.shape[1], *values.shape[2:]])
        nested = _uniform_levels(b, values.shape[:2])
    if not batched_input:
        nested = [b.constant([0, nested[0].size - 1 if nested else values.shape[0]], "int64"), *nested]
    for splits in reversed(nested):
        rows = spans.split(b, rows, ragged.checked_splits(b, splits, rows.shape[0]), "variant")
    return rows if batched_input else b.reshape(rows, [])


@rule(
    "RaggedTensorFromVariant",
    strings=True,
    limits="only of variants that the model itself makes; "
    "if the values have inner dimensions, an unknown number of rows must not turn out to be 0",
)
def from_variant(
    b: Builder,
    encoded: Tensor,
    *,
    input_ragged_rank: int,
    output_ragged_rank: int,
    Tvalues: str,
    Tsplits: str,
) -> list[Tensor]:
    if not isinstance(encoded, Spans):
        raise UnsupportedError("its operand does not come from RaggedTensorToVariant")
    shape, levels = encoded.shape, _uniform_levels(b, encoded.shape)
    if 0 in shape:  # with no row, TensorFlow too knows nothing of the values but their dtype
        levels += [b.constant([0], "int64")] * (output_ragged_rank - len(levels))
        return [*(b.cast(splits, Tsplits) for splits in levels), b.constant([], Tvalues)]
    rows = spans.pack(b, b.reshape(encoded, [encoded.size]))
    rows = rows if shape else rows.heap
    while rows.dtype == "variant":
        levels.append(Rows.of(b, spans.lengths(b, rows)).splits)
        rows = rows.heap
    b.require(rows.dtype == Tvalues, f"the values are {rows.dtype}, not {Tvalues}")
    if rows.rank > 1:
        b.require(encoded.size > 0, "there are no rows, for which TensorFlow gives values of another rank")
    fits = len(levels) == output_ragged_rank and input_ragged_rank in (-1, output_ragged_rank - len(shape))
    b.require(fits, f"the result has ragged rank {len(levels)}, which does not suit the attributes")
    return [*(b.cast(splits, Tsplits) for splits in levels), rows]


def _uniform_levels(b: Builder, shape: Sequence[Dim]) -> list[Tensor]:
    """The row splits that stand for each axis of a shape but the first."""
    return [
        b.multiply(indexing.iota(b, dims.product(shape[:axis]) + 1), shape[axis])
        for axis in range(1, len(shape))
    ]
