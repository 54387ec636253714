"""Strings through the rules that only move or compare elements. Such a rule gets int64 stand-ins."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from ..emit import Builder, Tensor, indexing, sorting, spans
from ..emit.spans import Spans
from ..emit.values import Value
from ..graph.ir import Node
from ..rules.lib import hashing

# The builder does all that these need.
_RESHAPES = frozenset({"Shape", "ShapeN", "Size", "Rank", "Reshape", "ExpandDims", "Squeeze"})
# Each element of a result is one of an operand, or empty.
_MOVES = frozenset(
    {"BroadcastTo", "Fill", "OneHot", "Tile", "Pad", "PadV2", "MirrorPad", "Select", "SelectV2"}
    | {"Concat", "ConcatV2", "Pack", "Split", "SplitV", "Unpack"}
    | {"Slice", "StridedSlice", "StridedSliceGrad", "TensorStridedSliceUpdate", "InplaceUpdate"}
    | {"Gather", "GatherV2", "GatherNd", "TensorScatterUpdate"}
    | {"DynamicPartition", "DynamicStitch", "ParallelDynamicStitch", "RandomShuffle", "StatelessShuffle"}
    | {"Transpose", "ConjugateTranspose", "Reverse", "ReverseV2", "ReverseSequence", "Roll"}
    | {"DepthToSpace", "SpaceToDepth"}
    | {"SparseToDense", "SparseConcat", "SparseReorder", "SparseSlice", "SparseSplit", "SparseFillEmptyRows"}
    | {"RaggedGather", "RaggedTensorToSparse", "RaggedTensorToTensor", "RaggedFillEmptyRows"}
)
# These also ask which elements are equal, and the last which come first.
_MATCHES = frozenset({"Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2", "ListDiff", "SetSize"})
_ORDERS = frozenset({"DenseToDenseSetOperation", "DenseToSparseSetOperation", "SparseToSparseSetOperation"})
OPS = _RESHAPES | _MOVES | _MATCHES | _ORDERS


def needs_stand_ins(node: Node, operands: Sequence[Value]) -> bool:
    return node.op in OPS and node.op not in _RESHAPES and any(isinstance(x, Spans) for x in operands)


def through_stand_ins(
    b: Builder, node: Node, operands: Sequence[Value], apply: Callable[[Sequence[Value]], list[Any]]
) -> list[Value]:
    given = [*dict.fromkeys(x for x in operands if isinstance(x, Spans))]
    shared = spans.on_one_heap(b, given)
    if node.op not in _MOVES:
        shared = _interned(b, shared, in_order=node.op in _ORDERS)
    stand_ins: dict[Value, Tensor] = {old: new.spans for old, new in zip(given, shared, strict=True)}
    results, like = apply([stand_ins.get(x, x) for x in operands]), shared[0]
    return [
        like.at(x) if dtype == like.dtype else x for x, dtype in zip(results, node.dtypes or (), strict=True)
    ]


def _interned(b: Builder, operands: Sequence[Spans], *, in_order: bool) -> list[Any]:
    """The same strings, with equal spans for those that are equal. With `in_order`, spans sort as they do."""
    whole = b.concat([b.reshape(x, [x.size]) for x in operands], 0)
    firsts, numbers = hashing.number_distinct(b, whole, "int64")
    distinct = indexing.take(b, whole, firsts)
    if in_order:
        order = sorting.argsort_strings(b, distinct)
        distinct = spans.pack(b, indexing.take(b, distinct, order))
        numbers = indexing.take(b, indexing.invert(b, order), numbers)
    interned = indexing.take(b, distinct, numbers)
    starts = accumulate((x.size for x in operands), initial=0)
    return [
        b.reshape(b.slice(interned, [start], [x.size]), x.shape)
        for x, start in zip(operands, starts, strict=False)
    ]
